"""Writes the model that the README and the manual use, `y = relu(x @ w)`, and an input for it, in the current folder.

`model.onnx` takes `x` of shape `[batch, 64]` and gives `y` of shape `[batch, 32]`. `x.npy` holds three rows for it, and
`x.bin` holds the same as raw bytes.
"""

import numpy as np
import onnx

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
dense (float[batch, 64] x) => (float[batch, 32] y) {
    ["/MatMul"] product = MatMul(x, w)
    ["/Relu"] y = Relu(product)
}"""


def main() -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((64, 32), np.float32), "w"))
    onnx.save(model, "model.onnx")
    np.save("x.npy", x := random.standard_normal((3, 64), np.float32))
    x.tofile("x.bin")


if __name__ == "__main__":
    main()

"""Small programs for the tests of the API, the driver and the file formats."""

import numpy as np
import onnx
from onnx import numpy_helper

from nibble.graph import ElementType, Module, Shape, mx, ops, originating
from nibble.graph.value import literal, parameter

WEIGHTS = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def onnx_model(graph, opset=17, **initializers):
    """A model from a graph in ONNX's own text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    for node in model.graph.node:
        node.name = f"/{node.op_type}"
    return model


def dense_model():
    graph = "g (float[batch, 8] x) => (float[batch, 16] y) { product = MatMul(x, w)  y = Relu(product) }"
    return onnx_model(graph, w=WEIGHTS)


def dense(x):
    return np.maximum(x.astype(np.float64) @ WEIGHTS, 0)


def reshaping_model():
    """The values of `lens` decide the shape of the output."""
    return onnx_model("g (float[6] x, int64[2] lens) => (float[a, b] y) { n = Neg(x)  y = Reshape(n, lens) }")


def mx_network(depth=2, rows=16, width=128):
    """Layers of MXFP4 products, whose nodes are named `layer0`, `layer1` and so on."""
    random = np.random.default_rng(1)
    x = y = parameter("x", Shape(ElementType.F32, (rows, width)))
    for place in range(depth):
        weights = literal(random.standard_normal((width, width), np.float32) / np.float32(width**0.5))
        with originating(f"quantize{place}"):
            a, b = mx.fake_quantize(y, 1), mx.fake_quantize(weights, 1).transpose((1, 0))
        with originating(f"layer{place}"):
            y = ops.Dot()(a, b)
    return Module((x,), (y,), output_names=("y",))


def reducing_model():
    """An input says which axis is summed, which no one program can follow."""
    return onnx_model("g (float[2, 3] x, int64[1] axes) => (float y) { y = ReduceSum(x, axes) }")


def searching_model():
    """An open axis, a length that data decides, and a loop whose body has a constant and reads from outside."""
    return onnx_model("""g (float[n] x, int64 trips) => (int64[1, found] at, float[n] y) {
        at = NonZero(x)
        y = Loop<body=b (int64 i, bool on, float[n] sum) => (bool go, float[n] next) <float two = {2}> {
            go = Identity(on)  twice = Mul(sum, two)  next = Add(twice, x) }>(trips, , x) }""")


def search_inputs(length):
    return {"x": np.arange(length, dtype=np.float32) % 3, "trips": np.array(length % 6)}

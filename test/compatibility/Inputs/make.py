"""Writes the files of this folder into the current one. See README.md: it runs on the released compiler."""

import argparse
import json
import lzma
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import onnx
import onnx.parser

import nibble
from nibble_tools import driver, opt

CPU = "cpu:x86-64-v3"
MACHINES = {"cpu": CPU, "gfx950": "gfx950", "sm_90": "sm_90"}
MLIR_STAGES = ("migraphx", "kernel", "tiled", "llvm")
rng = np.random.default_rng(0)

FUNCTION = """
func.func @sums(%x: !migraphx.shaped<16x16xf32, 16x1>) -> !migraphx.shaped<16x1xf32, 1x1> {
  %p = migraphx.dot %x, %x : <16x16xf32, 16x1>, <16x16xf32, 16x1> -> <16x16xf32, 16x1>
  %y = migraphx.reduce_sum %p {axes = [1]} : <16x16xf32, 16x1> -> <16x1xf32, 1x1>
  return %y : !migraphx.shaped<16x1xf32, 1x1>
}
"""


def run(*words, tool=driver):
    assert tool.main(list(map(str, words))) == 0, words


class Builder:
    def __init__(self):
        self.program, self.inputs = nibble.program(), {}
        self.main = self.program.get_main_module()

    def __call__(self, name, *args, **attributes):
        return self.main.add_instruction(nibble.op(name, **attributes), list(args))

    def input(self, name, dtype, *lens):
        self.inputs[name] = rng.standard_normal(lens).astype(dtype)
        return self.main.add_parameter(name, nibble.argument(self.inputs[name]).get_shape())

    def per_element(self, scales, rows):
        return self("reshape", self("multibroadcast", scales, out_lens=[rows, 4, 32]), dims=[rows, 128])

    def save(self, name, *outputs):
        self.main.add_return(list(outputs))
        nibble.save(self.program, f"{name}.nib")
        self.program.compile(nibble.get_target("ref"))
        wanted = {f"output_{i}": np.asarray(y) for i, y in enumerate(self.program.run(self.inputs))}
        np.savez(f"{name}.npz", **self.inputs, **wanted)


def floats():
    """A product of plain operands, one of a computed operand, attention, a reduction, a scan and a map."""
    g = Builder()
    weights = g.main.add_literal(rng.integers(-2, 3, (64, 32)).astype(np.float16))
    plain = g("relu", g("dot", g.input("x", np.float16, 16, 64), weights))
    a = g.input("a", np.float32, 8, 16)
    computed = g("dot", g("abs", a), g.input("b", np.float32, 16, 8))
    q, k, v = (g.input(name, np.float16, 16, 16) for name in "qkv")
    attention = g("dot", g("softmax", g("dot", q, k), axis=1), v)
    g.save("floats", plain, computed, attention, g("reduce_sum", a, axes=[1]), g("prefix_scan_sum", a), g("neg", a))


def mxfp4():
    """MXFP4 weights, times activations that are quantised after a norm, and times some that are not; a bare packing."""
    g = Builder()

    def weights(type):
        pairs = nibble.shape(type="fp4x2_type", lens=[32, 64])
        codes = g.main.add_literal(nibble.create_argument(pairs, rng.integers(0, 256, 32 * 64).tolist()))
        scales = g.main.add_literal(rng.integers(125, 129, (32, 4, 1), np.uint8).view(ml_dtypes.float8_e8m0fnu))
        w = g("convert", g("dequantizelinear", g("unpack_fp4", codes), g.per_element(scales, 32)), target_type=type)
        return g("transpose", w, permutation=[1, 0])

    x = g.input("x", np.float32, 4, 128)
    norm = g("mul", x, g("multibroadcast", g("rsqrt", g("reduce_mean", g("mul", x, x), axes=[1])), out_lens=[4, 128]))
    scales = g.per_element(g("mx_scale", g("reduce_max", g("abs", g("reshape", norm, dims=[4, 4, 32])), axes=[2])), 4)
    packed = g("pack_fp4", g("quantizelinear", norm, scales, out_type=2))
    both = g("dot", g("dequantizelinear", g("unpack_fp4", packed), scales), weights("float_type"))
    halves = g("dot", g.input("h", ml_dtypes.bfloat16, 4, 128), weights("bf16_type"))
    g.save("mxfp4", both, halves, g("pack_mxfp4", g("relu", x)))


def stages(out):
    floats()
    mxfp4()
    Path("sums.mlir").write_text(FUNCTION)
    for folder, target in MACHINES.items():
        Path(folder).mkdir()
        for name in ("floats", "mxfp4"):
            run("compile", f"{name}.nib", "--target", target, "-o", f"{folder}/{name}.nib")
            for stage in ("program", "fused", *MLIR_STAGES):
                file = f"{folder}/{name}.{stage}.{'mlir' if stage in MLIR_STAGES else 'mxt'}"
                run("compile", f"{name}.nib", "--target", target, "--emit", stage, "-o", file)
        run("compile", "sums.mlir", "--target", target, "-o", f"{folder}/sums.nib")
        run("sums.mlir", "--target", target, "--migraphx-to-launches", "-o", f"{folder}/sums.migraphx.mlir", tool=opt)
        for stage in MLIR_STAGES[1:]:
            run("compile", "sums.mlir", "--target", target, "--emit", stage, "-o", f"{folder}/sums.{stage}.mlir")
    x = rng.integers(-2, 3, (16, 16)).astype(np.float32)
    np.savez("sums.npz", arg0=x, output_0=(x @ x).sum(1, keepdims=True))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with lzma.open(out / "stages.tar.xz", "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name in (*MACHINES, "floats.npz", "mxfp4.npz", "sums.npz"):
            archive.add(name, filter=anonymous)


def saved_programs(out):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        dense (float[batch, 8] x) => (float[batch, 48] y) { product = MatMul(x, w)  y = Relu(product) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((8, 48), np.float32), "w"))
    onnx.save(model, source := out / "dense.onnx")
    for target in ("ref", CPU, "gfx950", "gfx942", "gfx90a", "gfx1100", "gfx1201", "sm_90"):
        run("compile", source, "--target", target, "--batch", 4, "-o", out / f"{target.partition(':')[0]}.nib")
    run("compile", source, "--target", f"gfx942,{CPU}", "--batch", 4, "-o", out / "targets.nib")
    run("compile", source, "--target", CPU, "--batch-sizes", "1,4", "-o", out / "batches.nib")
    run("compile", source, "--target", CPU, "--batch", 4, "--ep-context", out / "context.onnx")
    run("compile", source, "--target", CPU, "--batch", 4, "--ep-context", out / "embedded.onnx", "--embed")
    run("tune", source, "--target", CPU, "--batch", 12, "-o", out / "tuning.json")
    tuning = json.loads((out / "tuning.json").read_text())
    [key] = tuning["targets"][CPU]
    tuning["targets"][CPU][key] = "tile:m=12,n=48,k=8,part_m=6,part_n=16"  # A candidate, and not the default.
    (out / "tuning.json").write_text(json.dumps(tuning, indent=2) + "\n")


def flags(out):
    def words(parser: argparse.ArgumentParser):
        return " ".join(sorted(parser._option_string_actions))

    top = driver.build_parser()
    lines = [f"nibble: {words(top)}", *(f"nibble {name}: {words(parser)}" for name, parser in top.commands.items())]
    lines.append(f"nibble-opt: {words(opt._parser())} {' '.join(f'--{name}' for name in opt._python_passes())}")
    (out / "flags.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    out = Path.cwd()
    with TemporaryDirectory() as folder, chdir(folder):
        stages(out)
        saved_programs(out)
        flags(out)

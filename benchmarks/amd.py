"""Reads the machine code that Nibble emits for AMD GPUs. Nothing is run, and nothing here is a time."""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from nibble.compilation import stages
from nibble.compilation.compiler import compile_module
from nibble.frontends.onnx.model import ImportOptions, load
from nibble.graph import ElementType, Module, Shape, Value, mx, ops
from nibble.graph.module import in_order
from nibble.graph.value import literal, parameter
from nibble.targets import get_target
from nibble_runtime.emulator import CHIPS, Gpu

SIZE = 8192
MODELS = ("minilm", "minilm-float16", "resnet-50")


def main_loop(assembly: str) -> Counter[str]:
    """The instructions of the loop that has the most matrix instructions."""
    loops = re.findall(r"^(\.LBB\w+):(?=(.*\ts_c?branch\w* \1\n))", assembly, re.MULTILINE | re.DOTALL)
    return max((Counter(re.findall(r"^\t([a-z]\w+)", body, re.MULTILINE)) for _, body in loops), key=_matrix)


def _matrix(instructions: Counter[str]) -> int:
    return sum(count for name, count in instructions.items() if name.startswith(("v_mfma", "v_wmma")))


def summary(assembly: str) -> str:
    loop = main_loop(assembly)
    matrix = _matrix(loop)
    [registers], [scratch] = (
        re.findall(rf"\.{x}:\s+(\d+)", assembly) for x in ("vgpr_count", "private_segment_fixed_size")
    )
    ratio = (loop.total() - matrix) / matrix
    room = f"{registers} registers, {scratch} bytes of scratch"
    return f"{ratio:.2f} other instructions for each of {matrix:3} MFMAs, {room}"


def _matrix_of(name: str, type: ElementType, columns: int, constant: bool = False) -> Value:
    if constant:
        return literal(np.random.default_rng(0).integers(120, 130, (SIZE, columns), np.uint8).view(type.dtype), type)
    return parameter(name, Shape(type, (SIZE, columns)))


def f16_product() -> Value:
    a, b = (_matrix_of(name, ElementType.F16, SIZE) for name in "ab")
    return ops.Dot()(a, b.transpose((1, 0)))


def mxfp4_product(constant_weights: bool) -> Value:
    def side(name: str, constant: bool) -> tuple[Value, Value]:
        pairs = _matrix_of(name, ElementType.FP4X2, SIZE // 2, constant)
        scales = _matrix_of(f"{name}_scales", ElementType.E8M0, SIZE // ops.MX_BLOCK, constant)
        return ops.UnpackFp4(1)(pairs), mx.repeat_blocks(scales, 1, SIZE)

    (a, a_scales), (b, b_scales) = side("a", False), side("b", constant_weights)
    return ops.QuantDot()(a, b.transpose((1, 0)), a_scales, b_scales.transpose((1, 0))).convert(ElementType.F16)


def assembly_of(result: Value) -> str:
    parameters = tuple(value for value in in_order([result]) if isinstance(value.op, ops.Parameter))
    return str(stages.emit(Module(parameters, (result,)), get_target("gfx950"), "asm"))


def compare_loops() -> None:
    import amd_triton

    print(f"The main loop of A @ B.T on gfx950, with M = N = K = {SIZE}:")
    for label, assembly in {
        "f16, Triton": amd_triton.assembly(False, SIZE),
        "f16, Nibble": assembly_of(f16_product()),
        "MXFP4, Triton": amd_triton.assembly(True, SIZE),
        "MXFP4, Nibble": assembly_of(mxfp4_product(constant_weights=False)),
        "MXFP4, Nibble, constant B": assembly_of(mxfp4_product(constant_weights=True)),
    }.items():
        print(f"{label:26} {summary(assembly)}")


def check_models(names: list[str], chips: list[str]) -> bool:
    """Whether no kernel uses scratch memory."""
    from model_files import model_path
    from recipes import RECIPES

    spills = 0
    for name in names:
        dims = {key: list(x.shape) for key, x in RECIPES[name].inputs().items()}
        module = load(model_path(name, random_weights=True), ImportOptions(map_input_dims=dims)).module()
        for chip in chips:
            launches = compile_module(module, get_target(chip)).launches
            kernels = [Gpu(chip).load(x.code)[x.symbol] for x in {launch.kernel for launch in launches}]
            spilling = [kernel.name for kernel in kernels if kernel.descriptor.scratch_bytes]
            sizes = f"{len(launches):3} launches of {len(kernels):2} kernels"
            registers = f"at most {max(kernel.vgprs for kernel in kernels):3} registers"
            print(f"{name:15} {chip:8} {sizes}, {registers}, scratch in {', '.join(spilling) or 'none'}", flush=True)
            spills += len(spilling)
    return not spills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", type=Path, metavar="FILE", help="describe the main loop of this assembly instead")
    parser.add_argument(
        "--models", nargs="*", metavar="NAME", help=f"look for scratch in these, or {', '.join(MODELS)}"
    )
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS), help="for --models (default: all)")
    args = parser.parse_args()
    if args.models is not None:
        return 0 if check_models(args.models or list(MODELS), args.chips) else 1
    if args.loop:
        print(summary(args.loop.read_text()))
    else:
        compare_loops()
    return 0


if __name__ == "__main__":
    sys.exit(main())

from pathlib import Path

import pytest

from support.command_line import refusal, succeed

MXFP4 = Path(__file__).parents[1] / "lowering" / "translate" / "scaled-product.mxt"
FUNCTION = b"""
func.func @f(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> attributes {rock.arch = "gfx942"} {
  %0 = migraphx.relu %x : <4xf32, 1> -> <4xf32, 1>
  return %0 : !migraphx.shaped<4xf32, 1>
}
"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-kernel-pipeline=migraphx", "--emit migraphx"),
        ("--kernel-pipeline migraphx-linalg,highlevel", "--emit kernel"),
        ("-kernel-pipeline=gpu,highlevel,migraphx, --arch=gfx950 -", "--emit tiled --target gfx950"),
        ("-kernel-pipeline gpu,rocdl -arch amdgcn-amd-amdhsa:gfx90a:xnack-", "--emit llvm --target gfx90a:xnack-"),
        ("--kernel-pipeline=full -gO=3 -targets=gfx942 -arch gfx942", "--emit binary"),
        ("-c -bare-ptr-memref-kernels=true -verify-passes -arch=", "--emit binary"),
    ],
)
def test_its_flags_mean_ours_and_read_standard_input(theirs, ours):
    assert (
        succeed("compile", *theirs.split(), stdin=FUNCTION).data
        == succeed("compile", "-", *ours.split(), stdin=FUNCTION).data
    )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-kernel-pipeline=gpu,triton", "there is no pipeline 'triton'; there are migraphx,"),
        ("-kernel-pipeline=gpu -host-pipeline=migraphx,highlevel", "use `nibble run` or `nibble verify`"),
        ("-c -dump-pipelines", "use --mlir-timing"),
        ("-c -gO=0", "always optimised at level 3"),
        ("-c -bare-ptr-memref-kernels=false", "always take bare pointers"),
        ("-c --emit asm", "give one of them"),
        ("-c -arch=gfx942 --target gfx950", "disagree: gfx950 and gfx942"),
        ("-c -targets=gfx942,gfx950", "printed for one target"),
        ("-c -arch=gfx803", "unknown target 'gfx803'"),
        ("--emit asm", "FILE is required"),
    ],
)
def test_a_flag_without_a_meaning_says_what_to_use(flags, advice):
    assert advice in refusal("compile", *flags.split(), stdin=FUNCTION)


def test_native_fp4_compiles_on_to_the_same_binary():
    def emitted(file, *flags, stdin=b""):
        return succeed("compile", file, "--target=gfx950", *flags, stdin=stdin).data

    carrier, native = emitted(MXFP4, "--emit=migraphx"), emitted(MXFP4, "--emit=migraphx", "--fp4", "native")
    assert b"migraphx.unpack" in carrier and b"f4E2M1FN" not in carrier
    assert b"migraphx.unpack" not in native and b"4x64xf4E2M1FN" in native
    assert b"migraphx.unpack" not in emitted("-", "--emit=migraphx", "--fp4=native", stdin=carrier)
    assert emitted("-", "--emit=binary", stdin=native) == emitted(MXFP4, "--emit=binary")

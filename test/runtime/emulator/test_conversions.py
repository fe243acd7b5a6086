"""LLVM's intrinsics for narrow floats pick the byte or half that their index names, whatever encodes it."""

import ml_dtypes
import numpy as np
import pytest

from runtime.emulator.harness import Output, compile_ir, run

FORMATS = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2, "fp4": ml_dtypes.float4_e2m1fn}
FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
WIDE = {"f32": ("float", np.float32), "f16": ("half", np.float16), "bf16": ("bfloat", ml_dtypes.bfloat16)}
WORDS = np.random.default_rng(0).permuted(np.tile(np.arange(256, dtype="u1"), (4, 1)), axis=1).T.copy()


def each_part(chip, source, result, call, parts, data, output):
    """`call`, with `%x` loaded from `data` and `{part}` for each index, fills a row of the output for each."""
    indices = ["i1 false", "i1 true"] if parts == 2 else [f"i32 {i}" for i in range(parts)]
    calls = "\n".join(
        f"%y{i} = call {result} @llvm.amdgcn.{call.format(part=index)}\n"
        f"%to{i} = getelementptr [256 x {result}], ptr addrspace(1) %out, i32 {i}, i32 %id\n"
        f"store {result} %y{i}, ptr addrspace(1) %to{i}"
        for i, index in enumerate(indices)
    )
    ir = f"""
        define amdgpu_kernel void @convert(ptr addrspace(1) %in, ptr addrspace(1) %out) {{
          %id = call i32 @llvm.amdgcn.workitem.id.x()
          %from = getelementptr {source}, ptr addrspace(1) %in, i32 %id
          %x = load {source}, ptr addrspace(1) %from
          {calls}
          ret void
        }}"""
    return run(
        compile_ir(ir, chip), data, Output((parts, 256, *output.shape), output.dtype), chip=chip, block=(256, 1, 1)
    )[0]


def elements(name, chip="gfx950"):
    codes = np.stack([WORDS & 15, WORDS >> 4], axis=-1).reshape(256, 8) if name == "fp4" else WORDS
    return codes.view((FNUZ if chip == "gfx942" else FORMATS)[name]).astype("f4")


@pytest.mark.parametrize("name", FNUZ)
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
def test_widening(chip, name):
    singles = each_part(chip, "i32", "float", f"cvt.f32.{name}(i32 %x, {{part}})", 4, WORDS, Output((), "f4"))
    pairs = each_part(chip, "i32", "<2 x float>", f"cvt.pk.f32.{name}(i32 %x, {{part}})", 2, WORDS, Output((2,), "f4"))
    np.testing.assert_array_equal(singles.T, elements(name, chip))
    np.testing.assert_array_equal(np.hstack(pairs), elements(name, chip))


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
def test_narrowing(chip):
    x = np.linspace(-230, 230, 256, dtype="f4")
    call = "cvt.pk.fp8.f32(float %x, float 0.0, i32 -1, {part})"
    low, high = each_part(chip, "float", "i32", call, 2, x, Output((), "u4"))
    codes = x.astype((FNUZ if chip == "gfx942" else FORMATS)["fp8"]).view("u1").astype("u4")
    np.testing.assert_array_equal([low, high], [0xFFFF0000 | codes, 0xFFFF | codes << 16])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("wide", WIDE)
def test_scaled_widening(wide, name):
    kind, dtype = WIDE[wide]
    call = f"cvt.scalef32.pk.{wide}.{name}(i32 %x, float 0.5, {{part}})"
    pairs = each_part("gfx950", "i32", f"<2 x {kind}>", call, 4 if name == "fp4" else 2, WORDS, Output((2,), dtype))
    np.testing.assert_array_equal(np.hstack(pairs).astype("f4"), elements(name) / 2)


@pytest.mark.parametrize("wide", ["f16", "bf16"])
def test_scaled_narrowing(wide):
    kind, dtype = WIDE[wide]
    x = np.linspace(-14, 14, 512).astype(dtype).reshape(256, 2)
    call = f"cvt.scalef32.pk.fp4.{wide}(i32 0, <2 x {kind}> %x, float 2.0, {{part}})"
    words = each_part("gfx950", f"<2 x {kind}>", "i32", call, 4, x, Output((), "u4"))
    low, high = (x.astype("f4") / 2).astype(FORMATS["fp4"]).view("u1").astype("u4").T
    np.testing.assert_array_equal(words, [(low | high << 4) << 8 * part for part in range(4)])

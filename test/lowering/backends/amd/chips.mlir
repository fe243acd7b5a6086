// RUN: nibble compile %s --target gfx950 --emit asm | FileCheck %s --check-prefix=GFX950
// RUN: nibble compile %s --target gfx942 --emit asm | FileCheck %s --check-prefix=GFX942
// RUN: nibble compile %s --target gfx90a --emit asm | FileCheck %s --check-prefix=GFX90A
// RUN: nibble compile %s --target gfx1100 --emit asm | FileCheck %s --check-prefix=GFX1100
// RUN: nibble compile %s --target gfx1201 --emit asm | FileCheck %s --check-prefix=GFX1201

// Each chip multiplies f16 with its own matrix instruction, in waves of its own size.
// GFX950:  v_mfma_f32_16x16x32_f16
// GFX950:  .wavefront_size: 64
// GFX942:  v_mfma_f32_16x16x16_f16
// GFX942:  .wavefront_size: 64
// GFX90A:  v_mfma_f32_16x16x16f16
// GFX90A:  .wavefront_size: 64
// GFX1100: v_wmma_f32_16x16x16_f16
// GFX1100: .wavefront_size: 32
// GFX1201: v_wmma_f32_16x16x16_f16
// GFX1201: .wavefront_size: 32

func.func @product(%a: !migraphx.shaped<16x64xf16, 64x1>, %b: !migraphx.shaped<64x32xf16, 1x64>) -> !migraphx.shaped<16x32xf16, 32x1> {
  %0 = migraphx.dot %a, %b : <16x64xf16, 64x1>, <64x32xf16, 1x64> -> <16x32xf16, 32x1>
  return %0 : !migraphx.shaped<16x32xf16, 32x1>
}

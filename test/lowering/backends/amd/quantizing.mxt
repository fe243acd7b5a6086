// RUN: nibble compile %s --target gfx950 --emit kernel -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// RUN: nibble compile %t.mlir --emit asm | FileCheck %s --check-prefix=ASM

// The activations are never stored: 256 of them become 128 bytes of pairs and 8 of scales.
// CHECK-NOT: memref.store
// CHECK:     "kernel.store_mxfp4"({{.*}}) : (f32, memref<128xi8>, index, memref<8xf8E8M0FNU>, index) -> ()
// CHECK:     "kernel.map"{{.*}} lanes = 8
// ASM-COUNT-4: v_cvt_scalef32_pk_fp4_f32

module: "main"
x = @param:x -> float_type, {4, 64}, {64, 1}
@1 = relu(x) -> float_type, {4, 64}, {64, 1}
@2 = mxfp4_elements(@1) -> fp4x2_type, {4, 32}, {32, 1}
@3 = mxfp4_scales(@1) -> fp8e8m0_type, {4, 2}, {2, 1}
@4 = @return(@2,@3)

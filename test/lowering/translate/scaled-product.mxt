// RUN: nibble compile %s --target gfx950 --emit migraphx -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// RUN: nibble-opt %t.mlir --migraphx-realize-fp4 --mlir-print-op-generic | FileCheck %s --check-prefix=REALIZED

// Pairs of fp4 numbers travel as fp8 bytes, and a scale takes one byte.
// CHECK:      func.func @mlir_
// CHECK-SAME:   %arg0: !migraphx.shaped<4x32xf8E4M3FN, 32x1>, %arg1: !migraphx.shaped<8x32xf8E4M3FN, 32x1>
// CHECK-SAME:   %arg2: !migraphx.shaped<4x2x1xf8E8M0FNU, 2x1x1>
// CHECK-SAME:   rock.arch = "gfx950", rock.kernel = "mixr"
// CHECK:        %[[A:.+]] = migraphx.unpack %arg0 {axis = 1 : i64} : <4x32xf8E4M3FN, 32x1> -> <4x64xf8E4M3FN, 64x1>
// CHECK:        migraphx.quant_dot %[[A]] scaled by %{{.+}}, %{{.+}} scaled by %{{.+}} -> <4x8xf32, 8x1>

// REALIZED-NOT: "migraphx.unpack"
// REALIZED:     "migraphx.quant_dot"(%arg0, {{.*}}) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
// REALIZED-SAME:  tensor<4x64xf4E2M1FN>{{.*}}tensor<64x8xf4E2M1FN>, strided<[1, 64]>

module: "main"
a = @param:a -> fp4x2_type, {4, 32}, {32, 1}
b = @param:b -> fp4x2_type, {8, 32}, {32, 1}
sa = @param:sa -> fp8e8m0_type, {4, 2, 1}, {2, 1, 1}
sb = @param:sb -> fp8e8m0_type, {2, 1, 8}, {8, 8, 1}
@4 = unpack_fp4[axis=1](a) -> fp8e4m3fn_type, {4, 64}, {64, 1}
@5 = unpack_fp4[axis=1](b) -> fp8e4m3fn_type, {8, 64}, {64, 1}
@6 = transpose[permutation={1, 0}](@5) -> fp8e4m3fn_type, {64, 8}, {1, 64}
@7 = multibroadcast[out_lens={4, 2, 32}](sa) -> fp8e8m0_type, {4, 2, 32}, {2, 1, 0}
@8 = reshape[dims={4, 64}](@7) -> fp8e8m0_type, {4, 64}, {64, 1}
@9 = multibroadcast[out_lens={2, 32, 8}](sb) -> fp8e8m0_type, {2, 32, 8}, {8, 0, 1}
@10 = reshape[dims={64, 8}](@9) -> fp8e8m0_type, {64, 8}, {8, 1}
@11 = quant_dot(@4,@6,@8,@10) -> float_type, {4, 8}, {8, 1}
@12 = @return(@11)

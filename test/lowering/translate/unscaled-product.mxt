// RUN: nibble compile %s --target gfx950 --emit migraphx --mlir-print-op-generic | FileCheck %s

// CHECK:      "migraphx.quant_dot"(%arg0, %arg1) {operandSegmentSizes = array<i32: 1, 1, 0, 0>}
// CHECK-SAME:   (!migraphx.shaped<tensor<4x64xsi8>, strided<[64, 1]>>,
// CHECK-SAME:   -> !migraphx.shaped<tensor<4x8xsi32>, strided<[8, 1]>>

module: "main"
a = @param:a -> int8_type, {4, 64}, {64, 1}
b = @param:b -> int8_type, {64, 8}, {8, 1}
@2 = quant_dot(a,b) -> int32_type, {4, 8}, {8, 1}
@3 = @return(@2)

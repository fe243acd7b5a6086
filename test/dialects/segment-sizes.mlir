// RUN: nibble-opt --print-irdl -o %t.irdl
// RUN: not mlir-opt --irdl-file=%t.irdl --split-input-file %s 2>&1 | FileCheck %s --check-prefix=STOCK
// RUN: nibble-opt %s --split-input-file --verify-diagnostics

!t = !migraphx.shaped<tensor<2x2xf32>, strided<[2, 1]>>
func.func @sizes_for_four_with_two(%a: !t) {
  // STOCK: [[@LINE+2]]:8: error: sum of elements in 'operandSegmentSizes'
  // expected-error @+1 {{must be equal to the number of operands}}
  %0 = "migraphx.quant_dot"(%a, %a) {operandSegmentSizes = array<i32: 1, 1, 1, 1>} : (!t, !t) -> !t
  return
}

// -----

!t = !migraphx.shaped<tensor<2x2xf32>, strided<[2, 1]>>
func.func @no_sizes(%a: !t) {
  // STOCK: error: 'operandSegmentSizes' attribute is expected but not provided
  // expected-error @+1 {{'operandSegmentSizes' attribute is expected but not provided}}
  %0 = "migraphx.quant_dot"(%a, %a) : (!t, !t) -> !t
  return
}

// -----

!t = !migraphx.shaped<tensor<2x2xf32>, strided<[2, 1]>>
func.func @one_scale(%a: !t) {
  // STOCK: error: {{.*}}array<i32: 1, 1, 0, 1>
  // expected-error @+1 {{needs both scales or neither}}
  %0 = "migraphx.quant_dot"(%a, %a, %a) {operandSegmentSizes = array<i32: 1, 1, 0, 1>} : (!t, !t, !t) -> !t
  return
}

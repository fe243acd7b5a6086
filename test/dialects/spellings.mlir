// RUN: nibble-opt %s | FileCheck %s

// Other ways to write the same thing are read, and printed the usual way.

!row = !migraphx.shaped<1x4xi8, 0x1>

// CHECK-LABEL: func.func private @hand_written
// CHECK-SAME:    %arg0: !migraphx.shaped<1x4xi8, 0x1> {mhal.read_access}
func.func private @hand_written(%x: !row {mhal.read_access}) attributes {kernel} {
  // CHECK-NEXT: migraphx.add %arg0, %arg0 : <1x4xi8, 0x1>, <1x4xi8, 0x1> -> <1x4xi8, 4x1>
  %sum = migraphx.add %x, // A comment, with migraphx.sub and a quote: "
                      %x {}
      : !row, !migraphx.shaped<1x4xi8,0x1>-> < 1 x 4 x i8, 4 x 1 >
  // CHECK-NEXT: migraphx.transpose %0 {permutation = [1, 0]}
  %t = migraphx.transpose %sum {permutation = [1 : i64, 0 : i64]} : <1x4xi8, 4x1> -> <4x1xi8, 1x4>
  // CHECK-NEXT: migraphx.literal(dense<3> : tensor<1xi8>) : <4x1xi8, 0x0>
  %c = migraphx.literal (dense<3> : tensor<1xi8>) : <4x1xi8, 0x0>
  return
}

// CHECK-LABEL: @properties
func.func @properties(%a: !migraphx.shaped<2x2xsi8, 2x1>) {
  // CHECK-NEXT: migraphx.quant_dot %arg0, %arg0 {perf_config = "v3"} : <2x2xsi8, 2x1>, <2x2xsi8, 2x1> -> <2x2xsi32, 2x1>
  %0 = "migraphx.quant_dot"(%a, %a) <{operandSegmentSizes = array<i32: 1, 1, 0, 0>}> {perf_config = "v3"}
      : (!migraphx.shaped<2x2xsi8, 2x1>, !migraphx.shaped<2x2xsi8, 2x1>) -> !migraphx.shaped<2x2xsi32, 2x1>
  return
}

// CHECK-LABEL: @strings_stay_text
func.func @strings_stay_text(%a: !migraphx.shaped<f32>) {
  // CHECK-NEXT: migraphx.neg %arg0 {note = "} : (%0 = migraphx.x !migraphx.shaped<tensor<f32>, strided<[]>>", type = !migraphx.shaped<0x3xf32, 0x1>} : <f32> -> <f32>
  %0 = migraphx.neg %a {note = "} : (%0 = migraphx.x !migraphx.shaped<tensor<f32>, strided<[]>>",
                        type = !migraphx.shaped<0x3xf32, 0x1>} : <f32> -> <f32>
  return
}

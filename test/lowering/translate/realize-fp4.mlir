// RUN: nibble-opt %s --migraphx-realize-fp4 -o %t
// RUN: FileCheck %s < %t
// RUN: nibble-opt %t --migraphx-realize-fp4 | diff - %t

!bytes = !migraphx.shaped<6x16xf8E4M3FN, 16x1>
!numbers = !migraphx.shaped<6x32xf8E4M3FN, 32x1>

// CHECK-LABEL: @only_user
// CHECK-SAME:    (%arg0: !migraphx.shaped<6x32xf4E2M1FN, 32x1>) -> !migraphx.shaped<6x32xf4E2M1FN, 32x1>
// CHECK-NEXT:    return %arg0
func.func @only_user(%p: !bytes) -> !numbers {
  %0 = migraphx.unpack %p {axis = 1 : i64} : !bytes -> !numbers
  return %0 : !numbers
}

// CHECK-LABEL: @other_users
// CHECK-SAME:    (%arg0: !migraphx.shaped<6x16xf8E4M3FN, 16x1>)
// CHECK-NEXT:    migraphx.unpack %arg0 {axis = 1 : i64} : <6x16xf8E4M3FN, 16x1> -> <6x32xf4E2M1FN, 32x1>
func.func @other_users(%p: !bytes) -> (!numbers, !bytes) {
  %0 = migraphx.unpack %p {axis = 1 : i64} : !bytes -> !numbers
  return %0, %p : !numbers, !bytes
}

// Neighbours along axis 0 would share a byte, which no strides of an fp4 type can say.
// CHECK-LABEL: @across_the_rows
// CHECK-NEXT:    migraphx.unpack %arg0 {axis = 0 : i64} : <6x16xf8E4M3FN, 16x1> -> <12x16xf4E2M1FN, 16x1>
func.func @across_the_rows(%p: !bytes) {
  %0 = migraphx.unpack %p {axis = 0 : i64} : !bytes -> <12x16xf8E4M3FN, 16x1>
  return
}

// The permutation is not its own inverse: applied backwards, it would unpack axis 0.
// CHECK-LABEL: @above_transpose
// CHECK-NEXT:    migraphx.transpose %arg0 {permutation = [1, 2, 0]} : <2x3x10xf4E2M1FN, 30x10x1> -> <3x10x2xf4E2M1FN, 10x1x30>
// CHECK-NEXT:    return
func.func @above_transpose(%p: !migraphx.shaped<2x3x5xf8E4M3FN, 15x5x1>) {
  %0 = migraphx.transpose %p {permutation = [1, 2, 0]} : <2x3x5xf8E4M3FN, 15x5x1> -> <3x5x2xf8E4M3FN, 5x1x15>
  %1 = migraphx.unpack %0 {axis = 1 : i64} : <3x5x2xf8E4M3FN, 5x1x15> -> <3x10x2xf8E4M3FN, 20x2x1>
  return
}

// CHECK-LABEL: @above_reshape_and_broadcast
// CHECK-NEXT:    migraphx.reshape %arg0 {dims = [2, 96]} : <6x32xf4E2M1FN, 32x1> -> <2x96xf4E2M1FN, 96x1>
// CHECK-NEXT:    migraphx.multibroadcast %0 {out_lens = [5, 2, 96]} : <2x96xf4E2M1FN, 96x1> -> <5x2x96xf4E2M1FN, 0x96x1>
// CHECK-NEXT:    return
func.func @above_reshape_and_broadcast(%p: !bytes) {
  %0 = migraphx.reshape %p {dims = [2, 48]} : !bytes -> <2x48xf8E4M3FN, 48x1>
  %1 = migraphx.multibroadcast %0 {out_lens = [5, 2, 48]} : <2x48xf8E4M3FN, 48x1> -> <5x2x48xf8E4M3FN, 0x48x1>
  %2 = migraphx.unpack %1 {axis = 2 : i64} : <5x2x48xf8E4M3FN, 0x48x1> -> <5x2x96xf8E4M3FN, 192x96x1>
  return
}

// No axis of the operand is followed by exactly 48 elements.
// CHECK-LABEL: @not_above_this_reshape
// CHECK-NEXT:    migraphx.reshape {{.*}} -> <2x48xf8E4M3FN, 48x1>
// CHECK-NEXT:    migraphx.unpack {{.*}} -> <4x48xf4E2M1FN, 48x1>
func.func @not_above_this_reshape(%p: !bytes) {
  %0 = migraphx.reshape %p {dims = [2, 48]} : !bytes -> <2x48xf8E4M3FN, 48x1>
  %1 = migraphx.unpack %0 {axis = 0 : i64} : <2x48xf8E4M3FN, 48x1> -> <4x48xf8E4M3FN, 48x1>
  return
}

// CHECK-LABEL: @real_fp8_stays
// CHECK-NEXT:    migraphx.transpose %arg0 {{.*}} -> <32x6xf4E2M1FN, 1x32>
// CHECK-NEXT:    migraphx.quant_dot {{.*}} : <6x32xf8E4M3FN, 32x1> scaled by {{.*}}, <32x6xf4E2M1FN, 1x32> scaled by
func.func @real_fp8_stays(%p: !bytes, %x: !numbers, %sa: !migraphx.shaped<6x32xf32, 1x0>, %sb: !migraphx.shaped<32x6xf32, 0x1>) {
  %0 = migraphx.unpack %p {axis = 1 : i64} : !bytes -> !numbers
  %1 = migraphx.transpose %0 {permutation = [1, 0]} : !numbers -> <32x6xf8E4M3FN, 1x32>
  %2 = migraphx.quant_dot %x scaled by %sa, %1 scaled by %sb
      : !numbers scaled by !migraphx.shaped<6x32xf32, 1x0>, <32x6xf8E4M3FN, 1x32> scaled by !migraphx.shaped<32x6xf32, 0x1>
      -> <6x6xf32, 6x1>
  return
}

// 6 + 6 is an fp8 number but not an fp4 one.
// CHECK-LABEL: @arithmetic_stays_fp8
// CHECK-NEXT:    %[[WIDE:.+]] = migraphx.convert %arg0 : <6x32xf4E2M1FN, 32x1> to <6x32xf8E4M3FN, 32x1>
// CHECK-NEXT:    migraphx.add %[[WIDE]], %arg1
func.func @arithmetic_stays_fp8(%p: !bytes, %x: !numbers) {
  %0 = migraphx.unpack %p {axis = 1 : i64} : !bytes -> !numbers
  %1 = migraphx.add %0, %x : !numbers, !numbers -> !numbers
  return
}

// CHECK-LABEL: @int4_is_left_alone
// CHECK-NEXT:    migraphx.unpack %arg0 {axis = 0 : i64} : <4xsi8, 1> -> <8xsi8, 1>
func.func @int4_is_left_alone(%p: !migraphx.shaped<4xsi8, 1>) {
  %0 = migraphx.unpack %p {axis = 0 : i64} : <4xsi8, 1> -> <8xsi8, 1>
  return
}

// CHECK-LABEL: @called_keeps_its_signature
// CHECK-SAME:    (%arg0: !migraphx.shaped<6x16xf8E4M3FN, 16x1>) -> !migraphx.shaped<6x32xf8E4M3FN, 32x1>
func.func @called_keeps_its_signature(%p: !bytes) -> !numbers {
  %0 = migraphx.unpack %p {axis = 1 : i64} : !bytes -> !numbers
  return %0 : !numbers
}

func.func @caller(%p: !bytes) {
  %0 = call @called_keeps_its_signature(%p) : (!bytes) -> !numbers
  return
}

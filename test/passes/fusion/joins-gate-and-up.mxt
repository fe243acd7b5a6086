// RUN: nibble read %s -p fuse_horizontal -p fuse | FileCheck %s

// The two projections become one product, and one more kernel gates it.
// CHECK:      [[WIDE:@[0-9]+]] = kernel(x,{{@[0-9]+}}), [mlir_dot] -> float_type, {4, 4}
// CHECK-NEXT: kernel([[WIDE]]), [mlir_slice_sigmoid_slice_mul]
// CHECK-NEXT: @return

x = @param:x -> float_type, {4, 2}
wg = @literal{1, 2, 3, 4} -> float_type, {2, 2}
wu = @literal{5, 6, 7, 8} -> float_type, {2, 2}
gate = dot(x,wg)
up = dot(x,wu)
active = sigmoid(gate)
gated = mul(active,up)

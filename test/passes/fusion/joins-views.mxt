// RUN: nibble read %s -p fuse | FileCheck %s

// A view costs nothing, so both its users take a copy of it, and it is never stored.
// CHECK:      kernel(x), [mlir_transpose_exp]
// CHECK-NEXT: kernel(x), [mlir_transpose_reduce_sum]
// CHECK-NEXT: @return

x = @param:x -> float_type, {8, 64}
t = transpose[permutation={1, 0}](x)
e = exp(t)
s = reduce_sum[axes={1}](t)
both = @return(e,s)

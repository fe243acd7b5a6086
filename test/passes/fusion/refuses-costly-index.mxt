// RUN: nibble explain %s --target cpu --text | FileCheck %s

// Each reshape of a transpose nests the divisions of the index one level deeper.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: its index would take too many divisions

t0 = @param:x -> float_type, {210}
r0 = reshape[dims={6, 35}](t0)
b0 = reverse[axes={0}](r0)
t1 = transpose[permutation={1, 0}](b0)
r1 = reshape[dims={10, 21}](t1)
t2 = transpose[permutation={1, 0}](r1)
r2 = reshape[dims={14, 15}](t2)
b2 = reverse[axes={0}](r2)
t3 = transpose[permutation={1, 0}](b2)
r3 = reshape[dims={6, 35}](t3)
t4 = transpose[permutation={1, 0}](r3)
r4 = reshape[dims={10, 21}](t4)
b4 = reverse[axes={0}](r4)
t5 = transpose[permutation={1, 0}](b4)
r5 = reshape[dims={14, 15}](t5)
t6 = transpose[permutation={1, 0}](r5)
e = exp(t6)

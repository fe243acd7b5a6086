// RUN: nibble explain %s --target cpu --text | FileCheck %s

// Each of the eight rows would take the same exponentials.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: each of its elements would be computed many times over

x = @param:x -> float_type, {8, 64}
b = @param:b -> float_type, {64}
e = exp(b)
rows = multibroadcast[out_lens={8, 64}](e)
sum = add(x,rows)

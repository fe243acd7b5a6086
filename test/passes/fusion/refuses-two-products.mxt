// RUN: nibble explain %s --target cpu --text | FileCheck %s

// The sum is the epilogue of one product, and reads the other from memory.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a kernel holds only one product

x = @param:x -> float_type, {8, 64}
y = @param:y -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
first = dot(x,w)
second = dot(y,w)
sum = add(first,second)

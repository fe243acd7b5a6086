// RUN: nibble explain %s --target cpu --text | FileCheck %s

// An epilogue stores every sum once, but the slice drops half of them.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: the product's elements do not map one to one to the result

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
product = dot(x,w)
half = slice[axes={1},starts={0},ends={32}](product)
active = relu(half)

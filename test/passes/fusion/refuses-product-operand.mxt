// RUN: nibble explain %s --target cpu --text | FileCheck %s

// Every tile of the product would take the exponentials again.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a product would compute its operand again for every tile

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
e = exp(x)
product = dot(e,w)

// RUN: nibble explain %s --target cpu --text | FileCheck %s

// Fusion would join these, but text of the fused stage is compiled as it stands.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: the text of the fused stage has them as two kernels

// nibble.stage = fused, nibble.target = cpu
module: "main"
x = @param:x -> float_type, {8}
e = kernel(x), [first]
n = kernel(e), [second]

module: "first"
x0 = @param:x0 -> float_type, {8}
e = exp(x0)

module: "second"
x0 = @param:x0 -> float_type, {8}
n = neg(x0)

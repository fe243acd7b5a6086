// RUN: nibble explain %s --target cpu --text | FileCheck %s

// A kernel stores at most eight results.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: the kernel would have too many operators or results

x = @param:x -> float_type, {8, 64}
e0 = exp(x)
e1 = tanh(e0)
e2 = tanh(e1)
e3 = tanh(e2)
e4 = tanh(e3)
e5 = tanh(e4)
e6 = tanh(e5)
e7 = tanh(e6)
e8 = tanh(e7)
all = @return(e0,e1,e2,e3,e4,e5,e6,e7,e8)

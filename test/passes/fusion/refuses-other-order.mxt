// RUN: nibble explain %s --target cpu --text | FileCheck %s

// The exponentials are an output, and their user reads them backwards.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: it must be stored too, and this kernel does not read each element once, in order

x = @param:x -> float_type, {8, 64}
e = exp(x)
backwards = reverse[axes={1}](e)
sum = add(backwards,x)
both = @return(e,sum)

// RUN: nibble explain %s --target cpu --text | FileCheck %s

// The product stores its sums, and a map quantises them.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a product's sums do not lie in the registers as whole MX blocks

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
product = dot(x,w)
elements = mxfp4_elements(product)
scales = mxfp4_scales(product)
both = @return(elements,scales)

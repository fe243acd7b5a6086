// RUN: nibble explain %s --target cpu --text | FileCheck %s

// The exponentials are an output, and are also added to the product.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: it must be stored too, and a product's kernel stores only what follows from its sums

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
e = exp(x)
product = dot(x,w)
sum = add(product,e)
both = @return(e,sum)

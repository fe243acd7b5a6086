// RUN: nibble explain %s --target cpu --text | FileCheck %s

// A row of the product is spread over several tiles.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a kernel cannot hold both a product and a reduction

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
product = dot(x,w)
total = reduce_sum[axes={1}](product)

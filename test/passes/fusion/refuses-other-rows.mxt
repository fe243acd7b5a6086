// RUN: nibble explain %s --target cpu --text | FileCheck %s

// One reduction runs along the rows, and the other down the columns.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: the reduction's rows are not the rows of this kernel

x = @param:x -> float_type, {8, 64}
largest = reduce_max[axes={1}](x)
largests = multibroadcast[out_lens={8, 64}](largest)
shifted = sub(x,largests)
total = reduce_sum[axes={0}](shifted)

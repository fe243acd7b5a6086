// RUN: nibble explain %s --target cpu --text | FileCheck %s

// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a scatter, a scan or a sort is always the last operator of its kernel, and its only result

x = @param:x -> float_type, {8, 64}
sums = prefix_scan_sum[axis=1](x)
e = exp(sums)

// RUN: nibble explain %s --target cpu --text | FileCheck %s

// A scan reads its own earlier results back from memory.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: a scatter or a scan is always the last operator of its kernel, and its only result

x = @param:x -> float_type, {8, 64}
sums = prefix_scan_sum[axis=1](x)
e = exp(sums)

// RUN: nibble explain %s --target cpu --text | FileCheck %s

// The last sum needs the exponentials both directly and by way of a scan.
// CHECK:      launch 3:
// CHECK-NEXT:   not fused with launch 1: another kernel must run between the two, or the host must read a length

x = @param:x -> float_type, {8, 64}
e = exp(x)
sums = prefix_scan_sum[axis=1](e)
sum = add(e,sums)

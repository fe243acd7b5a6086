// RUN: nibble explain %s --target cpu --text | FileCheck %s

// Four shifted slices need each exponential.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: it is read at too many different indices

x = @param:x -> float_type, {8, 64}
e = exp(x)
s0 = slice[axes={1},starts={0},ends={60}](e)
s1 = slice[axes={1},starts={1},ends={61}](e)
s2 = slice[axes={1},starts={2},ends={62}](e)
s3 = slice[axes={1},starts={3},ends={63}](e)
a = add(s0,s1)
b = add(s2,s3)
sum = add(a,b)

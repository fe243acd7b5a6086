// RUN: nibble read %s -p fuse | FileCheck %s

// A result with one element for each row is stored by the kernel that reduces the rows.
// CHECK:      kernel[result=0](x), [[K:.mlir_reduce_max_sub.]] -> float_type, {8, 1}
// CHECK-NEXT: kernel[result=1](x), [[K]] -> float_type, {8, 64}
// CHECK-NEXT: @return

x = @param:x -> float_type, {8, 64}
largest = reduce_max[axes={1}](x)
largests = multibroadcast[out_lens={8, 64}](largest)
shifted = sub(x,largests)
both = @return(largest,shifted)

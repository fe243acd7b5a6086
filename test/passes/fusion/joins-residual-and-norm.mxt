// RUN: nibble read %s -p fuse | FileCheck %s

// The sum must be stored anyway, and the norm's kernel does that.
// CHECK:      kernel[result=0](x,y), [[K:.mlir_add_mul_reduce_sum_rsqrt_mul.]]
// CHECK-NEXT: kernel[result=1](x,y), [[K]]
// CHECK-NEXT: @return

x = @param:x -> float_type, {8, 64}
y = @param:y -> float_type, {8, 64}
sum = add(x,y)
squares = mul(sum,sum)
total = reduce_sum[axes={1}](squares)
gain = rsqrt(total)
gains = multibroadcast[out_lens={8, 64}](gain)
norm = mul(sum,gains)
both = @return(sum,norm)

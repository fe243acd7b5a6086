// RUN: nibble read %s -p fuse_attention -p fuse | FileCheck %s

// The log-sum-exp, spelt as MIGraphX hands it to rocMLIR, is a second result of the attention.
// CHECK:      kernel[result=0](x,w,v), [[K:.mlir_masked_attention_attention_lse.*]] -> float_type, {8, 16}
// CHECK-NEXT: kernel[result=1](x,w,v), {{.*}} -> float_type, {8, 1}
// CHECK-NEXT: @return

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
v = @param:v -> float_type, {64, 16}
scores = dot(x,w)
largest = reduce_max[axes={1}](scores)
largests = multibroadcast[out_lens={8, 64}](largest)
shifted = sub(scores,largests)
weights = exp(shifted)
total = reduce_sum[axes={1}](weights)
totals = multibroadcast[out_lens={8, 64}](total)
shares = div(weights,totals)
values = dot(shares,v)
logarithm = log(total)
lse = add(logarithm,largest)
both = @return(values,lse)

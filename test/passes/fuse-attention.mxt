// RUN: nibble read %s -p fuse_attention | FileCheck %s
// RUN: nibble compile %s --target gfx950 --emit kernel | FileCheck %s --check-prefix=FORM

// The softmax is spelt out, as MIGraphX hands it on. The division becomes the scale, and the mask the bias.
// CHECK-NOT: = dot(
// CHECK:     masked_attention[scale=0.25,function="s",partial=0](q,k,v,mask,

// FORM-NOT:  kernel.row
// FORM:      "kernel.attention"{{.*}}depth = 16 {{.*}}keys = 24 {{.*}}queries = 8
// FORM-NOT:  "kernel.

q = @param:q -> float_type, {8, 16}
k = @param:k -> float_type, {16, 24}
v = @param:v -> float_type, {24, 16}
mask = @param:mask -> float_type, {8, 24}
four = @literal{4} -> float_type, {1}
fours = multibroadcast[out_lens={8, 24}](four)
product = dot(q,k)
scaled = div(product,fours)
scores = add(scaled,mask)
largest = reduce_max[axes={1}](scores)
largests = multibroadcast[out_lens={8, 24}](largest)
shifted = sub(scores,largests)
powers = exp(shifted)
total = reduce_sum[axes={1}](powers)
totals = multibroadcast[out_lens={8, 24}](total)
weights = div(powers,totals)
result = dot(weights,v)

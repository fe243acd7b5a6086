// RUN: nibble read %s -p fuse_attention -p group_query_heads | FileCheck %s

// Eight heads of one query share their keys, and become one head of eight.
// CHECK:      masked_attention{{.*}} -> half_type, {1, 8, 16}
// CHECK-NEXT: reshape[dims={8, 1, 16}]

q = @param:q -> half_type, {8, 1, 16}
k = @param:k -> half_type, {1, 16, 4096}
v = @param:v -> half_type, {1, 4096, 16}
keys = multibroadcast[out_lens={8, 16, 4096}](k)
values = multibroadcast[out_lens={8, 4096, 16}](v)
scores = dot(q,keys)
weights = softmax[axis=2](scores)
result = dot(weights,values)

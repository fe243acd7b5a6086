// RUN: nibble read %s -p fuse_attention -p 'split_keys{compute_units=64}' | FileCheck %s
// RUN: nibble read %s -p fuse_attention -p 'split_keys{compute_units=8}' | FileCheck %s --check-prefix=BUSY

// Eight heads fill 64 units with eight parts each, which stay in f32 until they are merged.
// CHECK:      [[SUMS:@[0-9]+]] = masked_attention{{.*}}partial=1{{.*}} -> float_type, {8, 8, 1, 16}
// CHECK-NEXT: [[LSE:@[0-9]+]] = attention_lse
// CHECK-NEXT: merge_attention([[SUMS]],[[LSE]])

// BUSY:     masked_attention{{.*}}partial=0
// BUSY-NOT: merge_attention

q = @param:q -> half_type, {8, 1, 16}
k = @param:k -> half_type, {1, 16, 4096}
v = @param:v -> half_type, {1, 4096, 16}
keys = multibroadcast[out_lens={8, 16, 4096}](k)
values = multibroadcast[out_lens={8, 4096, 16}](v)
scores = dot(q,keys)
weights = softmax[axis=2](scores)
result = dot(weights,values)

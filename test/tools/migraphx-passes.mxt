// RUN: nibble read %s -p eliminate_identity | FileCheck %s --check-prefix=IDENTITY --implicit-check-not=identity
// RUN: nibble read %s -p eliminate_common_subexpression | FileCheck %s --check-prefix=COMMON
// RUN: nibble read %s -p rewrite_pooling | FileCheck %s --check-prefix=POOLING --implicit-check-not=pooling
// RUN: nibble read %s -p rewrite_reduce | FileCheck %s --check-prefix=REDUCE --implicit-check-not=softmax
// RUN: nibble read %s -p fuse_pointwise -p fuse_reduce | FileCheck %s --check-prefix=FUSE
// RUN: nibble read %s -p optimize_module -p eliminate_pad | FileCheck %s --check-prefix=OPTIMIZE
// RUN: nibble read %s -O | FileCheck %s --check-prefix=OPTIMIZE

// IDENTITY: exp(x)
// IDENTITY: add(

// COMMON:      [[EXP:@[0-9]+]] = exp(
// COMMON-NEXT: add([[EXP]],[[EXP]])

// POOLING: reduce_max
// POOLING: softmax

// REDUCE: pooling
// REDUCE: reduce_sum

// FUSE: nibble.stage = fused
// FUSE: kernel(

// OPTIMIZE:      [[EXP:@[0-9]+]] = exp(x)
// OPTIMIZE-NEXT: [[SUM:@[0-9]+]] = add([[EXP]],[[EXP]])
// OPTIMIZE-NEXT: [[FILTER:@[0-9]+]] = @literal{-2}
// OPTIMIZE-NEXT: convolution[padding={1, 0, 0, 2},{{.*}}]([[SUM]],[[FILTER]])
module: "main"
x = @param:x -> float_type, {1, 1, 3, 2}, {6, 6, 2, 1}
@1 = identity(x) -> float_type, {1, 1, 3, 2}, {6, 6, 2, 1}
@2 = exp(@1) -> float_type, {1, 1, 3, 2}, {6, 6, 2, 1}
@3 = exp(@1) -> float_type, {1, 1, 3, 2}, {6, 6, 2, 1}
@4 = add(@2,@3) -> float_type, {1, 1, 3, 2}, {6, 6, 2, 1}
@5 = pad[pads={0, 0, 1, 0, 0, 0, 0, 2}](@4) -> float_type, {1, 1, 4, 4}, {16, 16, 4, 1}
@6 = @literal{2} -> float_type, {1, 1, 1, 1}, {1, 1, 1, 1}
@7 = neg(@6) -> float_type, {1, 1, 1, 1}, {1, 1, 1, 1}
@8 = convolution(@5,@7) -> float_type, {1, 1, 4, 4}, {16, 16, 4, 1}
@9 = pooling[mode=max,lengths={2, 2},stride={2, 2}](@8) -> float_type, {1, 1, 2, 2}, {4, 4, 2, 1}
@10 = softmax[axis=3](@9) -> float_type, {1, 1, 2, 2}, {4, 4, 2, 1}
@11 = @return(@10)

// RUN: nibble read %s -p fuse | FileCheck %s

// The product takes the epilogues of both its users, and is not stored itself.
// CHECK:      kernel[result=0](x,w), [[K:.mlir_dot_relu_tanh_transpose.]] -> float_type, {8, 64}
// CHECK-NEXT: kernel[result=1](x,w), [[K]] -> float_type, {64, 8}
// CHECK-NEXT: @return

x = @param:x -> float_type, {8, 64}
w = @param:w -> float_type, {64, 64}
product = dot(x,w)
first = relu(product)
second = tanh(product)
turned = transpose[permutation={1, 0}](second)
both = @return(first,turned)

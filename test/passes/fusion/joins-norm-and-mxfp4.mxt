// RUN: nibble read %s -p fuse | FileCheck %s

// The norm is quantised as it is stored, into two buffers.
// CHECK:      kernel[result=0](sum), [[K:.mlir_mul_reduce_sum_rsqrt_mul_mxfp4_elements_mxfp4_scales.]] -> fp4x2_type, {8, 32}
// CHECK-NEXT: kernel[result=1](sum), [[K]] -> fp8e8m0_type, {8, 2}
// CHECK-NEXT: @return

sum = @param:sum -> float_type, {8, 64}
squares = mul(sum,sum)
total = reduce_sum[axes={1}](squares)
gain = rsqrt(total)
gains = multibroadcast[out_lens={8, 64}](gain)
norm = mul(sum,gains)
elements = mxfp4_elements(norm)
scales = mxfp4_scales(norm)
both = @return(elements,scales)

// An MXFP4 product with a bias, whose activations are quantised on the fly.
x = @param:x -> float_type, {64, 256}
codes = @param:codes -> fp4x2_type, {64, 128}
scales = @param:scales -> fp8e8m0_type, {64, 8, 1}
bias = @param:bias -> float_type, {64}

blocks = reshape[dims={64, 8, 32}](x)
magnitudes = abs(blocks)
largest = reduce_max[axes={2}](magnitudes)
x_scale = mx_scale(largest)
x_repeated = multibroadcast[out_lens={64, 8, 32}](x_scale)
x_scales = reshape[dims={64, 256}](x_repeated)
quotient = quantizelinear[out_type=2](x,x_scales)
packed = pack_fp4(quotient)
x_elements = unpack_fp4(packed)
a = dequantizelinear(x_elements,x_scales)

w_repeated = multibroadcast[out_lens={64, 8, 32}](scales)
w_scales = reshape[dims={64, 256}](w_repeated)
w_elements = unpack_fp4(codes)
w = dequantizelinear(w_elements,w_scales)
b = transpose[permutation={1, 0}](w)

product = dot(a,b)
biases = multibroadcast[out_lens={64, 64}](bias)
result = add(product,biases)

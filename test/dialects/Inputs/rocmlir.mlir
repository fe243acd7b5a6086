module {
  func.func @native_fp4(%arg0: !migraphx.shaped<2x64xf4E2M1FN, 64x1>, %arg1: !migraphx.shaped<3x64xf4E2M1FN, 64x1>, %arg2: !migraphx.shaped<2x2x1xf32, 2x1x1>, %arg3: !migraphx.shaped<64x3xf8E8M0FNU, 0x1>) -> !migraphx.shaped<2x3xf32, 3x1> attributes {rock.arch = "gfx950:sramecc+:xnack-", rock.kernel = "mixr", rock.num_chiplets = 8 : i64, rock.num_cu = 256 : i64} {
    %0 = migraphx.transpose %arg1 {permutation = [1, 0]} : <3x64xf4E2M1FN, 64x1> -> <64x3xf4E2M1FN, 1x64>
    %1 = migraphx.multibroadcast %arg2 {out_dyn_dims = [], out_lens = [2, 2, 32]} : <2x2x1xf32, 2x1x1> -> <2x2x32xf32, 2x1x0>
    %2 = migraphx.reshape %1 {dims = [2, -1]} : <2x2x32xf32, 2x1x0> -> <2x64xf32, 64x1>
    %3 = migraphx.quant_dot %arg0 scaled by %2, %0 scaled by %arg3 {perf_config = "v3:64,64,8,32,32,4,1,1,2,1,1"} : <2x64xf4E2M1FN, 64x1> scaled by !migraphx.shaped<2x64xf32, 64x1>, <64x3xf4E2M1FN, 1x64> scaled by !migraphx.shaped<64x3xf8E8M0FNU, 0x1> -> <2x3xf32, 3x1>
    return %3 : !migraphx.shaped<2x3xf32, 3x1>
  }
  func.func @carrier_fp4(%arg0: !migraphx.shaped<2x16xf8E4M3FN, 16x1>, %arg1: !migraphx.shaped<32x3xf8E4M3FN, 1x32>, %arg2: !migraphx.shaped<2x32xf32, 1x0>, %arg3: !migraphx.shaped<32x3xf32, 0x1>) -> !migraphx.shaped<2x3xf32, 3x1> attributes {arch = "amdgcn-amd-amdhsa:gfx942:xnack-", kernel, num_cu = 304 : i64} {
    %0 = migraphx.unpack %arg0 {axis = 1 : i64} : <2x16xf8E4M3FN, 16x1> -> <2x32xf8E4M3FN, 32x1>
    %1 = migraphx.quant_dot %0 scaled by %arg2, %arg1 scaled by %arg3 : <2x32xf8E4M3FN, 32x1> scaled by !migraphx.shaped<2x32xf32, 1x0>, <32x3xf8E4M3FN, 1x32> scaled by !migraphx.shaped<32x3xf32, 0x1> -> <2x3xf32, 3x1>
    return %1 : !migraphx.shaped<2x3xf32, 3x1>
  }
  func.func @quantized(%arg0: !migraphx.shaped<1x2x4xf32, 8x4x1>, %arg1: !migraphx.shaped<4x3xui8, 3x1>, %arg2: !migraphx.shaped<1xf32, 0>, %arg3: !migraphx.shaped<1xsi8, 0>) -> (!migraphx.shaped<1x2x6xf32, 12x6x1>, !migraphx.shaped<1x2x6xf32, 12x6x1>) {
    %0 = migraphx.quantizelinear %arg0, %arg2, %arg3 {out_type = 5 : i64} : <1x2x4xf32, 8x4x1>, <1xf32, 0>, !migraphx.shaped<1xsi8, 0> -> <1x2x4xsi8, 8x4x1>
    %1 = migraphx.unpack %arg1 {axis = 1 : i64} : <4x3xui8, 3x1> -> <4x6xsi8, 6x1>
    %2 = migraphx.quant_dot %0, %1 : <1x2x4xsi8, 8x4x1>, <4x6xsi8, 6x1> -> <1x2x6xsi32, 12x6x1>
    %3 = migraphx.dequantizelinear %2, %arg2 : <1x2x6xsi32, 12x6x1>, <1xf32, 0> -> <1x2x6xf32, 12x6x1>
    %4 = migraphx.dequantizelinear %1, %arg2, %arg3 : <4x6xsi8, 6x1>, <1xf32, 0>, !migraphx.shaped<1xsi8, 0> -> <4x6xf32, 6x1>
    %5 = migraphx.dot %arg0, %4 : <1x2x4xf32, 8x4x1>, <4x6xf32, 6x1> -> <1x2x6xf32, 12x6x1>
    return %3, %5 : !migraphx.shaped<1x2x6xf32, 12x6x1>, !migraphx.shaped<1x2x6xf32, 12x6x1>
  }
  func.func @elementwise(%arg0: !migraphx.shaped<2x3xf16, 3x1>, %arg1: !migraphx.shaped<2x3xf16, 0x1>) -> !migraphx.shaped<2x3xf16, 3x1> {
    %0 = migraphx.abs %arg0 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %1 = migraphx.ceil %0 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %2 = migraphx.erf %1 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %3 = migraphx.exp %2 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %4 = migraphx.floor %3 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %5 = migraphx.neg %4 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %6 = migraphx.relu %5 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %7 = migraphx.sigmoid %6 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %8 = migraphx.rsqrt %7 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %9 = migraphx.sqrt %8 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %10 = migraphx.log %9 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %11 = migraphx.recip %10 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %12 = migraphx.tanh %11 : <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %13 = migraphx.add %12, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %14 = migraphx.sub %13, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %15 = migraphx.mul %14, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %16 = migraphx.div %15, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %17 = migraphx.pow %16, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %18 = migraphx.max %17, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %19 = migraphx.equal %18, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %20 = migraphx.greater %19, %arg1 : <2x3xf16, 3x1>, <2x3xf16, 0x1> -> <2x3xf16, 3x1>
    %21 = migraphx.convert %20 {target_type = 0 : i64} : <2x3xf16, 3x1> to <2x3xsi8, 3x1>
    %22 = migraphx.where %21, %arg0, %18 : <2x3xsi8, 3x1>, <2x3xf16, 3x1>, <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    %23 = migraphx.clip %22, %arg1, %arg0 : <2x3xf16, 3x1>, <2x3xf16, 0x1>, <2x3xf16, 3x1> -> <2x3xf16, 3x1>
    return %23 : !migraphx.shaped<2x3xf16, 3x1>
  }
  func.func @convolutions(%arg0: !migraphx.shaped<1x2x5x5xf32, 50x1x10x2>, %arg1: !migraphx.shaped<4x2x3x3xf32, 18x9x3x1>, %arg2: !migraphx.shaped<1x2x5x5xf8E4M3FN, 50x25x5x1>, %arg3: !migraphx.shaped<4x2x3x3xf8E4M3FN, 18x9x3x1>) -> (!migraphx.shaped<1x2x5x5xf32, 50x25x5x1>, !migraphx.shaped<1x4x3x3xf32, 36x9x3x1>) {
    %0 = migraphx.convolution %arg0, %arg1 {dilation = [1, 1], group = 1 : i64, padding = [1, 1, 1, 1], padding_mode = 0 : i64, stride = [2, 2]} : <1x2x5x5xf32, 50x1x10x2>, <4x2x3x3xf32, 18x9x3x1> -> <1x4x3x3xf32, 36x1x12x4>
    %1 = migraphx.backwards_data_convolution %0, %arg1 {dilation = [1, 1], group = 1 : i64, padding = [1, 1, 1, 1], padding_mode = 0 : i64, stride = [2, 2]} : <1x4x3x3xf32, 36x1x12x4>, <4x2x3x3xf32, 18x9x3x1> -> <1x2x5x5xf32, 50x25x5x1>
    %2 = migraphx.quant_convolution %arg2, %arg3 {dilation = [1, 1], group = 1 : i64, padding = [1, 1, 1, 1], padding_mode = 0 : i64, stride = [2, 2]} : <1x2x5x5xf8E4M3FN, 50x25x5x1>, <4x2x3x3xf8E4M3FN, 18x9x3x1> -> <1x4x3x3xf32, 36x9x3x1>
    return %1, %2 : !migraphx.shaped<1x2x5x5xf32, 50x25x5x1>, !migraphx.shaped<1x4x3x3xf32, 36x9x3x1>
  }
  func.func @views_and_reductions(%arg0: !migraphx.shaped<3x7xf32, 8x1>, %arg1: !migraphx.shaped<f32>) -> (!migraphx.shaped<1x1xf32, 1x1>, !migraphx.shaped<1x4xf32, 4x1>) {
    %0 = migraphx.literal(dense<2.500000e+00> : tensor<1xf32>) : <3x4xf32, 0x0>
    %1 = migraphx.literal(dense<[1.000000e+00, 0xFF800000, 3.000000e+00]> : tensor<3xf32>) : <3xf32, 1>
    %2 = migraphx.broadcast %1 {axis = 0 : i64, out_dyn_dims = [], out_lens = [3, 4]} : <3xf32, 1> -> <3x4xf32, 1x0>
    %3 = migraphx.slice %arg0 {axes = [1], ends = [6], starts = [2]} : <3x7xf32, 8x1> -> <3x4xf32, 8x1>
    %4 = migraphx.add %3, %0 : <3x4xf32, 8x1>, <3x4xf32, 0x0> -> <3x4xf32, 4x1>
    %5 = migraphx.max %4, %2 : <3x4xf32, 4x1>, <3x4xf32, 1x0> -> <3x4xf32, 4x1>
    %6 = migraphx.softmax %5 {axis = 1 : i64} : <3x4xf32, 4x1> -> <3x4xf32, 4x1>
    %7 = migraphx.reduce_max %6 {axes = [1]} : <3x4xf32, 4x1> -> <3x1xf32, 1x1>
    %8 = migraphx.reduce_sum %7 {axes = [0]} : <3x1xf32, 1x1> -> <1x1xf32, 1x1>
    %9 = migraphx.reduce_mean %6 {axes = [0]} : <3x4xf32, 4x1> -> <1x4xf32, 4x1>
    %10 = migraphx.mul %9, %arg1 : <1x4xf32, 4x1>, <f32> -> <1x4xf32, 4x1>
    return %8, %10 : !migraphx.shaped<1x1xf32, 1x1>, !migraphx.shaped<1x4xf32, 4x1>
  }
}

module attributes {nibble.functions = [{inputs = [{element = "f32", lens = [4, 64], size = 1024 : i64, strides = [64, 1]}], launches = [{arguments = [{place = 0 : i64, space = "input"}, {place = 0 : i64, space = "workspace"}], symbol = "f_launch0"}, {arguments = [{place = 0 : i64, space = "workspace"}, {place = 1024 : i64, space = "workspace"}], symbol = "f_launch1"}, {arguments = [{place = 0 : i64, space = "workspace"}, {place = 1024 : i64, space = "workspace"}, {place = 1280 : i64, space = "workspace"}], symbol = "f_launch2"}, {arguments = [{place = 1280 : i64, space = "workspace"}, {place = 0 : i64, space = "output"}], symbol = "f_launch3"}], name = "f", outputs = [{element = "ui8", lens = [136], size = 136 : i64, strides = [1]}], workspace = 1536 : i64}], nibble.stage = "migraphx", nibble.target = "gfx950"} {
  func.func @f_launch0(%arg0: !migraphx.shaped<4x64xf32, 64x1>) -> !migraphx.shaped<4x64xf32, 64x1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.reduce_max %arg0 {axes = [0]} : <4x64xf32, 64x1> -> <1x64xf32, 64x1>
    %1 = migraphx.multibroadcast %0 {out_dyn_dims = [], out_lens = [4, 64]} : <1x64xf32, 64x1> -> <4x64xf32, 0x1>
    %2 = migraphx.sub %arg0, %1 : <4x64xf32, 64x1>, <4x64xf32, 0x1> -> <4x64xf32, 64x1>
    %3 = migraphx.exp %2 : <4x64xf32, 64x1> -> <4x64xf32, 64x1>
    return %3 : !migraphx.shaped<4x64xf32, 64x1>
  }
  func.func @f_launch1(%arg0: !migraphx.shaped<4x64xf32, 64x1>) -> !migraphx.shaped<1x64xf32, 64x1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.reduce_sum %arg0 {axes = [0]} : <4x64xf32, 64x1> -> <1x64xf32, 64x1>
    %1 = migraphx.recip %0 : <1x64xf32, 64x1> -> <1x64xf32, 64x1>
    return %1 : !migraphx.shaped<1x64xf32, 64x1>
  }
  func.func @f_launch2(%arg0: !migraphx.shaped<4x64xf32, 64x1>, %arg1: !migraphx.shaped<1x64xf32, 64x1>) -> !migraphx.shaped<136xui8, 1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.multibroadcast %arg1 {out_dyn_dims = [], out_lens = [4, 64]} : <1x64xf32, 64x1> -> <4x64xf32, 0x1>
    %1 = migraphx.mul %arg0, %0 : <4x64xf32, 64x1>, <4x64xf32, 0x1> -> <4x64xf32, 64x1>
    %2 = migraphx.pack_mxfp4 %1 : <4x64xf32, 64x1> -> <136xui8, 1>
    return %2 : !migraphx.shaped<136xui8, 1>
  }
  func.func @f_launch3(%arg0: !migraphx.shaped<136xui8, 1>) -> !migraphx.shaped<136xui8, 1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.slice %arg0 {axes = [0], ends = [128], starts = [0]} : <136xui8, 1> -> <128xui8, 1>
    %1 = migraphx.bit_cast %0 {target_type = 18 : i64} : <128xui8, 1> to <128xf8E4M3FN, 1>
    %2 = migraphx.reshape %1 {dims = [4, 32]} : <128xf8E4M3FN, 1> -> <4x32xf8E4M3FN, 32x1>
    %3 = migraphx.bit_cast %2 {target_type = 4 : i64} : <4x32xf8E4M3FN, 32x1> to <4x32xui8, 32x1>
    %4 = migraphx.reshape %3 {dims = [128]} : <4x32xui8, 32x1> -> <128xui8, 1>
    %5 = migraphx.slice %arg0 {axes = [0], ends = [136], starts = [128]} : <136xui8, 1> -> <8xui8, 1>
    %6 = migraphx.bit_cast %5 {target_type = 64 : i64} : <8xui8, 1> to <8xf8E8M0FNU, 1>
    %7 = migraphx.reshape %6 {dims = [4, 2, 1]} : <8xf8E8M0FNU, 1> -> <4x2x1xf8E8M0FNU, 2x1x1>
    %8 = migraphx.reshape %7 {dims = [4, 2]} : <4x2x1xf8E8M0FNU, 2x1x1> -> <4x2xf8E8M0FNU, 2x1>
    %9 = migraphx.bit_cast %8 {target_type = 4 : i64} : <4x2xf8E8M0FNU, 2x1> to <4x2xui8, 2x1>
    %10 = migraphx.reshape %9 {dims = [8]} : <4x2xui8, 2x1> -> <8xui8, 1>
    %11 = migraphx.concat %4, %10 {axis = 0 : i64} : <128xui8, 1>, <8xui8, 1> -> <136xui8, 1>
    return %11 : !migraphx.shaped<136xui8, 1>
  }
}

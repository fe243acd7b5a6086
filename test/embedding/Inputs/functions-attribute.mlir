module attributes {nibble.functions = [{inputs = [{element = "f32", lens = [4, 4], size = 64 : i64, strides = [4, 1]}], launches = [{arguments = [{place = 0 : i64, space = "input"}, {place = 0 : i64, space = "workspace"}], symbol = "two_launch0"}, {arguments = [{place = 0 : i64, space = "workspace"}, {place = 0 : i64, space = "output"}], symbol = "two_launch1"}], name = "two", outputs = [{element = "f32", lens = [4, 1], size = 16 : i64, strides = [1, 1]}], workspace = 256 : i64}], nibble.stage = "migraphx", nibble.target = "gfx950"} {
  func.func @two_launch0(%arg0: !migraphx.shaped<4x4xf32, 4x1>) -> !migraphx.shaped<4x4xf32, 4x1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.dot %arg0, %arg0 : <4x4xf32, 4x1>, <4x4xf32, 4x1> -> <4x4xf32, 4x1>
    return %0 : !migraphx.shaped<4x4xf32, 4x1>
  }
  func.func @two_launch1(%arg0: !migraphx.shaped<4x4xf32, 4x1>) -> !migraphx.shaped<4x1xf32, 1x1> attributes {rock.arch = "gfx950", rock.kernel = "mixr", rock.num_chiplets = 0 : i64, rock.num_cu = 0 : i64} {
    %0 = migraphx.reduce_sum %arg0 {axes = [1]} : <4x4xf32, 4x1> -> <4x1xf32, 1x1>
    return %0 : !migraphx.shaped<4x1xf32, 1x1>
  }
}

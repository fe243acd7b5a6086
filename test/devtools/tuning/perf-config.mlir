// RUN: nibble compile %s --target cpu:x86-64-v3 --emit kernel | FileCheck %s
// RUN: sed 's/part_m=4/part_m=40/' %s | not nibble compile - --target cpu:x86-64-v3 --emit kernel 2>&1 \
// RUN:   | FileCheck %s --check-prefix=BAD

// CHECK: tile = {k = 8 : i64, m = 12 : i64, n = 48 : i64, part_m = 4 : i64, part_n = 24 : i64}
// BAD: perf_config 'tile:m=12,n=48,k=8,part_m=40,part_n=24' is not one of this product's: tile:m=12,
func.func @chosen(%a: !migraphx.shaped<12x8xf32, 8x1>, %b: !migraphx.shaped<8x48xf32, 48x1>)
    -> !migraphx.shaped<12x48xf32, 48x1> {
  %0 = migraphx.dot %a, %b {perf_config = "tile:m=12,n=48,k=8,part_m=4,part_n=24"}
      : <12x8xf32, 8x1>, <8x48xf32, 48x1> -> <12x48xf32, 48x1>
  return %0 : !migraphx.shaped<12x48xf32, 48x1>
}

// One of rocMLIR's is passed over.
// CHECK: func.func @foreign(
func.func @foreign(%a: !migraphx.shaped<12x8xf32, 8x1>, %b: !migraphx.shaped<8x48xf32, 48x1>)
    -> !migraphx.shaped<12x48xf32, 48x1> {
  %0 = migraphx.dot %a, %b {perf_config = "v3:64,64,8,32,32,8,1,1,2,1,1"}
      : <12x8xf32, 8x1>, <8x48xf32, 48x1> -> <12x48xf32, 48x1>
  return %0 : !migraphx.shaped<12x48xf32, 48x1>
}

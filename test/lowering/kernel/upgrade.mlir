// RUN: nibble-opt %s --target gfx950 | FileCheck %s --check-prefixes=CHECK,GFX950
// RUN: nibble-opt %s --target sm_90 | FileCheck %s --check-prefixes=CHECK,SM90
// RUN: nibble-opt %s | nibble-opt --target gfx942 | FileCheck %s --check-prefixes=CHECK,GFX942

// This is `kernel` text as the first release wrote it. Its scalar functions become public, and `below` gets a prefix.
// Of the 34 bytes, 32 are the elements of two blocks, and their scales follow.
// CHECK:       #[[SCALE:.*]] = affine_map<(d0) -> (d0 floordiv 32 + 32)>
// CHECK-LABEL: func.func @quantize.body(
// CHECK:         arith.index_castui {{.*}} {kernel.below = 8 : i64}
// CHECK:         %[[BLOCK:.*]] = affine.apply #[[SCALE]](%arg4)
// CHECK-NEXT:    "kernel.store_mxfp4"(%{{.*}}, %arg2, %arg4, %arg2, %[[BLOCK]])
func.func private @quantize.body(%x: memref<8xf32>, %indices: memref<64xi64>, %out: memref<34xi8>, %i: index, %j: index) {
  %number = memref.load %indices[%j] : memref<64xi64>
  %index = arith.index_castui %number {below = 8} : i64 to index
  %element = memref.load %x[%index] : memref<8xf32>
  "kernel.store_mxfp4"(%element, %out, %j) : (f32, memref<34xi8>, index) -> ()
  return
}

// The last buffer is the result.
// CHECK-LABEL: func.func @quantize(
// CHECK-NEXT:    "kernel.read"(%arg0)
// CHECK-NEXT:    "kernel.read"(%arg1)
// CHECK-NEXT:    "kernel.write"(%arg2)
// CHECK-NEXT:    "kernel.map"(%0, %1, %2) {{.*}}schedule = "map"
func.func @quantize(%x: memref<8xf32>, %indices: memref<64xi64>, %out: memref<34xi8>) {
  "kernel.map"() {body = @quantize.body, inner = 64, lanes = 8, outer = 1} : () -> ()
  return
}

func.func private @rows(%x: memref<16384xf16>, %out: memref<4096xf32>, %batch: index, %row: index, %k: index) -> f16 {
  %at = affine.apply affine_map<(row, k) -> (row * 256 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<16384xf16>
  return %element : f16
}

func.func private @store(%x: memref<16384xf16>, %out: memref<4096xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 64 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<4096xf32>
  return
}

// What `staged = false` meant depends on the target, and is settled as soon as that is known.
// CHECK-LABEL: func.func @product(
// GFX950:        load = "direct"{{.*}}load = "direct"{{.*}}paired = true, schedule = "amd.direct", stages = 4
// GFX942:        load = "buffer"{{.*}}load = "buffer"{{.*}}paired = true, schedule = "amd.staged", stages = 2
// SM90:          load = "tma"{{.*}}load = "tma"{{.*}}paired = false, schedule = "nvidia.pipelined", stages = 4
func.func @product(%x: memref<16384xf16>, %out: memref<4096xf32>) {
  "kernel.contraction"() {
    a = {along_k = true, element = @rows, scales = [], staged = false},
    b = {along_k = true, element = @rows, scales = [], staged = false},
    batch = 1, body = @store, k = 256, m = 64, n = 64, tile = {k = 64, m = 64, n = 64, part_m = 64, part_n = 64}
  } : () -> ()
  return
}

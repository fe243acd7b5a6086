// RUN: nibble-opt %s --target cpu:x86-64-v3 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,GPU

// CPU:      func.func @scale({{.*}}: index) attributes {nibble.launch = {block = 1 : i64, grid = 1
// GPU:      gpu.func @scale({{.*}}) kernel attributes {known_block_size = array<i32: 64, 1, 1>

// Neighbours come in one load, and what is the same for all lanes stays a scalar until it is used.
// CHECK:      vector.load {{.*}} : memref<60xf32>, vector<4xf32>
// CHECK-NEXT: %[[FACTOR:.*]] = memref.load {{.*}} : memref<6xf32>
// CHECK-NEXT: vector.broadcast %[[FACTOR]] : f32 to vector<4xf32>
// CHECK:      vector.store {{.*}} {alignment = 8 : i64} : memref<60xf32>, vector<4xf32>

// The ten elements of a row end in a shorter vector.
// CHECK:      vector.store {{.*}} : memref<60xf32>, vector<2xf32>

func.func @body(%x: memref<60xf32>, %factors: memref<6xf32>, %out: memref<60xf32>, %i: index, %j: index) {
  %at = affine.apply affine_map<(i, j) -> (i * 10 + j)>(%i, %j)
  %element = memref.load %x[%at] : memref<60xf32>
  %factor = memref.load %factors[%i] : memref<6xf32>
  %product = arith.mulf %element, %factor : f32
  memref.store %product, %out[%at] : memref<60xf32>
  return
}

func.func @scale(%x: memref<60xf32>, %factors: memref<6xf32>, %out: memref<60xf32>) {
  %0 = "kernel.read"(%x) : (memref<60xf32>) -> !kernel.buffer
  %1 = "kernel.read"(%factors) : (memref<6xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%out) : (memref<60xf32>) -> !kernel.buffer
  "kernel.map"(%0, %1, %2) {schedule = "map", outer = 6, inner = 10, lanes = 4, body = @body} : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

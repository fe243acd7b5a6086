// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s

// In a step, each of 64 threads loads its own 8 elements of two columns and of the row, straight to registers.
// CHECK:          nibble.launch = {block = 64
// CHECK:          scf.for %{{.*}} = %c0 to %c2
// CHECK-COUNT-2:    vector.load {{.*}} : memref<4096xf32>, vector<8xf32>
// CHECK:            vector.load {{.*}} : memref<1024xf32>, vector<8xf32>
// CHECK-COUNT-16:   "llvm.fmuladd"
// CHECK-NOT:        gpu.barrier
// CHECK:            scf.yield

// The slices are added up within a wave, and then across the waves.
// CHECK-COUNT-10: gpu.shuffle xor
// CHECK:          gpu.barrier
// CHECK:          memref.store {{.*}} : memref<4xf32>

func.func @a(%x: memref<1024xf32>, %w: memref<4096xf32>, %out: memref<4xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k)>(%row, %k)
  %element = memref.load %x[%at] : memref<1024xf32>
  return %element : f32
}

func.func @b(%x: memref<1024xf32>, %w: memref<4096xf32>, %out: memref<4xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (row * 1024 + k)>(%row, %k)
  %element = memref.load %w[%at] : memref<4096xf32>
  return %element : f32
}

func.func @store(%x: memref<1024xf32>, %w: memref<4096xf32>, %out: memref<4xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<4xf32>
  return
}

func.func @product(%x: memref<1024xf32>, %w: memref<4096xf32>, %out: memref<4xf32>) {
  %0 = "kernel.read"(%x) : (memref<1024xf32>) -> !kernel.buffer
  %1 = "kernel.read"(%w) : (memref<4096xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%out) : (memref<4xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1, %2) {
    schedule = "gpu.sliced", batch = 1, m = 1, n = 4, k = 1024, body = @store,
    tile = {m = 1, n = 2, k = 512, part_m = 1, part_n = 2},
    a = {element = @a, scales = [], along_k = true, load = "in_place"},
    b = {element = @b, scales = [], along_k = true, load = "in_place"}
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

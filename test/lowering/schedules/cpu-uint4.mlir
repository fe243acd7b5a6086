// RUN: nibble-opt %s --target cpu:x86-64-v3 --kernel-to-tiled | FileCheck %s

// For each block, a loop over its four words loads one vector, and takes eight vectors of weights from it.
// CHECK:         scf.for %{{.*}} = %c0 to %c2
// CHECK:           vector.load {{.*}} : memref<16xi8>, vector<8xi8>
// CHECK:           scf.for %{{.*}} = %c0 to %c4
// CHECK:             vector.load {{.*}} : memref<256xi8>, vector<32xi8>
// CHECK-NOT:         arith.uitofp
// CHECK-COUNT-8:     "llvm.fmuladd"
// CHECK:             scf.yield

// The block's sums are scaled once.
// CHECK:           vector.load {{.*}} : memref<16xf32>, vector<8xf32>
// CHECK:           "llvm.fmuladd"

func.func @a(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k)>(%row, %k)
  %element = memref.load %x[%at] : memref<64xf32>
  return %element : f32
}

func.func @b(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>, %batch: index, %row: index, %k: index) -> i8 {
  %at = affine.apply affine_map<(row, k) -> (k floordiv 4 * 32 + row * 4 + k mod 4)>(%row, %k)
  %element = memref.load %w[%at] : memref<256xi8>
  return %element : i8
}

func.func @scale(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k * 8 + row)>(%row, %k)
  %element = memref.load %s[%at] : memref<16xf32>
  return %element : f32
}

func.func @zero_point(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>, %batch: index, %row: index, %k: index) -> i8 {
  %at = affine.apply affine_map<(row, k) -> (k * 8 + row)>(%row, %k)
  %element = memref.load %z[%at] : memref<16xi8>
  return %element : i8
}

func.func @store(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<8xf32>
  return
}

func.func @product(%x: memref<64xf32>, %w: memref<256xi8>, %s: memref<16xf32>, %z: memref<16xi8>, %out: memref<8xf32>) {
  %0 = "kernel.read"(%x) : (memref<64xf32>) -> !kernel.buffer
  %1 = "kernel.read"(%w) : (memref<256xi8>) -> !kernel.buffer
  %2 = "kernel.read"(%s) : (memref<16xf32>) -> !kernel.buffer
  %3 = "kernel.read"(%z) : (memref<16xi8>) -> !kernel.buffer
  %4 = "kernel.write"(%out) : (memref<8xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1, %2, %3, %4) {
    schedule = "cpu.uint4", batch = 1, m = 1, n = 8, k = 64, body = @store,
    tile = {m = 1, n = 8, k = 64, part_m = 1, part_n = 8},
    a = {element = @a, scales = [], along_k = true, load = "in_place"},
    b = {element = @b, scales = [@scale], zero_points = [@zero_point], along_k = false, load = "padded"}
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

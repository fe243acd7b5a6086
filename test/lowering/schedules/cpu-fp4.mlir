// RUN: nibble-opt %s --target cpu:x86-64-v3 --kernel-to-tiled | FileCheck %s

// For each block, a loop over its 16 bytes widens both nibbles of 32 columns, each with two byte shuffles.
// CHECK:         scf.for %{{.*}} = %c0 to %c2
// CHECK:           scf.for %{{.*}} = %c0 to %c16
// CHECK:             vector.load {{.*}} : memref<1024xi8>, vector<32xi8>
// CHECK-COUNT-4:     "llvm.x86.avx2.pshuf.b"
// CHECK-NOT:         memref<64xi8>
// CHECK:             scf.yield

// The block's sums are scaled once.
// CHECK:           vector.load {{.*}} : memref<64xi8>, vector<32xi8>
// CHECK-COUNT-4:   "llvm.fmuladd"
// CHECK:           scf.yield

func.func @a(%x: memref<64xf32>, %w: memref<1024xi8>, %s: memref<64xf8E8M0FNU>, %out: memref<32xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k)>(%row, %k)
  %element = memref.load %x[%at] : memref<64xf32>
  return %element : f32
}

func.func @b(%x: memref<64xf32>, %w: memref<1024xi8>, %s: memref<64xf8E8M0FNU>, %out: memref<32xf32>, %batch: index, %row: index, %k: index) -> i8 {
  %at = affine.apply affine_map<(row, k) -> (k * 32 + row)>(%row, %k)
  %element = memref.load %w[%at] : memref<1024xi8>
  return %element : i8
}

func.func @scale(%x: memref<64xf32>, %w: memref<1024xi8>, %s: memref<64xf8E8M0FNU>, %out: memref<32xf32>, %batch: index, %row: index, %k: index) -> f8E8M0FNU {
  %at = affine.apply affine_map<(row, k) -> (k * 32 + row)>(%row, %k)
  %element = memref.load %s[%at] : memref<64xf8E8M0FNU>
  return %element : f8E8M0FNU
}

func.func @store(%x: memref<64xf32>, %w: memref<1024xi8>, %s: memref<64xf8E8M0FNU>, %out: memref<32xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<32xf32>
  return
}

func.func @product(%x: memref<64xf32>, %w: memref<1024xi8>, %s: memref<64xf8E8M0FNU>, %out: memref<32xf32>) {
  %0 = "kernel.read"(%x) : (memref<64xf32>) -> !kernel.buffer
  %1 = "kernel.read"(%w) : (memref<1024xi8>) -> !kernel.buffer
  %2 = "kernel.read"(%s) : (memref<64xf8E8M0FNU>) -> !kernel.buffer
  %3 = "kernel.write"(%out) : (memref<32xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1, %2, %3) {
    schedule = "cpu.fp4", batch = 1, m = 1, n = 32, k = 64, body = @store,
    tile = {m = 1, n = 32, k = 64, part_m = 1, part_n = 32},
    a = {element = @a, scales = [], along_k = true, load = "in_place"},
    b = {element = @b, scales = [@scale], along_k = false, load = "padded"}
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

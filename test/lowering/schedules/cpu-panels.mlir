// RUN: nibble-opt %s --target cpu:x86-64-v3 --kernel-to-tiled | FileCheck %s

// Staged operands have a block of A and a panel of B on the stack, beside the tile's sums.
// CHECK-LABEL:   func.func @staged(
// CHECK-DAG:     memref.alloca() {{.*}} : memref<64xf32>
// CHECK-DAG:     memref.alloca() {{.*}} : memref<128xf32>
// CHECK-DAG:     memref.alloca() {{.*}} : memref<512xf32>

// A part of 2 by 16 is four vectors, which stay in registers for a slab.
// CHECK:         scf.for {{.*}} -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>)
// CHECK-COUNT-4:   "llvm.fmuladd"

// Read in place, the operands need no buffers, and the strips of A prefetch the next panel of B.
// CHECK-LABEL:   func.func @in_place(
// CHECK:         memref.alloca() {{.*}} : memref<64xf32>
// CHECK-NOT:     memref.alloca
// CHECK:         memref.prefetch

func.func @rows(%x: memref<1024xf32>, %out: memref<256xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (row * 64 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<1024xf32>
  return %element : f32
}

func.func @panels(%x: memref<1024xf32>, %out: memref<256xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k * 16 + row)>(%row, %k)
  %element = memref.load %x[%at] : memref<1024xf32>
  return %element : f32
}

func.func @store(%x: memref<1024xf32>, %out: memref<256xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 16 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<256xf32>
  return
}

func.func @staged(%x: memref<1024xf32>, %out: memref<256xf32>) {
  %0 = "kernel.read"(%x) : (memref<1024xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<256xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "cpu.panels", batch = 1, m = 16, n = 16, k = 64, body = @store,
    tile = {m = 4, n = 16, k = 32, part_m = 2, part_n = 16},
    a = {element = @rows, scales = [], along_k = true, load = "staged"},
    b = {element = @rows, scales = [], along_k = true, load = "staged"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @in_place(%x: memref<1024xf32>, %out: memref<256xf32>) {
  %0 = "kernel.read"(%x) : (memref<1024xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<256xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "cpu.panels", batch = 1, m = 16, n = 16, k = 64, body = @store,
    tile = {m = 4, n = 16, k = 32, part_m = 2, part_n = 16},
    a = {element = @rows, scales = [], along_k = true, load = "in_place"},
    b = {element = @panels, scales = [], along_k = false, load = "padded"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

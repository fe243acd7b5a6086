// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s

// One thread carries the sums of four neighbouring rows in a vector, and never reads the result.
// CHECK-LABEL: gpu.func @across(
// CHECK-SAME:    %[[X:[^:]*]]: memref<1024xf32> {llvm.noalias}, %[[OUT:[^:]*]]:
// CHECK:         scf.for {{.*}} to %c64 {{.*}} -> (vector<4xf32>)
// CHECK-NOT:       load %[[OUT]]
// CHECK:           vector.store %{{.*}}, %[[OUT]]

// Two waves share a row of two tiles: six exchanges within each, and their totals through shared memory.
// CHECK-LABEL: gpu.func @along(
// CHECK:         scf.for {{.*}} to %c2 {{.*}} -> (f32)
// CHECK:           vector.load {{.*}} vector<4xf32>
// CHECK-COUNT-6:   gpu.shuffle xor
// CHECK-NOT:       gpu.shuffle
// CHECK-COUNT-2:   amdgpu.lds_barrier
// CHECK:           vector.store {{.*}} vector<4xf32>

func.func @element(%x: memref<1024xf32>, %out: memref<1024xf32>, %outer: index, %inner: index, %column: index) -> f32 {
  %at = affine.apply affine_map<(inner, column) -> (column * 16 + inner)>(%inner, %column)
  %element = memref.load %x[%at] : memref<1024xf32>
  return %element : f32
}

func.func @body(%x: memref<1024xf32>, %out: memref<1024xf32>, %outer: index, %inner: index, %column: index, %sum: f32) {
  %at = affine.apply affine_map<(inner, column) -> (column * 16 + inner)>(%inner, %column)
  memref.store %sum, %out[%at] : memref<1024xf32>
  return
}

func.func @across(%x: memref<1024xf32>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<1024xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.scan"(%0, %1) {schedule = "scan", outer = 1, inner = 16, length = 64, piece = 64, threads = 1, lanes = 4,
    across = true, element = @element, body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @flat_element(%x: memref<1024xf32>, %out: memref<1024xf32>, %outer: index, %inner: index, %column: index) -> f32 {
  %element = memref.load %x[%column] : memref<1024xf32>
  return %element : f32
}

func.func @flat_body(%x: memref<1024xf32>, %out: memref<1024xf32>, %outer: index, %inner: index, %column: index, %sum: f32) {
  memref.store %sum, %out[%column] : memref<1024xf32>
  return
}

func.func @along(%x: memref<1024xf32>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<1024xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.scan"(%0, %1) {schedule = "gpu.scan", outer = 1, inner = 1, length = 1024, piece = 1024, threads = 128,
    lanes = 4, across = false, element = @flat_element, body = @flat_body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s

// A thread reads four vectors along one axis, and writes four along the other.
// CHECK-NOT:     memref.load
// CHECK-COUNT-4: vector.load {{.*}} {alignment = 16 : i64} : memref<384xf32>, vector<4xf32>
// CHECK-NOT:     .load
// CHECK-COUNT-4: vector.store {{.*}} {alignment = 16 : i64} : memref<384xf32>, vector<4xf32>

func.func @body(%x: memref<384xf32>, %out: memref<384xf32>, %i: index, %j: index) {
  %from = affine.apply affine_map<(i, j) -> (j * 16 + i)>(%i, %j)
  %to = affine.apply affine_map<(i, j) -> (i * 24 + j)>(%i, %j)
  %element = memref.load %x[%from] : memref<384xf32>
  memref.store %element, %out[%to] : memref<384xf32>
  return
}

func.func @transpose(%x: memref<384xf32>, %out: memref<384xf32>) {
  %0 = "kernel.read"(%x) : (memref<384xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<384xf32>) -> !kernel.buffer
  "kernel.map"(%0, %1) {
    schedule = "gpu.transpose", outer = 16, inner = 24, lanes = 4, stack = 4, period = 16, width = 4, body = @body
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s
// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | nibble compile - --target sm_90 --emit asm | FileCheck %s --check-prefix=PTX

// Two waves share a row of 1,024, and two rows a workgroup. The fourth team repeats the last row, and stores nothing.
// CHECK:         nibble.launch = {block = 256 : i64, grid = 2
// CHECK-NOT:     scf.for
// CHECK-COUNT-2: vector.load {{.*}} : memref<3072xf32>, vector<4xf32>
// CHECK-COUNT-6: gpu.shuffle xor
// CHECK:         vector.store {{.*}}, 3>, vector<4xi8>
// CHECK-NEXT:    amdgpu.lds_barrier
// CHECK:         gpu.shuffle xor
// CHECK-NOT:     gpu.shuffle
// CHECK:         scf.if
// CHECK-COUNT-2:   vector.store {{.*}} : memref<3072xf32>, vector<4xf32>

// The row is read once.
// PTX-COUNT-2: ld.global
// PTX-NOT:     ld.global

func.func @element(%x: memref<3072xf32>, %out: memref<3072xf32>, %outer: index, %row: index, %column: index) -> f32 {
  %at = affine.apply affine_map<(row, column) -> (row * 1024 + column)>(%row, %column)
  %element = memref.load %x[%at] : memref<3072xf32>
  return %element : f32
}

func.func @body(%x: memref<3072xf32>, %out: memref<3072xf32>, %outer: index, %row: index, %column: index, %sum: f32) {
  %at = affine.apply affine_map<(row, column) -> (row * 1024 + column)>(%row, %column)
  %element = memref.load %x[%at] : memref<3072xf32>
  %share = arith.divf %element, %sum : f32
  memref.store %share, %out[%at] : memref<3072xf32>
  return
}

func.func @normalize(%x: memref<3072xf32>, %out: memref<3072xf32>) {
  %0 = "kernel.read"(%x) : (memref<3072xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<3072xf32>) -> !kernel.buffer
  "kernel.row"(%0, %1) {
    schedule = "gpu.row", outer = 1, inner = 3, columns = 1024, threads = 128, teams = 2, lanes = 4, unroll = 2,
    across = false, reductions = [{length = 1024, combine = "addf", element = @element}], body = @body
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

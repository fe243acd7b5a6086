// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s

// One warpgroup and two stages, in shared memory that is sized at launch.
// CHECK:         nibble.launch = {block = 128 : i64, grid = 1 : i64, maps = [], shared = 24576 : i64}
// CHECK:         griddepcontrol.wait

// The tensor cores run on while the threads write the next stage, which a fence then shows to them.
// CHECK:         scf.for %{{.*}} = %c0 to %c4
// CHECK-COUNT-4:   nvvm.wgmma.mma_async {{.*}} <m = 64, n = 32, k = 16>
// CHECK:           vector.store {{.*}} : memref<0xi8, 3>, vector<16xi8>
// CHECK:           nvvm.fence.proxy
// CHECK-NEXT:      nvvm.wgmma.wait.group.sync.aligned 0
// CHECK-NEXT:      gpu.barrier

func.func @rows(%x: memref<8192xf16>, %out: memref<1024xf32>, %batch: index, %row: index, %k: index) -> f16 {
  %at = affine.apply affine_map<(row, k) -> (row * 256 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<8192xf16>
  return %element : f16
}

func.func @store(%x: memref<8192xf16>, %out: memref<1024xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<1024xf32>
  return
}

func.func @product(%x: memref<8192xf16>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<8192xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "nvidia.staged", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 64, n = 32, k = 64, part_m = 64, part_n = 32}, stages = 2,
    a = {element = @rows, scales = [], along_k = true, load = "staged"},
    b = {element = @rows, scales = [], along_k = true, load = "staged"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

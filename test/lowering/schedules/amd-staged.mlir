// RUN: nibble-opt %s --target gfx942 --kernel-to-tiled | FileCheck %s

// A comes by buffer loads and B by its scalar function. Both pass through registers into two stages of LDS.
// CHECK:         memref.global "private" @product_shared : memref<16384xi8, 3>
// CHECK:         amdgpu.lds_barrier

// A step multiplies one stage, writes the next, issues the loads for the one after, and has one barrier.
// CHECK:         scf.for %{{.*}} = %c0 to %c4
// CHECK-COUNT-4:   amdgpu.mfma 16x16x16
// CHECK-NOT:       amdgpu.lds_barrier
// CHECK-COUNT-2:   vector.store {{.*}} : memref<16384xi8, 3>, vector<16xi8>
// CHECK:           rocdl.raw.ptr.buffer.load {{.*}} : vector<4xi32>
// CHECK:           vector.load {{.*}} : memref<8192xi16>, vector<8xi16>
// CHECK:           amdgpu.lds_barrier
// CHECK-NEXT:      scf.yield
// CHECK-NEXT:    loop_annotation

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
    schedule = "amd.staged", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 32, n = 32, k = 64, part_m = 16, part_n = 16}, stages = 2,
    a = {element = @rows, scales = [], along_k = true, load = "buffer"},
    b = {element = @rows, scales = [], along_k = true, load = "staged"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

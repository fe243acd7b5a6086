// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,AMD
// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,NVIDIA

// The loop takes 64 keys at a time. Their scores become weights in registers, and are never stored.
// CHECK:     scf.for %{{.*}} = %c0 to %c2
// AMD:         amdgpu.mfma
// NVIDIA:      mma.sync
// CHECK-NOT:   {{vector|memref}}.store
// CHECK:       gpu.shuffle xor
// AMD:         "llvm.amdgcn.exp2"
// NVIDIA:      "llvm.nvvm.ex2.approx.ftz"
// CHECK-NOT:   {{vector|memref}}.store
// AMD:         amdgpu.mfma
// NVIDIA:      mma.sync
// CHECK:       scf.yield

// One lane of each query stores its log-sum-exp, and the total divides at the end.
// CHECK:     scf.if
// CHECK:       memref.store {{.*}} : memref<16xf32>
// CHECK:     arith.divf
// CHECK:     vector.store {{.*}} : memref<512xf32>, vector<8xf32>

func.func @rows(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %row: index, %k: index) -> f16 {
  %at = affine.apply affine_map<(row, k) -> (row * 32 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<4096xf16>
  return %element : f16
}

func.func @columns(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %row: index, %k: index) -> f16 {
  %at = affine.apply affine_map<(row, k) -> (k * 32 + row)>(%row, %k)
  %element = memref.load %x[%at] : memref<4096xf16>
  return %element : f16
}

func.func @score(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index, %key: index, %product: f32) -> f32 {
  return %product : f32
}

func.func @store(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<512xf32>
  return
}

func.func @per_row(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index, %number: f32) {
  memref.store %number, %lse[%query] : memref<16xf32>
  return
}

func.func @attend(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>) {
  %0 = "kernel.read"(%x) : (memref<4096xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<512xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%lse) : (memref<16xf32>) -> !kernel.buffer
  "kernel.attention"(%0, %1, %2) {
    schedule = "gpu.attention", batch = 1, queries = 16, keys = 128, depth = 32, width = 32,
    tile = {m = 64, n = 32, k = 64, part_m = 16, part_n = 32},
    q = {element = @rows, scales = [], along_k = true, load = "in_place"},
    k = {element = @rows, scales = [], along_k = true, load = "staged"},
    v = {element = @columns, scales = [], along_k = false, load = "staged"},
    score = @score, body = @store, per_row = [@per_row]
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

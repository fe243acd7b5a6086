// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s

// The producer gives up registers, and copies the queries once and then keys and values for each block in range.
// CHECK:      nvvm.setmaxregister decrease
// CHECK:      nvvm.cp.async.bulk.tensor
// CHECK:      scf.for %{{.*}} = %c0 to %{{[0-9]+}} step
// CHECK-COUNT-2: nvvm.cp.async.bulk.tensor
// CHECK:      nvvm.setmaxregister increase

// After the first block, a consumer starts the scores of one block and the sums of the block before.
// CHECK:      nvvm.wgmma.wait.group.sync.aligned 0
// CHECK:      wgmma.mma_async.sync.aligned.m64n64k16
// CHECK-NOT:  nvvm.wgmma.wait
// CHECK:      wgmma.mma_async.sync.aligned.m64n32k16

// The softmax runs under the second product. The mask stands in a branch, and so does the maximum across lanes.
// CHECK:      nvvm.wgmma.wait.group.sync.aligned 1
// CHECK:      scf.if {{.*}} -> (f32,
// CHECK:        arith.cmpi ult
// CHECK-NOT:  gpu.shuffle
// CHECK:      nvvm.vote.sync all
// CHECK:      } else {
// CHECK:        gpu.shuffle
// CHECK:        scf.yield
// CHECK-COUNT-32: "llvm.nvvm.ex2.approx.ftz"

// The branch of a barrier's wait keeps `ptxas` from waiting for the sums any earlier.
// CHECK:      nvvm.mbarrier.try_wait
// CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 0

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

func.func @first(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index) -> i64 {
  %zero = arith.constant 0 : i64
  return %zero : i64
}

func.func @end(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index) -> i64 {
  %position = affine.apply affine_map<(query) -> (query + 60)>(%query)
  %end = arith.index_cast %position : index to i64
  return %end : i64
}

func.func @attend(%x: memref<4096xf16>, %out: memref<512xf32>, %lse: memref<16xf32>) {
  %0 = "kernel.read"(%x) : (memref<4096xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<512xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%lse) : (memref<16xf32>) -> !kernel.buffer
  "kernel.attention"(%0, %1, %2) {
    schedule = "nvidia.attention", batch = 1, queries = 16, keys = 128, depth = 32, width = 32,
    tile = {m = 128, n = 32, k = 64, part_m = 64, part_n = 32},
    q = {element = @rows, scales = [], along_k = true, load = "tma"},
    k = {element = @rows, scales = [], along_k = true, load = "tma"},
    v = {element = @columns, scales = [], along_k = false, load = "tma"},
    score = @score, body = @store, per_row = [@per_row], limits = [@first, @end]
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s

// A producer and a consumer meet in a ring of three stages, each with two barriers. The barriers are set up before
// the wait for the kernel ahead. A's box has only the 32 rows that A has, and not the tile's 64.
// CHECK-LABEL:   gpu.func @tma(
// CHECK-SAME:    block = 256
// CHECK-SAME:    box = [64, 32]
// CHECK-SAME:    box = [64, 32]
// CHECK-SAME:    shared = 36912
// CHECK-COUNT-2: nvvm.mbarrier.init
// CHECK:         griddepcontrol.wait
// CHECK:         nvvm.mbarrier.arrive.expect_tx
// CHECK-COUNT-2: nvvm.cp.async.bulk.tensor
// CHECK:         } else {
// CHECK-NOT:     nvvm.fence.proxy
// CHECK-COUNT-4: nvvm.wgmma.mma_async
// CHECK:         nvvm.wgmma.wait.group.sync.aligned 1

// With `cp.async`, A has no tensor map. Each thread copies four chunks of it, and the consumer needs a fence.
// CHECK-LABEL:   gpu.func @chunks(
// CHECK-SAME:    maps = [{argument = {{[^{]*}}}], shared
// CHECK:         nvvm.cp.async.bulk.tensor
// CHECK-COUNT-4: nvvm.cp.async.shared.global
// CHECK:         nvvm.cp.async.mbarrier.arrive
// CHECK:         } else {
// CHECK:         nvvm.fence.proxy
// CHECK:         nvvm.wgmma.mma_async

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

func.func @tma(%x: memref<8192xf16>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<8192xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "nvidia.pipelined", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 64, n = 32, k = 64, part_m = 64, part_n = 32}, stages = 3,
    a = {element = @rows, scales = [], along_k = true, load = "tma"},
    b = {element = @rows, scales = [], along_k = true, load = "tma"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @chunks(%x: memref<8192xf16>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<8192xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "nvidia.pipelined", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 64, n = 32, k = 64, part_m = 64, part_n = 32}, stages = 3,
    a = {element = @rows, scales = [], along_k = true, load = "cp_async"},
    b = {element = @rows, scales = [], along_k = true, load = "tma"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

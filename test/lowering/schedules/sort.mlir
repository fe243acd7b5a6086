// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s

// One comparison tests four entries. The heap is entered only for the lanes that pass.
// CHECK-LABEL: gpu.func @heap(
// CHECK:         scf.for {{.*}} to %c1024
// CHECK:           arith.cmpi slt, {{.*}} : vector<4xi32>
// CHECK:           scf.while
// CHECK:             llvm.cttz

// A wave streams the run 128 entries at a time. It sorts only when its slots are full, and once at the end.
// CHECK-LABEL: gpu.func @streamed(
// CHECK:         scf.for {{.*}} to %c32
// CHECK:           %[[FULL:.*]] = arith.cmpi sgt, %{{.*}}, %c256
// CHECK:           scf.if %[[FULL]]
// CHECK:             scf.while
// CHECK:               gpu.shuffle xor

// A thread searches the three other parts in one loop, so that their loads overlap, and stores only a rank below 8.
// CHECK-LABEL: gpu.func @merged(
// CHECK:         scf.while {{.*}} -> (index, vector<3xindex>)
// CHECK-COUNT-3:   memref.load
// CHECK:         %[[KEPT:.*]] = arith.cmpi slt, %{{.*}}, %c8 :
// CHECK-NEXT:    scf.if %[[KEPT]]

// A wave finds its place by counting across its lanes, and merges without shared memory.
// CHECK-LABEL: gpu.func @two_parts(
// CHECK:         scf.while
// CHECK-COUNT-6:   gpu.shuffle xor
// CHECK:           scf.yield
// CHECK-NOT:     barrier

func.func @word(%x: memref<4096xi32>, %out: memref<8xi32>, %row: index, %column: index) -> i32 {
  %word = memref.load %x[%column] : memref<4096xi32>
  return %word : i32
}

func.func @stored(%x: memref<4096xi32>, %out: memref<8xi32>, %row: index, %slot: index) -> i32 {
  %word = memref.load %out[%slot] : memref<8xi32>
  return %word : i32
}

func.func @body(%x: memref<4096xi32>, %out: memref<8xi32>, %row: index, %slot: index, %word: i32) {
  memref.store %word, %out[%slot] : memref<8xi32>
  return
}

func.func @heap(%x: memref<4096xi32>, %out: memref<8xi32>) {
  %0 = "kernel.read"(%x) : (memref<4096xi32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<8xi32>) -> !kernel.buffer
  "kernel.sort"(%0, %1) {schedule = "heap", rows = 1, length = 4096, run = 4096, keep = 8, presorted = 1,
    threads = 1, lanes = 4, words = [@word], stored = [@stored], body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @streamed(%x: memref<4096xi32>, %out: memref<8xi32>) {
  %0 = "kernel.read"(%x) : (memref<4096xi32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<8xi32>) -> !kernel.buffer
  "kernel.sort"(%0, %1) {schedule = "gpu.bitonic", rows = 1, length = 4096, run = 4096, keep = 8, presorted = 1,
    threads = 64, lanes = 4, words = [@word], stored = [@stored], body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @merged(%x: memref<4096xi32>, %out: memref<8xi32>) {
  %0 = "kernel.read"(%x) : (memref<4096xi32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<8xi32>) -> !kernel.buffer
  "kernel.sort"(%0, %1) {schedule = "gpu.merge", rows = 1, length = 4096, run = 4096, keep = 8, presorted = 1024,
    threads = 1, lanes = 3, words = [@word], stored = [@stored], body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @two_parts(%x: memref<4096xi32>, %out: memref<8xi32>) {
  %0 = "kernel.read"(%x) : (memref<4096xi32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<8xi32>) -> !kernel.buffer
  "kernel.sort"(%0, %1) {schedule = "gpu.merge_path", rows = 1, length = 4096, run = 4096, keep = 8, presorted = 2048,
    threads = 64, lanes = 2, words = [@word], stored = [@stored], body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

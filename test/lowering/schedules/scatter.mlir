// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s --implicit-check-not=atomic

// A thread fills its four rows with one store, and then looks through all the updates for those that fall in them.
// CHECK-LABEL: gpu.func @unsorted(
// CHECK:         vector.store {{.*}} vector<4xi64>
// CHECK:         scf.for {{.*}} to %c20
// CHECK:           scf.if
// CHECK:             memref.store

// If they are sorted, it bisects to both ends of its own at once.
// CHECK-LABEL: gpu.func @sorted(
// CHECK-NOT:     scf.for
// CHECK:         scf.while {{.*}} -> (index, vector<2xindex>)
// CHECK:         scf.for
// CHECK:           memref.store

func.func @target(%x: memref<20xi64>, %out: memref<100xi64>, %step: index) -> i64 {
  %row = memref.load %x[%step] : memref<20xi64>
  return %row : i64
}

func.func @copy(%x: memref<20xi64>, %out: memref<100xi64>, %row: index, %column: index) {
  %none = arith.constant -1 : i64
  memref.store %none, %out[%row] : memref<100xi64>
  return
}

func.func @update(%x: memref<20xi64>, %out: memref<100xi64>, %row: index, %column: index, %step: index) {
  %number = arith.index_cast %step : index to i64
  memref.store %number, %out[%row] : memref<100xi64>
  return
}

func.func @unsorted(%x: memref<20xi64>, %out: memref<100xi64>) {
  %0 = "kernel.read"(%x) : (memref<20xi64>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<100xi64>) -> !kernel.buffer
  "kernel.scatter"(%0, %1) {schedule = "scatter", rows = 100, width = 1, updates = 20, sorted = false, band = 4,
    strip = 1, lanes = 4, target = @target, copy = @copy, update = @update}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

func.func @sorted(%x: memref<20xi64>, %out: memref<100xi64>) {
  %0 = "kernel.read"(%x) : (memref<20xi64>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<100xi64>) -> !kernel.buffer
  "kernel.scatter"(%0, %1) {schedule = "scatter", rows = 100, width = 1, updates = 20, sorted = true, band = 4,
    strip = 1, lanes = 4, target = @target, copy = @copy, update = @update}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

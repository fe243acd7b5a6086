// RUN: nibble-opt %s --target cpu --kernel-to-tiled | FileCheck %s

// The stack holds one chunk, however many columns there are. A kept one is tested against a vector of others.
// CHECK:     memref.alloca() {{.*}} : memref<64xi64>
// CHECK:     scf.while
// CHECK:       llvm.cttz
// CHECK:       arith.trunci {{.*}} : vector<{{[0-9]+}}xi64> to vector<{{[0-9]+}}xi8>

func.func @word(%x: memref<900xi64>, %out: memref<10xi32>, %group: index, %column: index) -> i64 {
  %word = memref.load %x[%column] : memref<900xi64>
  return %word : i64
}

func.func @eligible(%x: memref<900xi64>, %out: memref<10xi32>, %group: index, %column: index) -> i8 {
  %all = arith.constant 1 : i8
  return %all : i8
}

func.func @limit(%x: memref<900xi64>, %out: memref<10xi32>, %group: index) -> i64 {
  %limit = arith.constant 10 : i64
  return %limit : i64
}

func.func @suppresses(%x: memref<900xi64>, %out: memref<10xi32>, %group: index, %kept: i64, %other: i64) -> i8 {
  %difference = arith.subi %kept, %other : i64
  %low = arith.trunci %difference : i64 to i8
  return %low : i8
}

func.func @stored(%x: memref<900xi64>, %out: memref<10xi32>, %group: index, %slot: index) -> i32 {
  %column = memref.load %out[%slot] : memref<10xi32>
  return %column : i32
}

func.func @body(%x: memref<900xi64>, %out: memref<10xi32>, %group: index, %slot: index, %column: i32) {
  memref.store %column, %out[%slot] : memref<10xi32>
  return
}

func.func @suppression(%x: memref<900xi64>, %out: memref<10xi32>) {
  %0 = "kernel.read"(%x) : (memref<900xi64>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<10xi32>) -> !kernel.buffer
  "kernel.suppression"(%0, %1) {schedule = "cpu.suppression", groups = 1, length = 900, room = 10, chunk = 64,
    eligible = @eligible, words = [@word], features = [@word], limit = @limit,
    suppresses = @suppresses, stored = @stored, body = @body}
    : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

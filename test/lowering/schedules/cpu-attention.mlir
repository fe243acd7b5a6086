// RUN: nibble-opt %s --target cpu:x86-64-v3 --kernel-to-tiled | FileCheck %s

// The queries' limits decide how many blocks there are.
// CHECK:     %{{.+}}:4 = scf.for
// CHECK:     arith.divui
// CHECK:     scf.for %{{.*}} = %c0 to %{{[0-9]+}} step

// The keys are loaded along their depth, and transposed in registers.
// CHECK-COUNT-8: vector.load %arg0{{.*}} vector<8xf32>
// CHECK:       vector.shuffle
// CHECK:       "llvm.fmuladd"

// A key out of range gets -inf. The only division comes after the last block.
// CHECK:       arith.cmpi ult
// CHECK-NOT:   arith.divf
// CHECK:       vector.load %arg0
// CHECK:     arith.divf
// CHECK:     vector.store {{.*}} : memref<512xf32>, vector<8xf32>

func.func @rows(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (row * 32 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<4096xf32>
  return %element : f32
}

func.func @columns(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %row: index, %k: index) -> f32 {
  %at = affine.apply affine_map<(row, k) -> (k * 32 + row)>(%row, %k)
  %element = memref.load %x[%at] : memref<4096xf32>
  return %element : f32
}

func.func @score(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index, %key: index, %product: f32) -> f32 {
  return %product : f32
}

func.func @store(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<512xf32>
  return
}

func.func @per_row(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index, %number: f32) {
  memref.store %number, %lse[%query] : memref<16xf32>
  return
}

func.func @first(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index) -> i64 {
  %zero = arith.constant 0 : i64
  return %zero : i64
}

func.func @end(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>, %batch: index, %query: index) -> i64 {
  %position = affine.apply affine_map<(query) -> (query + 60)>(%query)
  %end = arith.index_cast %position : index to i64
  return %end : i64
}

func.func @attend(%x: memref<4096xf32>, %out: memref<512xf32>, %lse: memref<16xf32>) {
  %0 = "kernel.read"(%x) : (memref<4096xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<512xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%lse) : (memref<16xf32>) -> !kernel.buffer
  "kernel.attention"(%0, %1, %2) {
    schedule = "cpu.attention", batch = 1, queries = 16, keys = 128, depth = 32, width = 32,
    tile = {m = 16, n = 32, k = 64, part_m = 4, part_n = 16},
    q = {element = @rows, scales = [], along_k = true, load = "staged"},
    k = {element = @rows, scales = [], along_k = true, load = "staged"},
    v = {element = @columns, scales = [], along_k = false, load = "staged"},
    score = @score, body = @store, per_row = [@per_row], limits = [@first, @end]
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s

// Eight threads share a row of 128. Each sums four vectors, then its four lanes, and then exchanges three times.
// CHECK:         scf.for {{.*}} to %c4 {{.*}} -> (vector<4xf32>)
// CHECK:           vector.load
// CHECK:         arith.addf {{.*}} : vector<2xf32>
// CHECK-COUNT-3: gpu.shuffle xor
// CHECK-NOT:     gpu.shuffle

// Every thread stores its columns, but only the first stores the row's sum.
// CHECK:         scf.for
// CHECK:           arith.divf
// CHECK:           vector.store {{.*}} : memref<384xf32>, vector<4xf32>
// CHECK:         %[[FIRST:.*]] = arith.cmpi slt, %{{.*}}, %c1 :
// CHECK-NEXT:    scf.if %[[FIRST]]
// CHECK:           memref.store {{.*}} : memref<3xf32>

func.func @element(%x: memref<384xf32>, %out: memref<384xf32>, %sums: memref<3xf32>, %outer: index, %row: index, %column: index) -> f32 {
  %at = affine.apply affine_map<(row, column) -> (row * 128 + column)>(%row, %column)
  %element = memref.load %x[%at] : memref<384xf32>
  return %element : f32
}

func.func @body(%x: memref<384xf32>, %out: memref<384xf32>, %sums: memref<3xf32>, %outer: index, %row: index, %column: index, %sum: f32) {
  %at = affine.apply affine_map<(row, column) -> (row * 128 + column)>(%row, %column)
  %element = memref.load %x[%at] : memref<384xf32>
  %share = arith.divf %element, %sum : f32
  memref.store %share, %out[%at] : memref<384xf32>
  return
}

func.func @per_row(%x: memref<384xf32>, %out: memref<384xf32>, %sums: memref<3xf32>, %outer: index, %row: index, %sum: f32) {
  memref.store %sum, %sums[%row] : memref<3xf32>
  return
}

func.func @normalize(%x: memref<384xf32>, %out: memref<384xf32>, %sums: memref<3xf32>) {
  %0 = "kernel.read"(%x) : (memref<384xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<384xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%sums) : (memref<3xf32>) -> !kernel.buffer
  "kernel.row"(%0, %1, %2) {
    schedule = "row", outer = 1, inner = 3, columns = 128, threads = 8, lanes = 4, across = false,
    reductions = [{length = 128, combine = "addf", element = @element}], body = @body, per_row = [@per_row]
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

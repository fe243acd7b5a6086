// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s

// A thread takes one of the three sequences. A phase of one step has no loop, and the next reads what it stored.
// CHECK:      %[[INSIDE:.*]] = arith.cmpi slt, %{{.*}}, %c3 :
// CHECK-NEXT: scf.if %[[INSIDE]]
// CHECK-NOT:    scf.for
// CHECK:        memref.store %{{.*}}, %[[OUT:.*]][
// CHECK-NEXT:   scf.for %{{.*}} = %c0 to %c6
// CHECK:          memref.load %[[OUT]][
// CHECK:          arith.addf
// CHECK:          memref.store %{{.*}}, %[[OUT]][

func.func @first(%x: memref<21xf32>, %out: memref<21xf32>, %item: index, %step: index) {
  %at = affine.apply affine_map<(item) -> (item * 7)>(%item)
  %element = memref.load %x[%at] : memref<21xf32>
  memref.store %element, %out[%at] : memref<21xf32>
  return
}

func.func @next(%x: memref<21xf32>, %out: memref<21xf32>, %item: index, %step: index) {
  %before = affine.apply affine_map<(item, step) -> (item * 7 + step)>(%item, %step)
  %at = affine.apply affine_map<(before) -> (before + 1)>(%before)
  %total = memref.load %out[%before] : memref<21xf32>
  %element = memref.load %x[%at] : memref<21xf32>
  %sum = arith.addf %total, %element : f32
  memref.store %sum, %out[%at] : memref<21xf32>
  return
}

func.func @scan(%x: memref<21xf32>, %out: memref<21xf32>) {
  %0 = "kernel.read"(%x) : (memref<21xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<21xf32>) -> !kernel.buffer
  "kernel.serial"(%0, %1) {schedule = "serial", items = 3, phases = [{steps = 1, body = @first}, {steps = 6, body = @next}]} : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,GFX950
// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | FileCheck %s --check-prefixes=CHECK,SM90

// Four threads hold a block of 32, so two exchanges find its largest magnitude.
// CHECK:          vector.load {{.*}} vector<8xf32>
// CHECK-COUNT-2:  gpu.shuffle xor
// CHECK-NOT:      gpu.shuffle

// gfx950 converts a pair in one instruction. Elsewhere the numbers are multiplied by the scale's reciprocal.
// GFX950-COUNT-4: rocdl.cvt.scalef32.pk.fp4.f32
// SM90:           arith.mulf {{.*}} : vector<8xf32>

// Each thread stores a word of nibbles, and one of the four stores the scale.
// CHECK:          vector.store {{.*}} : memref<128xi8>, vector<4xi8>
// CHECK:          scf.if
// CHECK:            memref.store {{.*}} : memref<8xi8>

func.func @body(%x: memref<256xf32>, %elements: memref<128xi8>, %scales: memref<8xf8E8M0FNU>, %i: index, %j: index) {
  %number = memref.load %x[%j] : memref<256xf32>
  %block = affine.apply affine_map<(j) -> (j floordiv 32)>(%j)
  "kernel.store_mxfp4"(%number, %elements, %j, %scales, %block) : (f32, memref<128xi8>, index, memref<8xf8E8M0FNU>, index) -> ()
  return
}

func.func @quantize(%x: memref<256xf32>, %elements: memref<128xi8>, %scales: memref<8xf8E8M0FNU>) {
  %0 = "kernel.read"(%x) : (memref<256xf32>) -> !kernel.buffer
  %1 = "kernel.write"(%elements) : (memref<128xi8>) -> !kernel.buffer
  %2 = "kernel.write"(%scales) : (memref<8xf8E8M0FNU>) -> !kernel.buffer
  "kernel.map"(%0, %1, %2) {schedule = "map", outer = 1, inner = 256, lanes = 8, body = @body} : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

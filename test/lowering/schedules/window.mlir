// RUN: nibble-opt %s --target gfx950 --kernel-to-tiled | FileCheck %s
// RUN: nibble-opt %s --target sm_90 --kernel-to-tiled | nibble compile - --target sm_90 --emit asm | FileCheck %s --check-prefix=PTX

// Four windows of three pixels take six loads between them, and each tap's weights one. Products are fused into the sum.
// PTX-COUNT-9:    ld.global
// PTX-NOT:        ld.global
// CHECK-COUNT-12: llvm.fmuladd

// Six windows are not two whole stacks. The second starts at the third, and leaves two of its rows to the first.
// CHECK:          scf.if
// CHECK-COUNT-2:    vector.store
// CHECK-NEXT:     {{^ *[}]$}}
// CHECK-COUNT-2:  vector.store

func.func @element(%x: memref<64xf32>, %w: memref<24xf32>, %out: memref<48xf32>, %pixel: index, %channel: index, %tap: index) -> f32 {
  %at = affine.apply affine_map<(pixel, channel, tap) -> ((pixel + tap) * 8 + channel)>(%pixel, %channel, %tap)
  %of = affine.apply affine_map<(channel, tap) -> (tap * 8 + channel)>(%channel, %tap)
  %element = memref.load %x[%at] : memref<64xf32>
  %weight = memref.load %w[%of] : memref<24xf32>
  %product = arith.mulf %element, %weight : f32
  return %product : f32
}

func.func @body(%x: memref<64xf32>, %w: memref<24xf32>, %out: memref<48xf32>, %pixel: index, %channel: index, %column: index, %sum: f32) {
  %at = affine.apply affine_map<(pixel, channel) -> (pixel * 8 + channel)>(%pixel, %channel)
  memref.store %sum, %out[%at] : memref<48xf32>
  return
}

func.func @depthwise(%x: memref<64xf32>, %w: memref<24xf32>, %out: memref<48xf32>) {
  %0 = "kernel.read"(%x) : (memref<64xf32>) -> !kernel.buffer
  %1 = "kernel.read"(%w) : (memref<24xf32>) -> !kernel.buffer
  %2 = "kernel.write"(%out) : (memref<48xf32>) -> !kernel.buffer
  "kernel.row"(%0, %1, %2) {
    schedule = "window", outer = 6, inner = 8, columns = 1, threads = 1, lanes = 4, across = true, stack = 4, period = 6,
    unroll = 3, reductions = [{length = 3, combine = "addf", element = @element}], body = @body
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

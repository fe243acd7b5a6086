// RUN: nibble-opt %s --target gfx950 --split-input-file --verify-diagnostics --kernel-to-tiled

func.func @body(%out: memref<4xf16>, %i: index, %j: index) {
  %x = memref.load %out[%j] : memref<4xf16>
  // expected-error @below {{must compute in f32 or wider}}
  %y = arith.addf %x, %x : f16
  memref.store %y, %out[%j] : memref<4xf16>
  return
}

func.func @narrow_arithmetic(%out: memref<4xf16>) {
  %0 = "kernel.write"(%out) : (memref<4xf16>) -> !kernel.buffer
  "kernel.map"(%0) {schedule = "map", outer = 1, inner = 4, lanes = 1, body = @body} : (!kernel.buffer) -> ()
  return
}

// -----

func.func @body(%out: memref<4xf16>, %i: index, %j: index) {
  // expected-error @below {{gives an index that is not affine, clamped, or cast with a bound}}
  %square = arith.muli %j, %j : index
  return
}

func.func @not_affine(%out: memref<4xf16>) {
  %0 = "kernel.write"(%out) : (memref<4xf16>) -> !kernel.buffer
  "kernel.map"(%0) {schedule = "map", outer = 1, inner = 4, lanes = 1, body = @body} : (!kernel.buffer) -> ()
  return
}

// RUN: nibble-opt %s --target gfx950 --split-input-file --verify-diagnostics --kernel-to-tiled

func.func @missing_attribute(%out: memref<4xf32>) {
  // expected-error @below {{kernel.map has no lanes}}
  "kernel.map"() {body = @body, inner = 4, outer = 1} : () -> ()
  return
}

// -----

func.func @no_lanes(%out: memref<4xf32>) {
  // expected-error @below {{0 : i64 is not a valid lanes}}
  "kernel.map"() {body = @body, inner = 4, lanes = 0, outer = 1} : () -> ()
  return
}

// -----

func.func @dangling(%out: memref<4xf32>) {
  // expected-error @below {{there is no function @body}}
  "kernel.map"() {body = @body, inner = 4, lanes = 1, outer = 1} : () -> ()
  return
}

// -----

// expected-error @below {{must take 3 arguments}}
func.func private @body(%out: memref<4xf32>, %i: index) {
  return
}

func.func @too_few_indices(%out: memref<4xf32>) {
  "kernel.map"() {body = @body, inner = 4, lanes = 1, outer = 1} : () -> ()
  return
}

// -----

func.func private @body(%out: memref<4xf16>, %i: index, %j: index) {
  %x = memref.load %out[%j] : memref<4xf16>
  // expected-error @below {{must compute in f32 or wider}}
  %y = arith.addf %x, %x : f16
  memref.store %y, %out[%j] : memref<4xf16>
  return
}

func.func @narrow_arithmetic(%out: memref<4xf16>) {
  "kernel.map"() {body = @body, inner = 4, lanes = 1, outer = 1} : () -> ()
  return
}

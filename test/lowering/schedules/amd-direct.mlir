// RUN: nibble-opt %s --target gfx950 --split-input-file --kernel-to-tiled | FileCheck %s

// LDS has the three stages that the form asks for, and all are requested before the first wait.
// CHECK:         memref.global "private" @f16_shared : memref<24576xi8, 3>
// CHECK-COUNT-12: rocdl.raw.ptr.buffer.load.lds
// CHECK-NEXT:    rocdl.s.waitcnt

// A step has one barrier, between its two rounds, after which its stage is refilled. No register is written to LDS.
// CHECK:         scf.for %{{.*}} = %c0 to %c4
// CHECK-COUNT-2:   amdgpu.mfma 16x16x32
// CHECK:           rocdl.s.barrier
// CHECK:           amdgpu.mfma 16x16x32
// CHECK:           rocdl.raw.ptr.buffer.load.lds
// CHECK-NOT:       {{rocdl.s.barrier|vector.store}}
// CHECK:           scf.yield

// Paired, two instructions give a lane eight neighbouring columns.
// CHECK:         vector.store {{.*}} : memref<1024xf32>, vector<8xf32>

func.func @rows(%x: memref<8192xf16>, %out: memref<1024xf32>, %batch: index, %row: index, %k: index) -> f16 {
  %at = affine.apply affine_map<(row, k) -> (row * 256 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<8192xf16>
  return %element : f16
}

func.func @store(%x: memref<8192xf16>, %out: memref<1024xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<1024xf32>
  return
}

func.func @f16(%x: memref<8192xf16>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<8192xf16>) -> !kernel.buffer
  %1 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1) {
    schedule = "amd.direct", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 32, n = 32, k = 64, part_m = 16, part_n = 32}, stages = 3, paired = true,
    a = {element = @rows, scales = [], along_k = true, load = "direct"},
    b = {element = @rows, scales = [], along_k = true, load = "direct"}
  } : (!kernel.buffer, !kernel.buffer) -> ()
  return
}

// -----

// One read of 16 bits has the scales of both rounds, and the instruction picks its byte.
// CHECK-LABEL:   gpu.func @mxfp4(
// CHECK:         llvm.load {{.*}} -> i16
// CHECK:         scf.for
// CHECK:           amdgpu.scaled_mfma 16x16x128 (%{{[0-9]+}}[0] * %{{[0-9]+}}) * (%{{[0-9]+}}[0] * {{.*}}vector<32xf4E2M1FN>
// CHECK:           amdgpu.scaled_mfma 16x16x128 (%{{[0-9]+}}[1] * %{{[0-9]+}}) * (%{{[0-9]+}}[1] * {{.*}}vector<32xf4E2M1FN>

func.func @pairs(%x: memref<8192xi8>, %s: memref<512xf8E8M0FNU>, %out: memref<1024xf32>, %batch: index, %row: index, %k: index) -> i8 {
  %at = affine.apply affine_map<(row, k) -> (row * 256 + k)>(%row, %k)
  %element = memref.load %x[%at] : memref<8192xi8>
  return %element : i8
}

func.func @scales(%x: memref<8192xi8>, %s: memref<512xf8E8M0FNU>, %out: memref<1024xf32>, %batch: index, %row: index, %k: index) -> f8E8M0FNU {
  %at = affine.apply affine_map<(row, k) -> (row * 16 + k)>(%row, %k)
  %element = memref.load %s[%at] : memref<512xf8E8M0FNU>
  return %element : f8E8M0FNU
}

func.func @store(%x: memref<8192xi8>, %s: memref<512xf8E8M0FNU>, %out: memref<1024xf32>, %batch: index, %m: index, %n: index, %sum: f32) {
  %at = affine.apply affine_map<(m, n) -> (m * 32 + n)>(%m, %n)
  memref.store %sum, %out[%at] : memref<1024xf32>
  return
}

func.func @mxfp4(%x: memref<8192xi8>, %s: memref<512xf8E8M0FNU>, %out: memref<1024xf32>) {
  %0 = "kernel.read"(%x) : (memref<8192xi8>) -> !kernel.buffer
  %1 = "kernel.read"(%s) : (memref<512xf8E8M0FNU>) -> !kernel.buffer
  %2 = "kernel.write"(%out) : (memref<1024xf32>) -> !kernel.buffer
  "kernel.contraction"(%0, %1, %2) {
    schedule = "amd.direct", batch = 1, m = 32, n = 32, k = 256, body = @store,
    tile = {m = 32, n = 32, k = 128, part_m = 16, part_n = 16}, stages = 2,
    a = {element = @pairs, scales = [@scales], along_k = true, load = "direct"},
    b = {element = @pairs, scales = [@scales], along_k = true, load = "direct"}
  } : (!kernel.buffer, !kernel.buffer, !kernel.buffer) -> ()
  return
}

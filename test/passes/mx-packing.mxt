// RUN: nibble read %s -p fuse_mx_packing | FileCheck %s --implicit-check-not=mx_scale
// RUN: nibble read %s -p fuse_mx_packing -p expand_mx_packing \
// RUN:   | FileCheck %s --check-prefix=EXPANDED --implicit-check-not=mxfp4_

// The elements and the scales both come straight from x.
// CHECK:      mxfp4_elements(x) -> fp4x2_type, {2, 32}
// CHECK-NEXT: mxfp4_scales(x) -> fp8e8m0_type, {2, 2}

// EXPANDED: mx_scale(
// EXPANDED: pack_fp4[axis=1](

x = @param:x -> float_type, {2, 64}
blocks = reshape[dims={2, 2, 32}](x)
magnitudes = abs(blocks)
largest = reduce_max[axes={2}](magnitudes)
scale = mx_scale(largest)
repeated = multibroadcast[out_lens={2, 2, 32}](scale)
scales = reshape[dims={2, 64}](repeated)
quotient = quantizelinear[out_type=2](x,scales)
packed = pack_fp4(quotient)
both = @return(packed,scale)

// RUN: nibble explain %s --target cpu --text | FileCheck %s

// A scale is known only once its whole block has been computed.
// CHECK:      launch 2:
// CHECK-NEXT:   not fused with launch 1: MXFP4 is quantised as it is stored, so nothing can follow in the same kernel

x = @param:x -> float_type, {8, 64}
elements = mxfp4_elements(x)
scales = mxfp4_scales(x)
wide = convert[target_type=2](scales)
both = @return(elements,wide)

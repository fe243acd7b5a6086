// RUN: nibble read %s -p pack_weights | FileCheck %s

// Codes from -8 to 7 are raised by 8, which becomes the zero point, and neighbours in K come to share a byte.
// CHECK-DAG: [[PAIRS:@[0-9]+]] = @literal{32, 100, 249, 167} -> uint8_type, {2, 2}
// CHECK-DAG: [[CODES:@[0-9]+]] = unpack_uint4[axis=1]([[PAIRS]])
// CHECK-DAG: @literal{8} -> uint8_type
// CHECK:     dequantizelinear([[CODES]],

x = @param:x -> half_type, {3, 4}
codes = @literal{-8, 1, -6, 7, -4, -1, -2, 2} -> int8_type, {4, 2}
scales = @literal{0.5, 0.25} -> half_type, {2}
repeated = multibroadcast[out_lens={4, 2}](scales)
weights = dequantizelinear(codes,repeated)
product = dot(x,weights)

// RUN: nibble read %s -p align_channels | FileCheck %s

// The 7 taps along a row of an RGB image become 21 channels, padded to 24. No new tap can bring in an infinity.
// CHECK:     [[COPY:@[0-9]+]] = layout{{.*}} -> half_type, {1, 256, 128, 24}
// CHECK:     [[IMAGE:@[0-9]+]] = transpose{{.*}}([[COPY]])
// CHECK:     convolution[padding={3, 0, 3, 0},stride={2, 1}{{.*}}([[IMAGE]],{{.*}} -> half_type, {1, 64, 128, 128}

// A small convolution is not worth a launch.
// CHECK-NOT: layout
// CHECK:     convolution{{.*}}(small,

image = @param:image -> half_type, {1, 3, 256, 256}
small = @param:small -> half_type, {1, 3, 16, 16}
weight = @literal{0.5} -> half_type, {1}
filters = multibroadcast[out_lens={64, 3, 7, 7}](weight)
stem = convolution[padding={3, 3},stride={2, 2}](image,filters)
other = convolution[padding={3, 3},stride={2, 2}](small,filters)
result = @return(stem,other)

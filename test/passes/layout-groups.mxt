// RUN: nibble read %s -p layout_convolution | FileCheck %s

// A depthwise convolution of a channels-first input stays so, as a weighted sum of windows.
// CHECK:     reduce_sum[axes={5, 6}]({{.*}}) -> float_type, {1, 8, 1, 4, 4, 1, 1}

// For groups of two channels the input is copied to channels-last, but there is no product either.
// CHECK:     layout{{.*}} -> float_type, {1, 4, 4, 8}
// CHECK:     reduce_sum[axes={3, 4, 5}]({{.*}}) -> float_type, {1, 2, 2, 1, 1, 1, 4, 2}

// The rows of a group norm then run over the pixels, and within each over a group's channels.
// CHECK:     reduce_max[axes={1, 3}]({{.*}}) -> float_type, {1, 1, 2, 1}
// CHECK-NOT: convolution

x = @param:x -> float_type, {1, 8, 6, 6}
each = @param:each -> float_type, {8, 1, 3, 3}
pairs = @param:pairs -> float_type, {8, 2, 3, 3}
depthwise = convolution[group=8](x,each)
grouped = convolution[group=4](depthwise,pairs)
rows = reshape[dims={1, 2, 16}](grouped)
most = reduce_max[axes={2}](rows)

// RUN: nibble compile %s --target gfx950 --emit kernel | FileCheck %s

// Windows overlap, though the first one starts in the padding. So a thread takes whole ones, in a stack down the image.
// CHECK:      "kernel.row"
// CHECK-SAME: across = true
// CHECK-SAME: period = 64
// CHECK-SAME: schedule = "window"

x = @param:x -> half_type, {32, 64, 128, 128}
pooled = pooling[mode=max,padding={1, 1},stride={2, 2},lengths={3, 3}](x)

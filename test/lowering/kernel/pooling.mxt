// RUN: nibble compile %s --target gfx950 --emit kernel | FileCheck %s

// A window is not contiguous, though the first one starts in the padding. So a thread takes whole windows, side by side.
// CHECK:      "kernel.row"
// CHECK-SAME: across = true
// CHECK-SAME: threads = 1

x = @param:x -> half_type, {2, 4, 128, 128}
pooled = pooling[mode=max,padding={1, 1},stride={2, 2},lengths={3, 3}](x)

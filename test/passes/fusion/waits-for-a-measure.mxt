// RUN: nibble compile %s --target cpu --emit fused | FileCheck %s

// The last sum could store the flags too, but it needs the count, which the host reads only after they are summed.
// CHECK:      [[FLAGS:@[0-9]+]] = kernel{{.*}}(x)
// CHECK:      measure[size=count]
// CHECK-NEXT: kernel([[FLAGS]])

symbol: count, max=64
x = @param:x -> float_type, {64}
signs = sign(x)
flags = convert[target_type=int64_type](signs)
running = prefix_scan_sum[axis=0](flags)
total = slice[axes={0},starts={63},ends={64}](running)
measured = measure[size=count](total)
counts = iota[start=count,length=64]()
sum = add(flags, counts)
y = after(measured, sum)

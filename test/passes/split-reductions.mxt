// RUN: nibble read %s -p 'split_reductions{compute_units=132}' | FileCheck %s
// RUN: nibble read %s -p split_reductions | FileCheck %s --check-prefix=CPU

// One long row is cut by a divisor of its length. The deviations are computed again, so that nobody stores them.
// CHECK:      reduce_max[axes={2}]({{.*}}) -> float_type, {1, 48, 1}
// CHECK-NEXT: reduce_max[axes={1}]
// CHECK:      sub({{.*}}) -> float_type, {1, 128256}
// CHECK:      sub({{.*}}) -> float_type, {1, 1, 128256}
// CHECK:      reduce_sum[axes={2}]({{.*}}) -> float_type, {1, 48, 1}

// The pieces of a few columns keep those side by side.
// CHECK:      reduce_sum[axes={1}]({{.*}}) -> float_type, {32, 1, 16}

// Many rows fill a GPU as they are, but each is too long for the few accumulators of a core.
// CHECK:      reduce_min[axes={1}](many) -> float_type, {200, 1}
// CPU:        reduce_min[axes={2}]({{.*}}) -> float_type, {200, 32, 1}

x = @param:x -> float_type, {1, 128256}
columns = @param:columns -> float_type, {4096, 16}
many = @param:many -> float_type, {200, 65536}
most = reduce_max[axes={1}](x)
spread = multibroadcast[out_lens={1, 128256}](most)
below = sub(x,spread)
total = reduce_sum[axes={1}](below)
sums = reduce_sum[axes={0}](columns)
least = reduce_min[axes={1}](many)
result = @return(below,total,sums,least)

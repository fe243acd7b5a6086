// RUN: nibble read %s -p prepare_regions | FileCheck %s

// The loop gets a copy of its initial state. The unused stacked output goes, and rows of 12 bytes are padded to 16.
// CHECK:      [[OWN:@[0-9]+]] = contiguous(h)
// CHECK-NEXT: [[ROWS:@[0-9]+]] = repeat[result=1,{{.*}}]([[OWN]]), [step] -> float_type, {9, 4}
// CHECK-NEXT: slice[axes={1},starts={0},ends={3}]([[ROWS]])
// CHECK:      module: "step"
// CHECK-NOT:  exp
// CHECK:      pad[{{.*}}pads={0, 1}

symbol: i, max=8
module: "main"
h = @param:h -> float_type, {3}
rows = repeat[counter=i,count=9,carried=1,result=2](h), [step]

module: "step"
h = @param:h -> float_type, {3}
next = tanh(h)
unused = exp(h)
r = @return(next, unused, h)

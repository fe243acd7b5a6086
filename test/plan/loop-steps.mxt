// RUN: nibble compile %s --target cpu --emit migraphx | FileCheck %s

// The state is copied once, and then changes places with each trip's result. A stacked output is written in place.
// CHECK:      {name = "[[STATE:t[0-9]]]", type = "float", lens = [4], slot = 1},
// CHECK-NEXT: {name = "[[ALL:t[0-9]]]", type = "float", lens = ["n", 4], slot = {{[0-9]}}},
// CHECK-NEXT: {name = "[[ROW:t[0-9]]]", type = "float", lens = [4], row = {of = "[[ALL]]", index = "i"}},
// CHECK:      {kernel = "mlir_noop", reads = ["h"], writes = ["t0"]},
// CHECK-NEXT: {swap = ["[[STATE]]", "t0"]},
// CHECK-NEXT: {loop = "i", count = "n", body = [
// CHECK-NEXT:   {check = "n - i - 1", message = "slice needs n >= i + 1"},
// CHECK-NEXT:   {kernel = "{{.*}}", reads = ["[[STATE]]", "x"], writes = ["[[NEXT:t[0-9]]]", "[[ROW]]"]},
// CHECK-NEXT:   {swap = ["[[STATE]]", "[[NEXT]]"]}
// CHECK-NEXT: ]},

symbol: n, max=100
symbol: i, max=99
module: "main"
h = @param:h -> float_type, {4}
x = @param:x -> float_type, {n, 4}
sums = repeat[counter=i,count=n,carried=1,result=1](h, x), [step]

module: "step"
h = @param:h -> float_type, {4}
x = @param:x -> float_type, {n, 4}
row = slice[axes={0},starts={i},ends={i + 1}](x)
flat = reshape[dims={4}](row)
sum = add(h, flat)
r = @return(sum, sum)

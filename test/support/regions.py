"""Graph text with loops and branches."""

COUNTED = """
symbol: n, max=100, optimals={8}
symbol: i, max=99
module: "main"
x = @param:x -> float_type, {n, 3}
start = @param:start -> float_type, {3}
last = repeat[counter=i,count=n,carried=1](start, x), [step]
odd = repeat[counter=i,count=n,carried=1,result=1](start, x), [step]
wide = repeat[counter=i,count=n,carried=1,result=2](start, x), [step]
r = @return(last, odd, wide, start)

module: "step"
h = @param:h -> float_type, {3}
xs = @param:xs -> float_type, {n, 3}
row = slice[axes={0},starts={i},ends={i + 1}](xs) -> float_type, {1, 3}
flat = reshape[dims={3}](row)
sum = add(h, flat)
next = tanh(sum)
four = multibroadcast[out_lens={4, 3}](next)
r = @return(next, next, four)
"""
"""Stacks rows that are not aligned and rows that are. It returns its initial state too, which must stay intact."""

DECIDED = """
symbol: i, max=49
symbol: trips, max=50
symbol: grown
symbol: chosen
module: "main"
x = @param:x -> float_type, {4}
limit = @literal{100, 100, 100, 100} -> float_type, {4}
below = less(x, limit)
first = slice[axes={0},starts={0},ends={1}](below)
go = convert[target_type=int64_type](first)
none = @literal{} -> float_type, {0}
done = repeat[sizes={grown},counter=i,count=50,carried=3,conditional=1,trips=trips](go, x, none), [double]
all = repeat[sizes={grown},counter=i,count=50,carried=3,conditional=1,trips=trips,result=2](go, x, none), [double]
rows = repeat[sizes={grown},counter=i,count=50,carried=3,conditional=1,trips=trips,result=3](go, x, none), [double]
odd = iota[start=trips % 2,length=1]()
picked = branch[sizes={chosen},lens={chosen}](odd, all, x), [keep, negate]
again = branch[lens={4}](go, all, x), [sum, negate]
y = after(done, picked, picked)
z = after(done, picked, rows)
w = after(done, picked, again)
r = @return(y, z, w)

module: "double"
go = @param:go -> int64_type, {1}
v = @param:v -> float_type, {4}
seen = @param:seen -> float_type, {grown}
twice = add(v, v)
limit = @literal{100} -> float_type, {1}
head = slice[axes={0},starts={0},ends={1}](twice)
below = less(head, limit)
more = convert[target_type=int64_type](below)
longer = concat[axis=0](seen, twice)
r = @return(more, twice, longer, v)

module: "keep"
all = @param:all -> float_type, {grown}
x = @param:x -> float_type, {4}
r = @return(all)

module: "negate"
all = @param:all -> float_type, {grown}
x = @param:x -> float_type, {4}
y = neg(x)

module: "sum"
all = @param:all -> float_type, {grown}
x = @param:x -> float_type, {4}
total = reduce_sum[axes={0}](all)
y = multibroadcast[out_lens={4}](total)
"""
"""Doubles `x` up to 100 and collects the values. One branch goes by a length, and the other by data."""

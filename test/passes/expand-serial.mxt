// RUN: nibble read %s -p expand_serial | FileCheck %s --check-prefix=CPU --implicit-check-not=argsort
// RUN: nibble read %s -p 'expand_serial{compute_units=132}' | FileCheck %s --check-prefix=GPU

// On the CPU each is one step.
// CPU: prefix_scan_sum
// CPU: sort_runs[keep=50,run=nullopt,presorted=1]
// CPU: sort_runs[keep=30000,run=nullopt,presorted=1]
// CPU: scatter_rows

// On a GPU, the pieces of a long row are summed and then scanned side by side.
// GPU: reduce_sum{{.*}} -> float_type, {1, 15, 1}
// GPU: scan_pieces[axis=1,piece=2048,reverse=0]

// The best of each run are selected, and then the best of those.
// GPU: sort_runs[keep=50,run=2048,presorted=1]{{.*}} -> int64_type, {1, 750, 1}
// GPU: sort_runs[keep=50,run=nullopt,presorted=1]

// A whole sort merges several runs at a time.
// GPU: sort_runs[keep=2048,run=2048,presorted=1]
// GPU: sort_runs[keep=16384,run=16384,presorted=2048]
// GPU: sort_runs[keep=30000,run=nullopt,presorted=16384]

// Many updates are put in the order of their rows.
// GPU: sort_runs[keep=100,
// GPU: scatter_sorted_rows

x = @param:x -> float_type, {1, 30000}
table = @param:table -> float_type, {500, 8}
rows = @param:rows -> int64_type, {100}
updates = @param:updates -> float_type, {100, 8}
sums = prefix_scan_sum[axis=1](x)
best = argsort[descending=1,count=50](x)
order = argsort(x)
updated = scatter_rows(table,rows,updates)
result = @return(sums,best,order,updated)

// RUN: nibble compile %s --target gfx950 --emit migraphx | FileCheck %s --check-prefixes=CHECK,UNPACKED
// RUN: nibble compile %s --target gfx950 --emit llvm | FileCheck %s --check-prefixes=CHECK,LLVM
// RUN: nibble compile %s --target cpu --emit migraphx -o %t.mlir
// RUN: nibble-opt %t.mlir --migraphx-to-kernel --cse | FileCheck %s --check-prefixes=SIDE,CHECK,PACKED

// Every stage has the plan, and nibble-opt keeps it. The output's name is an input's too, so it becomes a label.
// SIDE:          nibble.data = {crc32 = {{[0-9]+}} : i64, file = "plan-text.mxt.tmp.mlir.data", graph = 0 : i64}
// CHECK:         nibble.plan = {
// CHECK:         {name = "ids", type = "int64", lens = [4], index_limit = 3}
// CHECK:         {name = "ids_1", type = "float", lens = [4, 2], label = "ids"}
// CHECK:         {name = "c0", type = "float", lens = [3, 2], values = "1, 2, 3, 4, 5, 6.5"},
// UNPACKED-NEXT: {name = "c1", type = "float", lens = [2, 2], values = "1, 0, 0, -1"}
// PACKED-NEXT:   {name = "c1", type = "float", lens = [2, 2], packing = {tiles = [{{.*}}], order = [{{.*}}]}, values
// CHECK:         arena = 256,
// CHECK:         {name = "t0", type = "float", lens = [4, 2], offset = 0}
// CHECK:         {kernel = "mlir_gather", reads = ["c0", "ids"], writes = ["t0"], nodes = ["embed"]},
// CHECK-NEXT:    {kernel = "mlir_dot", reads = ["t0", "c1"], writes = ["ids_1"], nodes = ["\40param:x"]}
// LLVM:          llvm.func @mlir_gather({{.*}}nibble.buffers = [memref<6xf32>, memref<4xi64>, memref<8xf32>]
ids = @param:ids -> int64_type, {4}
table = @literal{1, 2, 3, 4, 5, 6.5} -> float_type, {3, 2}
w = @literal{1, 0, 0, -1} -> float_type, {2, 2}
rows = gather[axis=0](table, ids) # embed
y = dot(rows, w) # "@param:x"
r = @return[names={ids}](y)

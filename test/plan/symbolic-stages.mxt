// RUN: nibble compile %s --target gfx950 --dump-stages %t --emit llvm | FileCheck %s --check-prefixes=PLAN,LLVM
// RUN: FileCheck %s --check-prefix=FUSED < %t/1-fused.mxt
// RUN: FileCheck %s --check-prefixes=PLAN,MIGRAPHX < %t/2-migraphx.mlir
// RUN: FileCheck %s --check-prefixes=PLAN,KERNEL < %t/3-kernel.mlir
// RUN: FileCheck %s --check-prefixes=PLAN,TILED < %t/4-tiled.mlir

// One product for any number of rows, at each stage.
// FUSED:         symbol: n, min=0, max=4096
// FUSED:         x = @param:x -> half_type, {n + 1, 64}, {64, 1}
// PLAN:          {name = "n", min = 0, max = 4096}
// PLAN:          {name = "x", type = "half", lens = ["n + 1", 64]}

// The type says only that a length is open.
// MIGRAPHX:      func.func @mlir_dot(%arg0: !migraphx.shaped<?x64xf16, 64x1> {nibble.lens = ["n + 1", 64]}
// MIGRAPHX-SAME:   nibble.symbols = [{max = 4096 : i64, min = 0 : i64, name = "n"
// MIGRAPHX-NEXT: migraphx.dot %arg0, %arg1 : <?x64xf16, 64x1>, <64x256xf16, 256x1> -> <?x256xf16, 256x1>

// A memref has its largest size, and few rows get variants with tiles of their own.
// KERNEL:        func.func @mlir_dot_up_to_{{[0-9]+}}(%arg0: memref<262208xf16>
// KERNEL:        func.func @mlir_dot(%arg0: memref<262208xf16>
// KERNEL-SAME:     kernel.variants = {kernels = [{kernel = @mlir_dot_up_to_[[ROWS:[0-9]+]], up_to = [[ROWS]] : i64}
// KERNEL-SAME:     rows = "n + 1"

// The symbol is an argument after the buffers, and the grid is an expression of it.
// TILED:         gpu.func @mlir_dot({{.*}}, %arg3: i64) kernel attributes {kernel.variants
// TILED-SAME:      grid = "{{.*}}(n // {{[0-9]+}})
// LLVM:          llvm.func @mlir_dot({{.*}}, %arg3: i64) {{.*}}kernel.variants{{.*}}nibble.symbols

symbol: n, max=4096
x = @param:x -> half_type, {n + 1, 64}
w = @param:w -> half_type, {64, 256}
y = dot(x, w)

// RUN: nibble-opt %s --llvm-add-debug-info --llvm-add-debug-info --mlir-print-debuginfo --llvm-codegen | FileCheck %s

// A node is a file, and what has no node keeps its line. Adding the information a second time changes nothing.
// CHECK-DAG: #llvm.di_file<"/layer/Add" in "">
// CHECK-DAG: loc("/layer/Add":1:0)
// CHECK-DAG: loc("{{.*}}debug-info.mlir":[[@LINE+9]]:7)
// CHECK-DAG: emissionKind = DebugDirectivesOnly
// CHECK-DAG: nibble.binary = "{{.*}}// /layer/Add:1{{[^.]*}}add.rn.f32

module attributes {nibble.stage = "llvm", nibble.target = "sm_90"} {
  gpu.module @kernels {
    llvm.func @double(%x: f32, %out: !llvm.ptr) attributes {nvvm.kernel} {
      %sum = llvm.fadd %x, %x : f32 loc("/layer/Add")
      // The store has no node.
      llvm.store %sum, %out : f32, !llvm.ptr
      llvm.return
    }
  }
}

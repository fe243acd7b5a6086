// RUN: nibble-opt %s --target cpu --migraphx-to-kernel --kernel-to-tiled --tiled-to-llvm | FileCheck %s --check-prefix=CPU
// RUN: nibble-opt %s --target gfx950 --migraphx-to-kernel --kernel-to-tiled --tiled-to-llvm | FileCheck %s --check-prefix=AMD
// RUN: nibble-opt %s --target sm_90 --migraphx-to-kernel --kernel-to-tiled --tiled-to-llvm | FileCheck %s --check-prefix=NVIDIA

// On the host every kernel has one signature: a table of buffers, and the number of a task.
// CPU:        llvm.func internal @activate.task(
// CPU:        llvm.func @activate(%{{.*}}: !llvm.ptr, %{{.*}}: i64)
// CPU:          llvm.call @activate.task(

// A GPU's kernel takes bare pointers, and `tanh` needs no vendor's library.
// AMD:        llvm.func @activate(%{{.*}}: !llvm.ptr {llvm.noalias}, %{{.*}}: !llvm.ptr {llvm.noalias}) {{.*}}rocdl.kernel
// AMD:          rocdl.workitem.id.x
// AMD-NOT:    __ocml

// NVIDIA:     llvm.func @activate({{.*}}nvvm.kernel
// NVIDIA:       griddepcontrol.wait
// NVIDIA-NOT: __nv_

func.func @activate(%x: !migraphx.shaped<64xf32, 1>) -> !migraphx.shaped<64xf32, 1> {
  %0 = migraphx.tanh %x : <64xf32, 1> -> <64xf32, 1>
  return %0 : !migraphx.shaped<64xf32, 1>
}

// RUN: nibble compile %s --target sm_90 --emit asm | FileCheck %s

// One warpgroup gives up its registers and feeds a ring by TMA. The others keep one group of `wgmma` in flight.
// B runs across k and needs no transposing, and the results leave 16 bytes at a time.
// CHECK-LABEL: .entry gemm(
// CHECK-DAG:   setmaxnreg.dec.sync.aligned.u32 40
// CHECK-DAG:   setmaxnreg.inc.sync.aligned.u32 232
// CHECK-DAG:   cp.async.bulk.tensor.2d
// CHECK-DAG:   wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {{.*}}, 0, 1;
// CHECK-DAG:   wgmma.wait_group.sync.aligned 1
// CHECK-DAG:   st.global.v4.b32
func.func @gemm(%a: !migraphx.shaped<4096x4096xf16, 4096x1>, %b: !migraphx.shaped<4096x4096xf16, 4096x1>) -> !migraphx.shaped<4096x4096xf16, 4096x1> {
  %0 = migraphx.dot %a, %b : <4096x4096xf16, 4096x1>, <4096x4096xf16, 4096x1> -> <4096x4096xf16, 4096x1>
  return %0 : !migraphx.shaped<4096x4096xf16, 4096x1>
}

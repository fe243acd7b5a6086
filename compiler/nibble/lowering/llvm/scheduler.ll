; Runs the launches of a program in order. Any number of threads may call this on the same steps, and may come late:
; each takes tasks from a step until none is left, then waits until the others' tasks are done too.
; The layout of a step is that of STEP in `nibble_runtime.devices.host`; its counters have cache lines of their own.

%Step = type { ptr, ptr, i64, [5 x i64], i64, [7 x i64], i64, [7 x i64] } ; kernel, buffers, tasks; taken; done

define void @nibble_run(ptr %first, ptr %end, ptr %yield) {
entry:
  br label %next

next:
  %step = phi ptr [ %first, %entry ], [ %following, %wait ]
  %finished = icmp eq ptr %step, %end
  br i1 %finished, label %return, label %start

start:
  %buffers.field = getelementptr %Step, ptr %step, i64 0, i32 1
  %tasks.field = getelementptr %Step, ptr %step, i64 0, i32 2
  %taken = getelementptr %Step, ptr %step, i64 0, i32 4
  %done = getelementptr %Step, ptr %step, i64 0, i32 6
  %following = getelementptr %Step, ptr %step, i64 1
  %kernel = load ptr, ptr %step
  %buffers = load ptr, ptr %buffers.field
  %tasks = load i64, ptr %tasks.field
  br label %take

take:
  %task = atomicrmw add ptr %taken, i64 1 monotonic
  %exists = icmp slt i64 %task, %tasks
  br i1 %exists, label %work, label %wait

work:
  call void %kernel(ptr %buffers, i64 %task)
  %before = atomicrmw add ptr %done, i64 1 release
  br label %take

wait:
  %count = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %count, %tasks
  br i1 %all, label %next, label %pause

pause:
  %ignored = call i32 %yield()
  br label %wait

return:
  ret void
}

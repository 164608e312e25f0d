"""The code, shared by all kernels, that spreads a grid over XLA's threads.

Workers claim grid points from a counter. The caller works too, and waits for finished points
rather than for its tasks, so a busy pool cannot deadlock it. A task that starts late finds no
point left and touches only the job, which its last owner frees.
"""

import string

from jdnn.pallas.llvm import abi, dispatch

_JOB = {
    "claimed": "i64",
    "finished": "i64",
    "owners": "i64",
    "failed": "i64",
    "frame": "ptr",
    "point": "ptr",
    "points": "i64",
    "scratch_bytes": "i64",
}

_RUNTIME = """
declare ptr @malloc(i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)
declare i32 @dprintf(i32, ptr, ...)
declare void @abort()

@no_memory = private constant [37 x i8] c"jdnn: no memory for a kernel's work.\\00"
@out_of_range = private constant [38 x i8] c"jdnn: an index is out of range at\\0A%s\\0A\\00"

; Only the kernels of a target that `traps` call this.
define void @jdnn_trap(ptr %lines) {
  call i32 (i32, ptr, ...) @dprintf(i32 2, ptr @out_of_range, ptr %lines)
  call void @abort()
  unreachable
}

define internal ptr @nth_data(ptr %list_at, i64 %n) {
  %list = load ptr, ptr %list_at
  %buffer_at = getelementptr ptr, ptr %list, i64 %n
  %buffer = load ptr, ptr %buffer_at
  %data_at = field Buffer.data of %buffer
  %data = load ptr, ptr %data_at
  ret ptr %data
}

define ptr @jdnn_argument(ptr %frame, i64 %n) {
  %list_at = field CallFrame.args.args of %frame
  %data = call ptr @nth_data(ptr %list_at, i64 %n)
  ret ptr %data
}

define ptr @jdnn_result(ptr %frame, i64 %n) {
  %list_at = field CallFrame.rets.rets of %frame
  %data = call ptr @nth_data(ptr %list_at, i64 %n)
  ret ptr %data
}

; XLA allocates each result afresh, and faulting in a large one by small pages can take several
; times as long as the kernel. This asks Linux for huge pages, as NumPy does for its arrays.
define void @jdnn_advise(ptr %frame, i64 %n, i64 %bytes) {
  %data = call ptr @jdnn_result(ptr %frame, i64 %n)
  %start = ptrtoint ptr %data to i64
  %into_page = and i64 %start, 4095
  %first = sub i64 %start, %into_page
  %length = add i64 %bytes, %into_page
  %page = inttoptr i64 %first to ptr
  call i32 @madvise(ptr %page, i64 %length, i32 $MADV_HUGEPAGE)
  ret void
}

; Runs points until none is left. Scratch is on the heap: a worker's stack is small.
define internal void @work(ptr %job) {
  %claimed_at = field Job.claimed of %job
  %finished_at = field Job.finished of %job
  %failed_at = field Job.failed of %job
  %frame_at = field Job.frame of %job
  %point_at = field Job.point of %job
  %points_at = field Job.points of %job
  %bytes_at = field Job.scratch_bytes of %job
  %frame = load ptr, ptr %frame_at
  %point = load ptr, ptr %point_at
  %points = load i64, ptr %points_at
  %bytes = load i64, ptr %bytes_at
  %scratch = call ptr @aligned_alloc(i64 64, i64 %bytes)
  %starved = icmp eq ptr %scratch, null
  br label %claim
claim:
  %index = atomicrmw add ptr %claimed_at, i64 1 monotonic
  %claimed = icmp slt i64 %index, %points
  br i1 %claimed, label %check, label %done
check:
  br i1 %starved, label %fail, label %run
fail:
  store atomic i64 1, ptr %failed_at monotonic, align 8
  br label %finish
run:
  call void %point(ptr %frame, ptr %scratch, i64 %index)
  br label %finish
finish:
  atomicrmw add ptr %finished_at, i64 1 release
  br label %claim
done:
  call void @free(ptr %scratch)
  ret void
}

define internal void @disown(ptr %job) {
  %owners_at = field Job.owners of %job
  %owners = atomicrmw sub ptr %owners_at, i64 1 acq_rel
  %last = icmp eq i64 %owners, 1
  %garbage = select i1 %last, ptr %job, ptr null
  call void @free(ptr %garbage)
  ret void
}

define internal void @task(ptr %job) {
  call void @work(ptr %job)
  call void @disown(ptr %job)
  ret void
}

; Calls a function of XLA's that may fail harmlessly, and says whether it succeeded.
define internal i1 @attempt(ptr %api, ptr %function_at, ptr %args) {
  %destroy_args = alloca %Error_Destroy_Args
  %function = load ptr, ptr %function_at
  %error = call ptr %function(ptr %args)
  %succeeded = icmp eq ptr %error, null
  br i1 %succeeded, label %done, label %discard
discard:
  store %Error_Destroy_Args {i64 24, ptr null, ptr null}, ptr %destroy_args
  %error_at = field Error_Destroy_Args.error of %destroy_args
  store ptr %error, ptr %error_at
  %destroy_at = field Api.Error_Destroy of %api
  %destroy = load ptr, ptr %destroy_at
  call void %destroy(ptr %destroy_args)
  br label %done
done:
  ret i1 %succeeded
}

; Starts a task for each other thread that has a point to run. With no pool, the caller runs all.
define internal void @recruit(ptr %api, ptr %ctx, ptr %job, i64 %points) {
start:
  %threads_at = alloca i64
  %count_args = alloca %ThreadPool_NumThreads_Args
  %task_args = alloca %ThreadPool_Schedule_Args
  store i64 1, ptr %threads_at
  store %ThreadPool_NumThreads_Args {i64 32, ptr null, ptr null, ptr null}, ptr %count_args
  %count_ctx = field ThreadPool_NumThreads_Args.ctx of %count_args
  %count_out = field ThreadPool_NumThreads_Args.num_threads of %count_args
  store ptr %ctx, ptr %count_ctx
  store ptr %threads_at, ptr %count_out
  %count_at = field Api.ThreadPool_NumThreads of %api
  call i1 @attempt(ptr %api, ptr %count_at, ptr %count_args)
  %threads = load i64, ptr %threads_at
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %points)
  store %ThreadPool_Schedule_Args {i64 40, ptr null, ptr null, ptr @task, ptr null}, ptr %task_args
  %task_ctx = field ThreadPool_Schedule_Args.ctx of %task_args
  %task_data = field ThreadPool_Schedule_Args.data of %task_args
  store ptr %ctx, ptr %task_ctx
  store ptr %job, ptr %task_data
  %schedule_at = field Api.ThreadPool_Schedule of %api
  %owners_at = field Job.owners of %job
  br label %next
next:
  %workers = phi i64 [1, %start], [%one_more, %schedule]
  %short = icmp slt i64 %workers, %wanted
  br i1 %short, label %schedule, label %done
schedule:
  %one_more = add i64 %workers, 1
  atomicrmw add ptr %owners_at, i64 1 monotonic
  %scheduled = call i1 @attempt(ptr %api, ptr %schedule_at, ptr %task_args)
  br i1 %scheduled, label %next, label %refused
refused:
  call void @disown(ptr %job)
  br label %done
done:
  ret void
}

define internal ptr @error(ptr %frame, ptr %message, i32 %code) {
  %args = alloca %Error_Create_Args
  %message_at = field Error_Create_Args.message of %args
  %code_at = field Error_Create_Args.errc of %args
  store %Error_Create_Args {i64 28, ptr null, ptr null, i32 0}, ptr %args
  store ptr %message, ptr %message_at
  store i32 %code, ptr %code_at
  %api_at = field CallFrame.api of %frame
  %api = load ptr, ptr %api_at
  %create_at = field Api.Error_Create of %api
  %create = load ptr, ptr %create_at
  %error = call ptr %create(ptr %args)
  ret ptr %error
}

define ptr @jdnn_launch(ptr %frame, ptr %point, i64 %points, i64 %scratch_bytes) {
  %api_at = field CallFrame.api of %frame
  %ctx_at = field CallFrame.ctx of %frame
  %api = load ptr, ptr %api_at
  %ctx = load ptr, ptr %ctx_at
  %job = call ptr @malloc(i64 ptrtoint (ptr getelementptr (%Job, ptr null, i32 1) to i64))
  %starved = icmp eq ptr %job, null
  br i1 %starved, label %fail, label %run
run:
  %finished_at = field Job.finished of %job
  %owners_at = field Job.owners of %job
  %failed_at = field Job.failed of %job
  %frame_at = field Job.frame of %job
  %point_at = field Job.point of %job
  %points_at = field Job.points of %job
  %bytes_at = field Job.scratch_bytes of %job
  store %Job zeroinitializer, ptr %job
  store i64 1, ptr %owners_at
  store ptr %frame, ptr %frame_at
  store ptr %point, ptr %point_at
  store i64 %points, ptr %points_at
  store i64 %scratch_bytes, ptr %bytes_at
  call void @recruit(ptr %api, ptr %ctx, ptr %job, i64 %points)
  call void @work(ptr %job)
  br label %wait
wait:
  %finished = load atomic i64, ptr %finished_at acquire, align 8
  %complete = icmp eq i64 %finished, %points
  br i1 %complete, label %leave, label %pause
pause:
  call i32 @sched_yield()
  br label %wait
leave:
  %failures = load atomic i64, ptr %failed_at monotonic, align 8
  call void @disown(ptr %job)
  %failed = icmp ne i64 %failures, 0
  br i1 %failed, label %fail, label %succeed
fail:
  %error = call ptr @error(ptr %frame, ptr @no_memory, i32 $Error_Code_RESOURCE_EXHAUSTED)
  ret ptr %error
succeed:
  ret ptr null
}
"""


def runtime_ir() -> str:
    """LLVM IR for the functions, named `jdnn_*`, that XLA, `registry` and kernels call."""
    major, minor = abi.VERSION
    template = string.Template(_RUNTIME + dispatch.DISPATCH)
    text = template.substitute(abi.CONSTANTS, major=major, minor=minor, MADV_HUGEPAGE=14)
    return abi.expand(text, abi.STRUCTS | {"Job": _JOB, "Slot": dispatch.SLOT})

"""The part of the runtime that answers XLA's call, and finds the kernel by the call's key.

A kernel has a slot in a hash table from the time it is lowered. A call that comes before the
kernel is compiled waits there for its handler, or for the message of an error.
"""

SLOT = {"key": "i64", "next": "ptr", "handler": "ptr", "error": "ptr"}

DISPATCH = """
declare ptr @calloc(i64, i64)
declare i32 @usleep(i32)

@chains = internal global [4096 x ptr] zeroinitializer
@unknown = private constant [31 x i8] c"jdnn: no kernel has this key.\\0A\\00"

define internal ptr @chain(i64 %key) {
  %number = urem i64 %key, 4096
  %first_at = getelementptr ptr, ptr @chains, i64 %number
  ret ptr %first_at
}

; Adds a slot. Only one thread does so at a time, but any may be reading.
define ptr @jdnn_enter(i64 %key) {
  %slot = call ptr @calloc(i64 1, i64 ptrtoint (ptr getelementptr (%Slot, ptr null, i32 1) to i64))
  %first_at = call ptr @chain(i64 %key)
  %first = load atomic ptr, ptr %first_at acquire, align 8
  %key_at = field Slot.key of %slot
  %next_at = field Slot.next of %slot
  store i64 %key, ptr %key_at
  store ptr %first, ptr %next_at
  store atomic ptr %slot, ptr %first_at release, align 8
  ret ptr %slot
}

; Sets the handler, or else the error. A handler stays for good.
define void @jdnn_settle(ptr %slot, ptr %handler, ptr %error) {
  %handler_at = field Slot.handler of %slot
  %error_at = field Slot.error of %slot
  cmpxchg ptr %handler_at, ptr null, ptr %handler release monotonic
  store atomic ptr %error, ptr %error_at release, align 8
  ret void
}

; When it registers a handler, XLA calls it once to ask for its version.
define internal i1 @answer_query(ptr %frame) {
  %extension_at = field CallFrame.extension_start of %frame
  %extension = load ptr, ptr %extension_at
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %no
inspect:
  %type_at = field Extension.type of %extension
  %type = load i32, ptr %type_at
  %asked = icmp eq i32 %type, $Extension_Metadata
  br i1 %asked, label %answer, label %no
answer:
  %metadata_at = field Metadata_Extension.metadata of %extension
  %metadata = load ptr, ptr %metadata_at
  %version_at = field Metadata.api_version of %metadata
  %traits_at = field Metadata.traits of %metadata
  store %Api_Version {i64 24, ptr null, i32 $major, i32 $minor}, ptr %version_at
  store i32 0, ptr %traits_at
  ret i1 true
no:
  ret i1 false
}

define ptr @jdnn_dispatch(ptr %frame) {
  %is_query = call i1 @answer_query(ptr %frame)
  br i1 %is_query, label %answered, label %start
answered:
  ret ptr null
start:
  %attributes_at = field CallFrame.attrs.attrs of %frame
  %attributes = load ptr, ptr %attributes_at
  %scalar = load ptr, ptr %attributes
  %value_at = field Scalar.value of %scalar
  %value = load ptr, ptr %value_at
  %key = load i64, ptr %value
  %first_at = call ptr @chain(i64 %key)
  br label %follow
follow:
  %link = phi ptr [%first_at, %start], [%next_at, %compare]
  %slot = load atomic ptr, ptr %link acquire, align 8
  %is_end = icmp eq ptr %slot, null
  br i1 %is_end, label %fail, label %compare
compare:
  %key_at = field Slot.key of %slot
  %next_at = field Slot.next of %slot
  %own_key = load i64, ptr %key_at
  %is_found = icmp eq i64 %own_key, %key
  br i1 %is_found, label %poll, label %follow
poll:
  %handler_at = field Slot.handler of %slot
  %handler = load atomic ptr, ptr %handler_at acquire, align 8
  %is_pending = icmp eq ptr %handler, null
  br i1 %is_pending, label %pending, label %run
run:
  %outcome = call ptr %handler(ptr %frame)
  ret ptr %outcome
pending:
  %error_at = field Slot.error of %slot
  %own_message = load atomic ptr, ptr %error_at acquire, align 8
  %is_sound = icmp eq ptr %own_message, null
  br i1 %is_sound, label %pause, label %fail
pause:
  call i32 @usleep(i32 500)
  br label %poll
fail:
  %message = phi ptr [@unknown, %follow], [%own_message, %pending]
  %error = call ptr @error(ptr %frame, ptr %message, i32 $Error_Code_INTERNAL)
  ret ptr %error
}
"""

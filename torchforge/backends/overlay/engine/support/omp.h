// The <omp.h> of the sources that Clang compiles. It runs `#pragma omp parallel` on the wheel's libgomp.
//
// Clang compiles that construct to a call of `__kmpc_fork_call`, which belongs to its own runtime, libomp. A second
// runtime would have its own threads and thread count, so this header defines the function with `GOMP_parallel`. An
// object that needs any other part of libomp is compiled again with GCC: see `compiler_selection.py`.
#pragma once
#include_next <omp.h>

extern "C" {

// The reference is weak, because every includer has it, even in a library that does not link libgomp.
__attribute__((weak, visibility("default"))) void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);

// Clang passes `microtask` two thread IDs, which only libomp reads, and one pointer-sized argument for each capture.
__attribute__((used, visibility("hidden"))) inline void __kmpc_fork_call(void*, int capture_count, void* microtask, ...) {
  // On x86-64 six arguments are in registers. A large struct is passed on the stack, exactly as the others would be.
  enum { kRegisterCaptureCount = 4, kStackCaptureCount = 252 };
  struct StackCaptures {
    void* values[kStackCaptureCount];
  };
  using Microtask = void (*)(int*, int*, void*, void*, void*, void*, StackCaptures);
  struct Region {
    Microtask microtask;
    void* register_captures[kRegisterCaptureCount];
    StackCaptures stack_captures;

    static void run_on_thread(void* data) {
      const Region& region = *static_cast<Region*>(data);
      void* const* captures = region.register_captures;
      int thread_id = 0;
      region.microtask(&thread_id, &thread_id, captures[0], captures[1], captures[2], captures[3], region.stack_captures);
    }
  };
  if (capture_count > kRegisterCaptureCount + kStackCaptureCount) __builtin_trap();

  Region region = {reinterpret_cast<Microtask>(microtask), {}, {}};
  __builtin_va_list captures;
  __builtin_va_start(captures, microtask);
  for (int index = 0; index < capture_count; ++index) {
    void* capture = __builtin_va_arg(captures, void*);
    if (index < kRegisterCaptureCount) {
      region.register_captures[index] = capture;
    } else {
      region.stack_captures.values[index - kRegisterCaptureCount] = capture;
    }
  }
  __builtin_va_end(captures);
  if (GOMP_parallel) {
    GOMP_parallel(Region::run_on_thread, &region, /*num_threads=*/0, /*flags=*/0);
  } else {
    Region::run_on_thread(&region);
  }
}

} // extern "C"

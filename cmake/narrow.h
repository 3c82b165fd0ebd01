// Force-included into a narrowed kernel, after a macro such as `Float_FORGE_KEPT` for each retained type.
//
// PyTorch's hook, should_include_kernel_dtype(), throws for another type but still instantiates its kernel,
// and so does nvcc for a discarded `if constexpr`. Only the preprocessor can save that time.
#pragma once

#include <ATen/Dispatch.h>

// Pasting `_FORGE_KEPT` onto `at::ScalarType::Float` forms the name of that macro. It expands to two arguments, which
// shifts FORGE_KEPT_CASE into the third position.
#define FORGE_THIRD(first, second, third, ...) third
#define FORGE_CHOOSE(...) FORGE_THIRD(__VA_ARGS__)
#undef AT_DISPATCH_CASE
#define AT_DISPATCH_CASE(enum_type, ...) FORGE_CASE(enum_type, __VA_ARGS__)
#define FORGE_CASE(enum_type, ...) \
  FORGE_CHOOSE(enum_type##_FORGE_KEPT, FORGE_KEPT_CASE, FORGE_DROPPED_CASE, ~)(enum_type, __VA_ARGS__)

#define FORGE_KEPT_CASE(enum_type, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(enum_type, scalar_t, __VA_ARGS__)
#define FORGE_DROPPED_CASE(enum_type, ...)                                                       \
  case enum_type:                                                                                \
    C10_THROW_ERROR(                                                                             \
        Error,                                                                                   \
        c10::str(                                                                                \
            at_dispatch_name, " was built without ", toString(enum_type),                        \
            " by `forge build --dtypes`. Run `forge build --dtypes all` to get every type back."));

// Functions that only the dropped types call are now unused.
#pragma GCC diagnostic ignored "-Wunused-function"

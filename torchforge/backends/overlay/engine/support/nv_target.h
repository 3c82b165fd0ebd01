// A stub for <nv/target>, which cuda_fp16.h includes and which only a toolkit ships. In host code, its macros
// select the host branch.
#if defined(__CUDACC__) || __has_include_next(<nv/target>)
#include_next <nv/target>
#elif !defined(NV_IF_TARGET)

// A branch may be in parentheses, to protect its commas, or bare.
#define FORGE_NV_OPEN(...) FORGE_NV_OPEN __VA_ARGS__
#define FORGE_NV_DROP_FORGE_NV_OPEN
#define FORGE_NV_PASTE(...) FORGE_NV_DROP_##__VA_ARGS__
#define FORGE_NV_DROP(...) FORGE_NV_PASTE(__VA_ARGS__)
#define FORGE_NV_BLOCK(...) { FORGE_NV_DROP(FORGE_NV_OPEN __VA_ARGS__) }

// Only NV_IS_HOST and NV_ANY_TARGET are true. Each expands to a comma, which makes the first branch the third argument.
#define FORGE_NV_TRUE_NV_IS_HOST ,
#define FORGE_NV_TRUE_NV_ANY_TARGET ,
#define FORGE_NV_THIRD(first, second, third, ...) third
#define FORGE_NV_SELECT(...) FORGE_NV_THIRD(__VA_ARGS__)

#define NV_IF_TARGET(target, branch, ...) \
  FORGE_NV_BLOCK(FORGE_NV_SELECT(FORGE_NV_TRUE_##target, branch, __VA_ARGS__, ))
#define NV_IF_ELSE_TARGET(target, branch, otherwise) NV_IF_TARGET(target, branch, otherwise)

#endif

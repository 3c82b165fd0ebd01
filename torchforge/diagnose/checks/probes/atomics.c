/* Compiled once by each compiler, as C or C++, with NAME defined. On aarch64 each line calls a helper in libgcc. */
#ifdef __cplusplus
#include <cstdlib>
extern "C"
#endif
int NAME(int* value) {
  int previous = __sync_val_compare_and_swap(value, 0, 1);
  previous += __sync_fetch_and_add(value, 1);
  return previous + __atomic_exchange_n(value, 2, __ATOMIC_ACQ_REL);
}

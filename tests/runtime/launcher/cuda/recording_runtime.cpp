// Replaces the CUDA runtime's registration functions, and prints what an object registers with each fat binary.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static void print_registration(void** wrapper, const char* name) {
  auto fatbin = static_cast<const unsigned long long*>(wrapper[1]);
  bool is_defined = memmem(fatbin, 16 + fatbin[1], name, strlen(name));
  printf("%s %p %s\n", name, static_cast<const void*>(fatbin), is_defined ? "defined" : "missing");
}

extern "C" {
void** __wrap___cudaRegisterFatBinary(void** wrapper) { return wrapper; }
void __wrap___cudaRegisterFatBinaryEnd(void**) {}
void __wrap___cudaUnregisterFatBinary(void**) {}
void __wrap___cudaRegisterFunction(void** wrapper, void*, const char* name) { print_registration(wrapper, name); }
void __wrap___cudaRegisterVar(void** wrapper, void*, void*, const char* name) { print_registration(wrapper, name); }
int __wrap_main() { return 0; }
}

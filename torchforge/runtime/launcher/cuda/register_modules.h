// Replaces the file in which fatbinary embeds the device code. The launcher fills both sections after the compile.
#pragma GCC system_header
#include "fatbinary_section.h"

asm(".pushsection .nv_fatbin, \"a\"\n"
    ".balign 8\n"
    "fatbinData: .quad 0\n"
    ".popsection\n"
    ".pushsection .rodata.forge_modules, \"a\"\n"
    ".balign 8\n"
    "__forge_module_table: .quad 0\n"
    ".popsection\n");

extern "C" {
// The fat binaries of the modules, one after another.
extern const unsigned long long fatbinData[] __attribute__((visibility("hidden")));
// The number of modules, and then the index of each kernel's module.
extern const unsigned char __forge_module_table[] __attribute__((visibility("hidden")));
static const __fatBinC_Wrapper_t __fatDeviceText __attribute__((aligned(8), section(".nvFatBinSegment"))) = {
    0x466243b1, 1, fatbinData, 0};
}

static int __forge_current_module;
static void** __forge_module_handles[__FORGE_MAX_MODULE_COUNT];

static void __forge_unregister_modules() {
  for (int index = 1; index < __forge_module_table[0]; ++index) {
    __cudaUnregisterFatBinary(__forge_module_handles[index]);
  }
}

// Register the modules after the first, which nvcc's own code registers.
static void __forge_register_modules(void (*register_entities)(void**)) {
  static __fatBinC_Wrapper_t wrappers[__FORGE_MAX_MODULE_COUNT];
  const unsigned long long* fatbin = fatbinData;
  for (int index = 1; index < __forge_module_table[0]; ++index) {
    // A fat binary starts with two words, of which the second is the size of the rest in bytes.
    fatbin += 2 + fatbin[1] / 8;
    wrappers[index] = __fatDeviceText;
    wrappers[index].data = fatbin;
    __forge_current_module = index;
    __forge_module_handles[index] = __cudaRegisterFatBinary(&wrappers[index]);
    register_entities(__forge_module_handles[index]);
    __cudaRegisterFatBinaryEnd(__forge_module_handles[index]);
  }
  atexit(__forge_unregister_modules);
}

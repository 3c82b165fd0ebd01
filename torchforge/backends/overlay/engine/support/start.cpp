// Applies `forge_patches` and `forge_fixups` in memory. Only this process's copy-on-write pages change, never a
// file. The docstring of the `link` package describes the whole mechanism.
//
// libforge_start.so is linked with `-z initfirst`, so the dynamic loader calls `apply_all_patches` after it has relocated
// all libraries and before it runs any of their static initializers.
#include "start.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <stdexcept>

namespace {

using Function = void (*)();

constexpr char kOverlayLibrary[] = "libforge_overlay.so";
constexpr char kWriteError[] = "this system does not let a process modify the code that it has loaded";

const char* error_message = "the overlay's startup code did not run";
char* overlay_load_address;
// The patched initializers that have not run yet. Any that remain after loading had run before they were patched.
int pending_initializer_count;
// The arguments of the current call of `forge_run_filtered_initializer`.
const char* const* skipped_operators;
int pending_skip_count;

// Returns the mprotect flags of the segment of `library` that contains `address`, or 0 if there is none.
int get_protection(const dl_phdr_info& library, const char* address) {
  const auto value = reinterpret_cast<unsigned long>(address);
  int protection = 0;
  for (int index = 0; index < library.dlpi_phnum; ++index) {
    const auto& segment = library.dlpi_phdr[index];
    const unsigned long start = library.dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_LOAD && value >= start && value < start + segment.p_memsz) {
      protection = PROT_READ;
      if (segment.p_flags & PF_W) protection |= PROT_WRITE;
      if (segment.p_flags & PF_X) protection |= PROT_EXEC;
    }
  }
  return protection;
}

// Copies `size` bytes from `data` to `address`, or writes zeros if `data` is null.
bool write_memory(const dl_phdr_info& library, char* address, const void* data, size_t size) {
  const int protection = get_protection(library, address);
  char* page = address - reinterpret_cast<unsigned long>(address) % getpagesize();
  const size_t length = address + size - page;
  if (!protection || mprotect(page, length, PROT_READ | PROT_WRITE) != 0) return false;
  if (data) {
    memcpy(address, data, size);
  } else {
    memset(address, 0, size);
  }
  return mprotect(page, length, protection) == 0;
}

// Writes `jmp *0(%rip)` followed by the 8 bytes of `target`. This reaches any address and modifies no register.
bool write_jump(const dl_phdr_info& library, char* address, const void* target) {
  unsigned char code[14] = {0xff, 0x25};
  memcpy(code + 6, &target, sizeof target);
  return write_memory(library, address, code, sizeof code);
}

void do_nothing() {}

// Replaces `initializer` in the .init_array of `library`: the functions that the dynamic loader is about to call.
bool replace_init_array_entry(const dl_phdr_info& library, const void* initializer, Function replacement) {
  char* load_address = reinterpret_cast<char*>(library.dlpi_addr);
  Function* init_array = nullptr;
  size_t entry_count = 0;
  for (int index = 0; index < library.dlpi_phnum; ++index) {
    const auto& segment = library.dlpi_phdr[index];
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<ElfW(Dyn)*>(load_address + segment.p_vaddr); entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_INIT_ARRAY) init_array = reinterpret_cast<Function*>(load_address + entry->d_un.d_ptr);
      if (entry->d_tag == DT_INIT_ARRAYSZ) entry_count = entry->d_un.d_val / sizeof(Function);
    }
  }
  for (size_t index = 0; index < entry_count; ++index) {
    if (reinterpret_cast<void*>(init_array[index]) == initializer) {
      return write_memory(library, reinterpret_cast<char*>(init_array + index), &replacement, sizeof replacement);
    }
  }
  return false;
}

bool apply_patch(const forge_patch& patch) {
  const dl_phdr_info library = forge_find_library(patch.library_name);
  if (!library.dlpi_phnum) return false;
  char* address = reinterpret_cast<char*>(library.dlpi_addr) + patch.offset;
  const void* replacement = overlay_load_address + patch.overlay_offset;
  const void* target = patch.thunk ? reinterpret_cast<void*>(patch.thunk) : replacement;
  switch (patch.kind) {
    case FORGE_REDIRECT_FUNCTION:
      return write_jump(library, address, target);
    case FORGE_REPLACE_INITIALIZER:
      ++pending_initializer_count;
      // The new initializer runs at the old one's position, so it must not run again with the overlay's initializers.
      if (patch.overlay_offset &&
          !replace_init_array_entry(forge_find_library(kOverlayLibrary), replacement, do_nothing)) {
        return false;
      }
      return write_jump(library, address, target);
    case FORGE_FILTER_INITIALIZER:
      ++pending_initializer_count;
      return replace_init_array_entry(library, address, patch.thunk);
    case FORGE_REPLACE_POINTER:
      // A null slot has no old code, and makes the dispatch stub fall back to another variant.
      if (!*reinterpret_cast<void**>(address)) return true;
      return write_memory(library, address, &target, sizeof target);
    default:
      return false;
  }
}

// Adds `addend` to the signed field of `size` bytes at `address`. Returns an error message, or null.
const char* add_to_field(const dl_phdr_info& library, char* address, size_t size, int64_t addend) {
  int32_t short_value;
  int64_t value;
  if (size == sizeof short_value) {
    memcpy(&short_value, address, size);
    value = short_value + addend;
    if (value != static_cast<int32_t>(value)) {
      return "a variable of the wheel is too far away for a 32-bit reference. Remove -mcmodel from your flags";
    }
  } else {
    memcpy(&value, address, size);
    value += addend;
  }
  return write_memory(library, address, &value, size) ? nullptr : kWriteError;
}

// Returns an error message, or null.
const char* apply_fixup(const forge_fixup& fixup) {
  const dl_phdr_info library = forge_find_library(fixup.library_name);
  const dl_phdr_info source = forge_find_library(fixup.source_library_name);
  if (!library.dlpi_phnum || !source.dlpi_phnum) return "a library that shares a variable with the overlay is missing";
  char* address = reinterpret_cast<char*>(library.dlpi_addr) + fixup.offset;
  char* source_address = reinterpret_cast<char*>(source.dlpi_addr) + fixup.source_offset;
  bool is_written = true;
  switch (fixup.kind) {
    case FORGE_ADD_OFFSET:
      return add_to_field(library, address, fixup.size, source_address - overlay_load_address);
    case FORGE_SET_TLS_MODULE:
      is_written = write_memory(library, address, &source.dlpi_tls_modid, fixup.size);
      break;
    case FORGE_COPY_BYTES:
      // Most values are unchanged, and their pages then stay shared with other processes.
      if (memcmp(address, source_address, fixup.size) != 0) {
        is_written = write_memory(library, address, source_address, fixup.size);
      }
      break;
    default:
      is_written = write_memory(library, address, nullptr, fixup.size);
  }
  return is_written ? nullptr : kWriteError;
}

__attribute__((constructor)) void apply_all_patches() {
  overlay_load_address = forge_get_load_address(kOverlayLibrary);
  error_message = nullptr;
  for (const forge_patch* patch = forge_patches; patch->kind != FORGE_END_OF_PATCHES; ++patch) {
    if (!apply_patch(*patch)) error_message = kWriteError;
  }
  for (const forge_fixup* fixup = forge_fixups; fixup->kind != FORGE_END_OF_FIXUPS; ++fixup) {
    if (const char* fixup_error = apply_fixup(*fixup)) error_message = fixup_error;
  }
}

} // namespace

void forge_run_new_initializer(unsigned long overlay_offset) {
  --pending_initializer_count;
  if (overlay_offset) reinterpret_cast<Function>(overlay_load_address + overlay_offset)();
}

void forge_run_filtered_initializer(Function initializer, const char* const* operators, int kernel_count) {
  --pending_initializer_count;
  skipped_operators = operators;
  pending_skip_count = kernel_count;
  initializer();
  skipped_operators = nullptr;
  if (pending_skip_count) error_message = "the registrations of the wheel's old kernels could not be intercepted";
}

int forge_skip_registration(const char* operator_name) {
  for (const char* const* name = skipped_operators; name && *name; ++name) {
    if (strcmp(*name, operator_name) == 0) {
      --pending_skip_count;
      return 1;
    }
  }
  return 0;
}

void forge_throw_error(const char* message) { throw std::runtime_error(message); }

// sitecustomize.py calls this after loading. Returns null if every patch took effect.
extern "C" const char* forge_get_overlay_error() {
  if (error_message) return error_message;
  if (pending_initializer_count) return "the wheel's static initializers ran before they were patched";
  return nullptr;
}

/* The interface between start.cpp and the C files that link/generated_c.py writes for each overlay. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <link.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

enum forge_patch_kind {
  FORGE_END_OF_PATCHES,
  FORGE_REDIRECT_FUNCTION,   /* Overwrite a function's entry point with a jump. */
  FORGE_REPLACE_INITIALIZER, /* The same for a static initializer. */
  FORGE_REPLACE_POINTER,     /* Overwrite a non-null function pointer. */
  FORGE_FILTER_INITIALIZER,  /* Overwrite an entry of .init_array, so that the initializer itself stays callable. */
};

struct forge_patch {
  enum forge_patch_kind kind;
  const char* library_name;
  unsigned long offset;         /* The location to patch, relative to the load address of `library_name`. */
  unsigned long overlay_offset; /* The replacement function in libforge_overlay.so, or 0. */
  void (*thunk)(void);          /* If not null, the patch leads here instead of directly to the replacement. */
};

/* The last element has the kind FORGE_END_OF_PATCHES. */
extern const struct forge_patch forge_patches[];

enum forge_fixup_kind {
  FORGE_END_OF_FIXUPS,
  FORGE_ADD_OFFSET,     /* Add `source_offset`, and the distance from the overlay's load address to the source's. */
  FORGE_SET_TLS_MODULE, /* Store the source library's module ID, which selects its block of thread-local variables. */
  FORGE_COPY_BYTES,
  FORGE_CLEAR_BYTES,
};

/* One write that makes the overlay and the wheel share a variable. link/fixups.py creates these. */
struct forge_fixup {
  enum forge_fixup_kind kind;
  const char* library_name;
  unsigned long offset; /* The destination, relative to the load address of `library_name`. */
  unsigned long size;
  const char* source_library_name;
  long source_offset;
};

/* They are applied in order. The last element has the kind FORGE_END_OF_FIXUPS. */
extern const struct forge_fixup forge_fixups[];

/* Each thunk calls one of these three functions. */
void forge_run_new_initializer(unsigned long overlay_offset);
/* Run the wheel's `initializer`, and skip its `kernel_count` registrations for the null-terminated `operators`. */
void forge_run_filtered_initializer(void (*initializer)(void), const char* const* operators, int kernel_count);
void forge_throw_error(const char* message);

/* If the running initializer must not register a kernel for `operator_name`, count that and return 1. */
int forge_skip_registration(const char* operator_name);

struct forge_library_query {
  const char* file_name;
  struct dl_phdr_info result;
};

static int forge_match_library(struct dl_phdr_info* library, size_t size, void* data) {
  struct forge_library_query* query = (struct forge_library_query*)data;
  const char* slash = strrchr(library->dlpi_name, '/');
  (void)size;
  if (!slash || strcmp(slash + 1, query->file_name) != 0) return 0;
  query->result.dlpi_addr = library->dlpi_addr;
  query->result.dlpi_phdr = library->dlpi_phdr;
  query->result.dlpi_phnum = library->dlpi_phnum;
  query->result.dlpi_tls_modid = library->dlpi_tls_modid;
  return 1;
}

/* Return the load address, program headers and TLS module of a library. All fields are zero if it is not loaded. */
static struct dl_phdr_info forge_find_library(const char* file_name) {
  struct forge_library_query query = {file_name, {0}};
  dl_iterate_phdr(forge_match_library, &query);
  return query.result;
}

static char* forge_get_load_address(const char* file_name) { return (char*)forge_find_library(file_name).dlpi_addr; }

#ifdef __cplusplus
}
#endif

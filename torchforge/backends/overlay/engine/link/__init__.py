"""Makes a process run the newly compiled objects in place of the wheel's, without modifying the wheel's files.

The problem
-----------
The wheel's libraries are already linked, and still contain the old object of each edited source. Loading a library
with the new objects first is not enough. The dynamic loader resolves only exported symbols by name, whereas most calls
inside a library go directly to hidden functions, and the old objects' static initializers would still register the old
kernels. However, the wheel is not stripped: its `.symtab` has the address of every hidden and local symbol, grouped by
object under STT_FILE symbols. That is enough to patch the old code in memory.

A *unit* is one source in one CPU variant for one library. A *slice* is the changed part of a generated source, which is
compiled without the rest. The slices of one library are compiled as a single object, called a *bundle*.

Step 1: bind (`binder`)
-----------------------
The symbols of each new object are compared with the wheel's. The result is a `Binding`, which closes each path to the
old code:

- **Functions.** The entry point of the old function is overwritten with a jump to the new one. If an edit removed the
  function, the jump goes to a stub that throws an exception.
- **Exported variables** are interposed. The overlay precedes the wheel in the global lookup scope, so the wheel's GOT
  entries resolve to the new definition.
- **Hidden variables** can be neither interposed nor patched, so all sources that use one are compiled too.
- **Inline variables**, static members of templates and static variables of inline functions have too many users for
  that. If they are hidden, the overlay's code uses the wheel's storage (`shared_variables`, `fixups`).
- **Static initializers.** The old initializer jumps to the new one, which therefore runs at the old position in the
  initialization order. A slice replaces only part of an object, so there the old initializer still runs, but the kernel
  registrations that the slice replaces are skipped.
- **Constructor and destructor functions.** The wheel's entries in `.init_array` and `.fini_array` are disabled, and the
  overlay's own entries run instead.
- **Dispatch slots** hold a CPU kernel's function pointer for each variant. The slot of a variant that was not compiled
  is pointed at a stub that throws an exception.

In the other direction, new code may refer to the wheel's hidden symbols. Each becomes an import by address. An edit
for which none of this works is refused. The objects of all libraries are linked together, so `library_scopes` keeps
their hidden symbols apart.

Step 2: link (`linker`, with C code from `generated_c`)
-------------------------------------------------------
- `libforge_imports.so` defines each imported symbol as an IFUNC, whose resolver returns its address in the wheel.
- `libforge_overlay.so` has the new objects. It depends on the imports and on the wheel's libraries.
- `libforge_start.so` has the patches and fixups, and `support/start.cpp` to apply them. It depends on the overlay.

Step 3: load (`support/sitecustomize.py`; `load_check` tries it during the build)
---------------------------------------------------------------------------------
Just before Python imports `torch._C`, the import hook opens `libforge_start.so` with RTLD_GLOBAL. The dynamic loader
maps and relocates it with all of its dependencies, the overlay before the wheel's libraries. Because it was linked with
`-z initfirst`, its constructor runs before any initializer of the wheel, and applies the patches to the process's
copy-on-write pages. The hook then verifies the patches and the interposed symbols, and fails the import otherwise.

An extension that was built against another layout of the edited headers is refused when it is loaded. `layout_changes`
finds what changed, and `extension_guard` prepares the check.

The other modules read the inputs: `library` indexes a library of the wheel, `object_file` reads a new object,
`wheel_objects` finds the old object that it replaces, and `mangling` parses C++ symbol names.
"""

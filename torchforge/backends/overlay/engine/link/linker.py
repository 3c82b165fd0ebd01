"""Links the three libraries of an overlay. The package docstring describes them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.backends.overlay.engine.analysis.changes import format_path_list
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.link.binding import Binding, Patch, PatchKind, WheelAddress
from torchforge.backends.overlay.engine.link.fixups import create_fixups, get_tls_blocks
from torchforge.backends.overlay.engine.link.generated_c import (
    ResolvedPatch,
    render_fixup_table,
    render_imports,
    render_patch_table,
    render_tls_blocks,
    render_version_script,
)
from torchforge.backends.overlay.engine.link.library import open_elf
from torchforge.backends.overlay.engine.link.library_scopes import prepare_link_inputs
from torchforge.backends.overlay.engine.link.mangling import (
    demangle_symbol,
    get_identifier,
    is_constructor_or_destructor,
)
from torchforge.backends.overlay.engine.link.placeholders import render_placeholders
from torchforge.backends.overlay.engine.link.runtime_symbols import UNDEFINED_SYMBOL_ERROR
from torchforge.backends.overlay.engine.stages.compile import START_OBJECT
from torchforge.common.errors import Finding, ForgeError
from torchforge.runtime import elf
from torchforge.runtime.files import read_text_or_empty, write_if_changed
from torchforge.tools.process import ProcessResult, run_captured

IMPORTS_LIBRARY = "libforge_imports.so"
OVERLAY_LIBRARY = "libforge_overlay.so"
START_LIBRARY = "libforge_start.so"
_LINK_TIMEOUT_SECONDS = 1800
_MAX_EVIDENCE_LINES = 8
_MAX_EVIDENCE_LINE_LENGTH = 300


def link_libraries(plan: CompilePlan, binding: Binding, environment: Mapping[str, str]) -> list[Path]:
    """Link the libraries and return their paths. The last one is the one to open; the others are its dependencies."""
    linker = _Linker(plan, binding, environment)
    names = [OVERLAY_LIBRARY, START_LIBRARY]
    if binding.imports:
        linker.link_imports_library()
        names.insert(0, IMPORTS_LIBRARY)
    linker.link_overlay_library()
    linker.link_start_library()
    return [plan.config.work_directory / name for name in names]


class _Linker:
    def __init__(self, plan: CompilePlan, binding: Binding, environment: Mapping[str, str]) -> None:
        self._plan = plan
        self._config = plan.config
        self._binding = binding
        self._environment = environment
        self._directory = plan.config.work_directory

    def link_imports_library(self) -> None:
        source = self._directory / "imports.c"
        library = self._directory / IMPORTS_LIBRARY
        text = render_imports(self._plan.context.libraries, self._binding.imports)
        if read_text_or_empty(source) == text and library.exists():
            return
        # If the link is interrupted, the old library must not be taken for the output of the new source.
        library.unlink(missing_ok=True)
        write_if_changed(source, text)
        _check_link_result(
            IMPORTS_LIBRARY, self._run_linker(IMPORTS_LIBRARY, ["-x", "c", "-w", source.name, "-Wl,-z,now"])
        )

    def link_overlay_library(self) -> None:
        libraries = self._plan.context.libraries
        units = list(self._binding.initializers_by_unit)
        library_names = sorted({unit.library for unit in units})
        write_if_changed(self._directory / "exports.map", render_version_script(self._binding.exports))
        arguments = prepare_link_inputs(self._config, self._binding)
        placeholders = render_placeholders(self._binding)
        if placeholders:
            write_if_changed(self._directory / "placeholders.s", placeholders)
            arguments.append("placeholders.s")
        if self._binding.shared_variables:
            arguments += self._prepare_shared_variable_arguments()
        if self._binding.imports:
            arguments.append(IMPORTS_LIBRARY)
        arguments.append("-Wl,--version-script=exports.map")
        arguments += _get_dependency_arguments([libraries[name].file for name in library_names])
        # The interpreter provides Python's symbols at run time, so there only the load check can find undefined ones.
        if not any(libraries.uses_python(name) for name in library_names):
            arguments.append("-Wl,-z,defs")
        arguments += self._config.get_list("FORGE_SANITIZER_LINK_FLAGS")
        arguments += ["-Wl,--no-demangle", *self._config.get_arguments("CMAKE_SHARED_LINKER_FLAGS")]
        result = self._run_linker(OVERLAY_LIBRARY, arguments)
        if not result.ok:
            refusals = self._diagnose_undefined_symbols(result.output)
            if refusals:
                raise ForgeError.from_findings([*self._plan.findings, *refusals])
        _check_link_result(OVERLAY_LIBRARY, result)

    def link_start_library(self) -> None:
        overlay = open_elf(self._directory / OVERLAY_LIBRARY)
        symbols = overlay.read_symbols()
        text = render_patch_table(self._plan, self._resolve_patches(symbols), self._binding.kernel_registrar)
        text += render_fixup_table(create_fixups(self._plan, self._binding, overlay, symbols))
        write_if_changed(self._directory / "patches.c", text)
        arguments = ["-fexceptions", "-x", "c", "patches.c", "-x", "none", START_OBJECT, "-Wl,-z,initfirst", "-ldl"]
        arguments += ["-Wl,--no-as-needed", OVERLAY_LIBRARY]
        _check_link_result(START_LIBRARY, self._run_linker(START_LIBRARY, arguments))

    def _prepare_shared_variable_arguments(self) -> list[str]:
        """Return the arguments that keep the locations of references, and that add the wheel's thread-local blocks."""
        arguments = ["-Wl,--emit-relocs"]
        tls_blocks = get_tls_blocks(self._plan, self._binding)
        if tls_blocks:
            write_if_changed(self._directory / "tls_blocks.c", render_tls_blocks(tls_blocks))
            arguments += ["-x", "c", "tls_blocks.c", "-x", "none", *(f"-Wl,-u,{block.symbol}" for block in tls_blocks)]
        return arguments

    def _resolve_patches(self, overlay_symbols: Sequence[elf.Symbol]) -> list[ResolvedPatch]:
        """Look up each patch's `overlay_symbol` in the linked overlay, and keep one patch for each location."""
        function_offsets: dict[str, list[int]] = {}
        for symbol in overlay_symbols:
            if symbol.kind == elf.STT_FUNC and symbol.is_defined:
                function_offsets.setdefault(symbol.name, []).append(symbol.address)
        resolved_patches: dict[WheelAddress, ResolvedPatch] = {}
        for patch in self._binding.patches:
            overlay_offset = self._get_overlay_offset(patch, function_offsets)
            first_patch = resolved_patches.setdefault(patch.location, ResolvedPatch(patch, overlay_offset))
            if first_patch.overlay_offset != overlay_offset:
                self._check_merged_function(patch)
        return list(resolved_patches.values())

    def _get_overlay_offset(self, patch: Patch, function_offsets: Mapping[str, list[int]]) -> int:
        if not patch.overlay_symbol:
            return 0
        offsets = function_offsets[patch.overlay_symbol]
        if patch.kind == PatchKind.REDIRECT_FUNCTION:
            return offsets[-1]
        # Sources with the same file name have initializers with the same name, which `.symtab` lists in link order.
        units = [unit for unit, names in self._binding.initializers_by_unit.items() if patch.overlay_symbol in names]
        return offsets[units.index(patch.unit)]

    def _check_merged_function(self, patch: Patch) -> None:
        """Raise ForgeError unless `patch` can be omitted, when its location already jumps to another function.

        This happens if the wheel's compiler merged functions with identical code, and they differ in the overlay.
        """
        # An interposed function is still resolved by name. Merged variants of a constructor are equivalent.
        if patch.overlay_symbol in self._binding.interposed or is_constructor_or_destructor(patch.overlay_symbol):
            return
        name = demangle_symbol(patch.overlay_symbol) or f"the function at {patch.location.offset:#x}"
        refusal = self._plan.create_refusal(patch.unit.path, f"the wheel merged {name} with another function")
        raise ForgeError.from_findings([*self._plan.findings, refusal])

    def _diagnose_undefined_symbols(self, linker_output: str) -> list[Finding]:
        symbols_by_source: dict[str, list[str]] = {}
        for name in dict.fromkeys(UNDEFINED_SYMBOL_ERROR.findall(linker_output)):
            if name in self._binding.undefined:
                source = self._find_referring_source(name)
                symbols_by_source.setdefault(source, []).append(f"{demangle_symbol(name)} ({name})")
        reason = "it needs symbols that neither the wheel nor your edits define"
        return [
            self._plan.create_refusal(path, reason, format_path_list(names))
            for path, names in symbols_by_source.items()
        ]

    def _find_referring_source(self, symbol_name: str) -> str:
        unit = self._binding.undefined[symbol_name]
        if unit.bundle_primary:
            for path in self._plan.get_object_sources(unit):
                if get_identifier(symbol_name) in self._plan.slices[path].text:
                    return path
        return unit.path

    def _run_linker(self, library_name: str, arguments: Sequence[str]) -> ProcessResult:
        """Link to a temporary file and rename it, so that a process that has the old library mapped keeps running."""
        temporary_name = f"{library_name}.partial"
        command = [self._config.get_value("CMAKE_CXX_COMPILER"), "-shared", "-fPIC"]
        command += [*self._config.get_list("FORGE_LINKER_FLAGS"), *arguments]
        command += [f"-Wl,-soname,{library_name}", "-Wl,-rpath,$ORIGIN", "-o", temporary_name]
        environment = {**self._environment, "LC_ALL": "C"}
        result = run_captured(command, cwd=self._directory, env=environment, timeout=_LINK_TIMEOUT_SECONDS)
        if result.ok:
            os.replace(self._directory / temporary_name, self._directory / library_name)
        return result


def _get_dependency_arguments(patched_libraries: list[elf.ElfFile]) -> list[str]:
    """Return the arguments that link against `patched_libraries`, and against their dependencies where needed."""
    dependencies = list(dict.fromkeys(path for file in patched_libraries for path in file.find_bundled_libraries()))
    # A patched library must be loaded with the overlay even if the overlay uses none of its symbols.
    arguments = ["-Wl,--no-as-needed", *(str(file.path) for file in patched_libraries)]
    arguments += ["-Wl,--as-needed", *map(str, dependencies)]
    for directory in dict.fromkeys(path.parent for path in (patched_libraries[0].path, *dependencies)):
        arguments += ["-Xlinker", "-rpath", "-Xlinker", str(directory)]
    return arguments


def _check_link_result(library_name: str, result: ProcessResult) -> None:
    if not result.ok:
        lines = [line[:_MAX_EVIDENCE_LINE_LENGTH] for line in result.output.splitlines()[:_MAX_EVIDENCE_LINES]]
        raise ForgeError(
            "overlay-link-failed",
            f"Linking the overlay's {library_name} failed with exit status {result.status}.",
            evidence="\n".join(lines),
            fix="Fix the error that the linker reports, then build again.",
        )

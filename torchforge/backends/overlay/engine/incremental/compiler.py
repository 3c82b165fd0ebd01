"""The process that compiles one edited source: in part, whole over its preamble, or with the ordinary command.

The working directory is the overlay's work directory.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine.incremental import function_bodies
from torchforge.backends.overlay.engine.incremental.line_table import read_source_lines
from torchforge.backends.overlay.engine.incremental.relocatable import UnsupportedObjectError, parse_object
from torchforge.backends.overlay.engine.incremental.section_graph import SectionGraph
from torchforge.backends.overlay.engine.incremental.splice import splice_objects
from torchforge.backends.overlay.engine.incremental.stale_code import find_stale_code
from torchforge.backends.overlay.engine.incremental.state import IncrementalState, Reference
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_checksum, compute_json_digest
from torchforge.runtime.files import (
    get_file_signature,
    read_bytes_or_empty,
    remove_files,
    write_atomically,
    write_depfile,
)
from torchforge.runtime.launcher.invocation import (
    get_option_value,
    open_anonymous_file,
    read_dependencies,
    remove_options,
    run_command,
)
from torchforge.runtime.launcher.pch.include_tree import get_ctime_ns
from torchforge.runtime.locks import acquire_lock

_MAX_SELECTED_FRACTION = 0.6
"""If more of the bodies' text has to be compiled, a whole compile costs little more, and renews the reference."""
_VIRTUAL_FILE_SUFFIX = ".preamble.h"
_FILE_SYSTEM_OVERLAY = "file-system.json"
_TIMESTAMP_TOLERANCE_NS = 20_000_000
_SOURCE_ERROR = re.compile(rb":\d+:\d+: (?:\x1b\[[\d;]*m)*(?:fatal )?error: ")
_STUB_WARNINGS = (
    *("unused-function", "unused-member-function", "unused-template", "unneeded-internal-declaration"),
    *("unused-parameter", "unused-private-field", "unused-const-variable", "unused-label", "missing-noreturn"),
)


class _CompilerResult(NamedTuple):
    exit_status: int
    diagnostics: bytes


def compile_source(context_key: str, launcher: list[str], command: list[str]) -> int:
    """Produce the object and the depfile of the Clang `command`, and return the exit status.

    `context_key` identifies the inputs other than the source that `command` and its depfile do not show.
    """
    return _SourceCompiler(context_key, launcher, command).compile_source()


def prepare_next_compile(object_path: str) -> None:
    """Precompile the preamble and index the reference of `object_path`, unless that has been done."""
    state = IncrementalState(Path(), object_path)
    reference = state.load_reference()
    if reference:
        _prepare_preamble(state, reference)
        _load_reference_graph(state, reference)


class _SourceCompiler:
    def __init__(self, context_key: str, launcher: list[str], command: list[str]) -> None:
        self._ordinary_command = [*launcher, *command]
        self._object_path = get_option_value(command, "-o")
        self._depfile = get_option_value(command, "-MF")
        self._source = get_option_value(command, "-c")
        self._flags = [flag for flag in remove_options(command, "-c", "-o", "-MT", "-MF") if flag != "-MD"]
        self._key = compute_json_digest([context_key, launcher, command])
        self._state = IncrementalState(Path(), self._object_path)
        self._start_time = time.time_ns()
        self._source_signature = get_file_signature(self._source)
        self._text = read_bytes_or_empty(self._source).decode("utf-8", "surrogateescape")

    def compile_source(self) -> int:
        try:
            exit_status = self._try_compile_over_preamble()
        except OSError as error:
            # For example, the disk can have space for an object but not for a precompiled header.
            self._state.record_method(f"ordinary: {error}")
            exit_status = None
        if exit_status is not None:
            return exit_status
        exit_status = run_command(self._ordinary_command)
        if exit_status == 0 and get_file_signature(self._source) == self._source_signature:
            self._save_reference(read_dependencies(self._depfile))
        return exit_status

    def _try_compile_over_preamble(self) -> int | None:
        """Return the exit status, or None if the ordinary command has to run."""
        self._state.record_method("ordinary")
        reference = self._state.load_reference()
        if reference is None or not self._has_same_headers(reference):
            return None
        if self._text == reference.text:
            write_atomically(self._object_path, reference.object_content)
            self._finish_compile("reference", list(reference.header_signatures))
            return 0
        precompiled_header = _prepare_preamble(self._state, reference)
        if precompiled_header is None:
            return None
        try:
            self._compile_in_part(reference, precompiled_header)
        except (UnsupportedObjectError, LookupError) as error:
            # A LookupError means that a table of an object refers to an entry that the splice does not keep.
            return self._compile_whole(reference, precompiled_header, str(error))
        return 0

    def _has_same_headers(self, reference: Reference) -> bool:
        return (
            reference.key == self._key
            and reference.preamble == function_bodies.get_preamble(self._text)
            and all(get_file_signature(path) == signature for path, signature in reference.header_signatures.items())
        )

    def _compile_in_part(self, reference: Reference, precompiled_header: Path) -> None:
        """Write the object and the depfile. Raise UnsupportedObjectError if the whole source has to be compiled."""
        # An omitted body could hide a warning, or leave a debugger with two descriptions of a variable.
        debug_flags = [flag for flag in self._flags if flag.startswith("-g")]
        if debug_flags != ["-g1"] or any(flag.startswith("-Werror") or flag == "-w" for flag in self._flags):
            raise UnsupportedObjectError("the flags have -Werror, -w or another debug level than -g1")
        old_layout = function_bodies.parse_layout(reference.text)
        layout = function_bodies.parse_layout(self._text)
        changes = old_layout and layout and function_bodies.compare_layouts(old_layout, layout)
        if not (old_layout and layout and changes):
            raise UnsupportedObjectError("the edit is not limited to separable function bodies")
        reference_graph = _load_reference_graph(self._state, reference)
        stale_code = find_stale_code(reference_graph, old_layout, changes)
        sizes = {index: body.end - body.start for index, body in enumerate(layout.bodies) if not body.is_template}
        if sum(sizes.get(index, 0) for index in stale_code.body_indexes) >= _MAX_SELECTED_FRACTION * sum(
            sizes.values()
        ):
            raise UnsupportedObjectError("the edit affects most of the source")

        text = function_bodies.render_partial_source(layout, stale_code.body_indexes, changes)
        partial_path = self._state.directory / "partial.o"
        options = [*function_bodies.GUARD_FLAGS, *(f"-Wno-{name}" for name in _STUB_WARNINGS)]
        result = self._run_over_preamble(text, precompiled_header, [*options, "-o", str(partial_path)])
        if result.exit_status != 0:
            raise UnsupportedObjectError("the partial source does not compile")
        partial_object = parse_object(partial_path.read_bytes())
        partial_graph = SectionGraph(partial_object, read_source_lines(partial_object))
        write_atomically(self._object_path, splice_objects(partial_graph, reference_graph, stale_code.sections))
        sys.stderr.buffer.write(result.diagnostics)
        method = f"partial: {len(stale_code.body_indexes)} of {len(layout.bodies)} bodies"
        self._finish_compile(method, list(reference.header_signatures))

    def _compile_whole(self, reference: Reference, precompiled_header: Path, reason: str) -> int | None:
        """Return 0, or None if the compile fails. The precompiled templates can cause errors of their own."""
        options = ["-MD", "-MF", self._depfile, "-o", self._object_path]
        result = self._run_over_preamble(self._text, precompiled_header, options)
        if result.exit_status != 0:
            if not _SOURCE_ERROR.search(result.diagnostics):
                remove_files(precompiled_header)
            return None
        sys.stderr.buffer.write(result.diagnostics)
        state_directory = str(self._state.directory)
        new_headers = [
            path for path in read_dependencies(self._depfile) if state_directory not in path and os.path.exists(path)
        ]
        # An `#include` below the preamble may have been removed, which only leaves a needless dependency.
        headers = list(dict.fromkeys([*reference.header_signatures, *new_headers]))
        self._finish_compile(f"whole: {reason}", headers)
        self._save_reference(headers, reference.preamble_key)
        return 0

    def _run_over_preamble(self, text: str, precompiled_header: Path, options: list[str]) -> _CompilerResult:
        """Compile `text` under the source's own name, so that `__FILE__` and relative includes are unchanged."""
        text_path = self._state.directory / "source.cpp"
        write_atomically(text_path, function_bodies.remove_preamble(text))
        command = [*self._flags, *_get_overlay_options(self._state), "-include-pch", str(precompiled_header), *options]
        command += ["-Xclang", "-remap-file", "-Xclang", f"{self._source};{text_path}"]
        return _run_compiler([*command, "-c", self._source])

    def _finish_compile(self, method: str, headers: list[str]) -> None:
        write_depfile(self._depfile, self._object_path, [self._source, *headers])
        self._state.record_method(method)

    def _save_reference(self, dependencies: list[str], preamble_key: str = "") -> None:
        """Make the new object the reference, unless a header may have been modified while it was compiled."""
        source = os.path.realpath(self._source)
        file_name = os.path.basename(source)
        headers = [path for path in dependencies if not (path.endswith(file_name) and os.path.realpath(path) == source)]
        # The order matters: the change times are read last, so they expose a modification during any earlier step.
        signatures = {path: get_file_signature(path) for path in headers}
        if any(get_ctime_ns(path) >= self._start_time - _TIMESTAMP_TOLERANCE_NS for path in headers):
            return
        preamble = function_bodies.get_preamble(self._text)
        reference = Reference(
            key=self._key,
            flags=self._flags,
            source=self._source,
            text=self._text,
            preamble=preamble,
            preamble_key=preamble_key or compute_json_digest([self._key, preamble, signatures]),
            header_signatures=signatures,
            object_content=read_bytes_or_empty(self._object_path),
        )
        self._state.save_reference(reference)


def _load_reference_graph(state: IncrementalState, reference: Reference) -> SectionGraph:
    file = parse_object(reference.object_content)
    key = compute_checksum(reference.object_content)
    lines = disk_cache.load_or_compute(state.directory / "lines", key, lambda: read_source_lines(file))
    return SectionGraph(file, lines)


def _prepare_preamble(state: IncrementalState, reference: Reference) -> Path | None:
    """Return the precompiled preamble, after creating it or waiting for it. Return None if it does not compile."""
    path = state.get_preamble_path(reference)
    failure_marker = path.with_suffix(".failed")
    with acquire_lock(state.directory / "lock"):
        if path.exists():
            return path
        if failure_marker.exists():
            return None
        state.evict_preambles()
        command = [*reference.flags, *_get_overlay_options(state), "-fpch-instantiate-templates", "-x", "c++-header"]
        result = _run_compiler([*command, "-c", str(_write_preamble_source(state, reference)), "-o", str(path)])
        if result.exit_status == 0:
            return path
        if _SOURCE_ERROR.search(result.diagnostics):
            write_atomically(failure_marker, result.diagnostics)
        return None


def _write_preamble_source(state: IncrementalState, reference: Reference) -> Path:
    """Write the preamble as a virtual file beside the source, where a quoted `#include` searches first.

    Return the path of a header that includes it.
    """
    virtual_path = reference.source + _VIRTUAL_FILE_SUFFIX
    content_path = state.directory.absolute() / "preamble.inc"
    line_directive = f"#line 1 {json.dumps(reference.source, ensure_ascii=False)}\n"
    write_atomically(content_path, function_bodies.STUB_DECLARATION + line_directive + reference.preamble)
    root = {"type": "file", "name": virtual_path, "external-contents": str(content_path)}
    overlay = {"version": 0, "use-external-names": False, "roots": [root]}
    write_atomically(state.directory / _FILE_SYSTEM_OVERLAY, json.dumps(overlay, ensure_ascii=False))
    header_path = state.directory / "preamble.h"
    write_atomically(header_path, f'#include "{virtual_path}"\n')
    return header_path


def _get_overlay_options(state: IncrementalState) -> list[str]:
    return ["-ivfsoverlay", str(state.directory / _FILE_SYSTEM_OVERLAY)]


def _run_compiler(command: list[str]) -> _CompilerResult:
    with open(open_anonymous_file(), "rb") as output:
        # After a crash the ordinary command runs, so a reproducer would be useless.
        exit_status = run_command([*command, "-fno-crash-diagnostics"], output.fileno())
        output.seek(0)
        return _CompilerResult(exit_status, output.read())

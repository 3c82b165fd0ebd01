"""Refuses to load an extension that was built against another layout of torch's types than the current one.

`link/extension_guard.py` copies this module, `elf.py` and `mangling.py` into a directory with the layout states, and
the import hook calls `install_check` only if a header's edit has changed a layout. It needs only the standard library.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

MARKER_PREFIX = "forge layout state "
WHEEL_STATE = "wheel"
"""The digest of the state without edits."""
USAGE_FILE_NAME = "marked-extension-loaded"
"""This file exists once an extension with a marker has been loaded."""

_DIRECTORY = Path(__file__).parent
_TRUSTED_VARIABLE = "FORGE_TRUSTED_EXTENSIONS"
_MARKER = re.compile(rf"{MARKER_PREFIX}(\w+) ([\w.-]+)")
_TORCH_SYMBOL = re.compile(r"_Z(?:T[VI])?N[rVK]*(?:2at|3c10|4c10d|5torch|6caffe2)\d")
_STABLE_SYMBOL_PREFIXES = ("aoti_torch_", "torch_")


class _OutdatedHeader(NamedTuple):
    path: str
    is_use_certain: bool


def install_check(site_packages: str, state_digest: str) -> None:
    """Check each library that this process loads from now on, by `import` or through ctypes."""
    # These import extension modules of the standard library, which would call the hook recursively.
    for name in ("elf", "mangling"):
        _import_sibling(name)
    check = _ExtensionCheck(Path(site_packages, "torch").resolve(), state_digest)

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        # The `import` event has a file name only for an extension module.
        if event == "import" and arguments[1]:
            check.verify_library(os.fsdecode(arguments[1]), ImportError)
        elif event == "ctypes.dlopen" and arguments[0]:
            check.verify_library(os.fsdecode(arguments[0]), OSError)

    sys.addaudithook(handle_audit_event)


class _ExtensionCheck:
    def __init__(self, package_directory: Path, state_digest: str) -> None:
        self._package_directory = package_directory
        self._state_digest = state_digest
        self._torch_libraries = {
            name for name in os.listdir(package_directory / "lib") if name.startswith(("libtorch", "libc10"))
        }

    def verify_library(self, name: str, error_type: type[Exception]) -> None:
        """Raise `error_type` if the library `name`, or one that it depends on, is outdated."""
        pending_paths = [Path(name)] if "/" in name else _search_library_path([name])
        for path in pending_paths:
            is_overlay = path.name.startswith("libforge_")
            if is_overlay or self._package_directory in path.resolve().parents:
                continue
            elf = _import_sibling("elf")
            try:
                file = elf.ElfFile(path, dynamic=True)
            except (OSError, elf.InvalidElfError):
                # The dynamic loader reports this.
                continue
            headers = list(self._iter_outdated_headers(file))
            if headers:
                raise error_type(_format_refusal(path, max(headers, key=lambda header: header.is_use_certain)))
            dependencies = [*file.find_bundled_libraries(), *_search_library_path(file.linkage.needed)]
            pending_paths += [dependency for dependency in dependencies if dependency not in pending_paths]

    def _iter_outdated_headers(self, file: Any) -> Iterator[_OutdatedHeader]:
        """Yield the headers whose changes since `file` was built can affect it."""
        if self._torch_libraries.isdisjoint(file.linkage.needed) and not _imports_torch_symbol(file):
            return
        markers = dict(_MARKER.findall(file.read_section(".comment").decode(errors="replace")))
        if markers:
            with suppress(OSError):
                (_DIRECTORY / USAGE_FILE_NAME).touch()
        current_state = _read_state(self._state_digest) or {}
        for digest in sorted(set(markers or [WHEEL_STATE]) - {self._state_digest}):
            old_state = _read_state(digest)
            if old_state is None:
                yield _OutdatedHeader(markers[digest], is_use_certain=True)
                continue
            for header in sorted({*old_state, *current_state}):
                old_change = old_state.get(header, {})
                change = current_state.get(header, {})
                if old_change.get("digest") == change.get("digest"):
                    continue
                if _uses_names(file, old_change.get("names", [])) or _uses_names(file, change.get("names", [])):
                    yield _OutdatedHeader(header, is_use_certain=True)
                elif (old_change.get("changes_data") or change.get("changes_data")) and _can_inline_types(file):
                    yield _OutdatedHeader(header, is_use_certain=False)


def _format_refusal(path: Path, header: _OutdatedHeader) -> str:
    reason = "uses declarations whose binary layout has changed since"
    alternative = ""
    if not header.is_use_certain:
        reason = "may have inlined a type or a constant that has changed since"
        alternative = f" If it does not include that header, even indirectly, add its path to {_TRUSTED_VARIABLE}."
    return (
        f"forge will not load the extension {path}: it was built against another version of {header.path}, and "
        f"{reason}. Rebuild the extension under `forge run` or `forge shell`, with the include directories of the "
        f"torch that is imported there.{alternative}"
    )


def _can_inline_types(file: Any) -> bool:
    """Return whether `file` must be assumed to depend on types that none of its symbols mentions."""
    path = file.path.resolve()
    for entry in filter(None, os.environ.get(_TRUSTED_VARIABLE, "").split(os.pathsep)):
        if Path(entry).resolve() in (path, *path.parents):
            return False
    # The stable C API passes only opaque handles.
    imported_names = [symbol.name for symbol in file.read_symbols() if not symbol.is_defined]
    return _imports_torch_symbol(file) or not any(name.startswith(_STABLE_SYMBOL_PREFIXES) for name in imported_names)


def _imports_torch_symbol(file: Any) -> bool:
    """Return whether `file` uses torch's C++ API. An extension that uses only the stable C API does not."""
    if not _TORCH_SYMBOL.search(file.read_raw_tables()[1].decode("latin-1")):
        return False
    return any(not symbol.is_defined and _TORCH_SYMBOL.match(symbol.name) for symbol in file.read_symbols())


def _uses_names(file: Any, names: list[list[str]] | None) -> bool:
    """Return whether a symbol of `file` has all identifiers of one of `names`. None stands for all of the C++ API."""
    if names is None:
        return _imports_torch_symbol(file)
    if not names:
        return False
    names_by_identifier: dict[str, list[list[str]]] = {}
    for name in names:
        names_by_identifier.setdefault(name[-1], []).append(name)
    find_identifiers = _import_sibling("mangling").find_identifiers
    # Unless it was stripped, the full symbol table also has the hidden copies of inline functions.
    for symbol in {*file.read_symbols(), *_import_sibling("elf").ElfFile(file.path).read_symbols()}:
        if not symbol.name.startswith("_Z"):
            if not symbol.is_defined and symbol.name in names_by_identifier:
                return True
            continue
        identifiers = find_identifiers(symbol.name)
        for identifier in identifiers.intersection(names_by_identifier):
            if any(map(identifiers.issuperset, names_by_identifier[identifier])):
                return True
    return False


def _read_state(digest: str) -> dict[str, Any] | None:
    """Return the fields of each header's `LayoutChange`, or None if this overlay has never had that state."""
    if digest == WHEEL_STATE:
        return {}
    try:
        state: dict[str, Any] = json.loads((_DIRECTORY / "states" / f"{digest}.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return state


def _search_library_path(names: Iterable[str]) -> list[Path]:
    directories = [directory for directory in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if directory]
    paths = []
    for name in names:
        candidates = [Path(name)] if "/" in name else [Path(directory, name) for directory in directories]
        paths += [path for path in candidates if os.path.exists(path)][:1]
    return paths


@cache
def _import_sibling(name: str) -> Any:
    spec = spec_from_file_location(f"_forge_{name}", _DIRECTORY / f"{name}.py")
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

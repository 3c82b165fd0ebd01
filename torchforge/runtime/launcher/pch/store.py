"""Create, find and evict precompiled headers. A PCH can be chained: it then adds headers to a parent PCH.

Each set of compiler flags has a directory. The name of a PCH, `DEPTH-PARENT-CHECKSUM.h`, is derived from all of its
inputs, so a PCH is never updated in place. Its files have that name and these suffixes:

    (none), .inc   the generated source
    .gch           the compiled header
    .macros        the HeaderScan of the headers that it adds
    .content       the PchContent of the entire chain
    .record        their signatures; written last, and its modification time is the time of the last use
    .prebuilt      marks that a source of the wheel includes the added headers with this content and in this order
    .failed        marks inputs that did not compile

The store is in the build directory, unless FORGE_PRECOMPILE_DIR names one that several checkouts share. A shared PCH
identifies its headers by content, and refers to them relative to the working directory of the compile that loads it.
"""

from __future__ import annotations

import os
import time
from functools import cached_property

from torchforge.runtime.digest import compute_checksum, compute_digest
from torchforge.runtime.disk_cache import load_entry, save_entry
from torchforge.runtime.files import (
    get_file_signature,
    get_mtime_ns,
    read_bytes_or_empty,
    remove_files,
    write_atomically,
)
from torchforge.runtime.launcher.invocation import STATE_DIRECTORY, capture_output, read_dependencies, remove_options
from torchforge.runtime.launcher.pch.include_tree import IncludeTree, get_ctime_ns, get_file_size
from torchforge.runtime.launcher.pch.macro_scan import HeaderScan, scan_headers
from torchforge.runtime.launcher.pch.preprocessed import PchContent

ASSERTION_MACRO_PREFIX = "TORCH_ASSERT_"
"""These macros only fail a compile that includes certain headers, which the dependency scan has already checked."""

# Clang makes the paths in a PCH absolute with $PWD, if that is a name of the working directory.
_WORKING_DIRECTORY_ALIAS = "/proc/self/cwd"
_PATH_OPTIONS = ("", "-I", "-isystem", "-iquote")
_MAX_TOTAL_BYTES = 4 * 2**30
# The content of the headers is compared instead of their times. A killed compiler would leave its temporary file.
_SHARED_CREATION_OPTIONS = ("-Xclang", "-fno-pch-timestamp", "-fno-temp-file")
_TIMESTAMP_TOLERANCE_NS = 20_000_000
_RETRY_DELAY_NS = 24 * 3600 * 10**9
"""A failure can be temporary, as with a full disk, and a shared store outlives `forge clean`."""
_FORMAT = 2
_FILE_SUFFIXES = (".record", ".gch", ".macros", ".content", ".prebuilt", ".inc", "")
_SIGNATURES_CACHE_KEY = "signatures"
_SCAN_CACHE_KEY = "header-scan"
_CONTENT_CACHE_KEY = "content"


class PrecompiledHeader:
    def __init__(self, path: str, parent: PrecompiledHeader | None, added_headers: frozenset[str]) -> None:
        self.path = path
        self.parent = parent
        self.added_headers = added_headers
        self.headers: frozenset[str] = added_headers
        """The headers of the entire chain."""
        self.chain: list[PrecompiledHeader] = [self]
        """The ancestors, starting with the root, and this PCH."""
        if parent is not None:
            self.headers = added_headers | parent.headers
            self.chain = [*parent.chain, self]

    @cached_property
    def scan(self) -> HeaderScan | None:
        """The scan of `added_headers`, or None if its file is missing or corrupt."""
        fields = load_entry(f"{self.path}.macros", _SCAN_CACHE_KEY)
        if fields is None:
            return None
        return HeaderScan(**fields)

    @cached_property
    def prebuilt_headers(self) -> frozenset[str]:
        """The headers of those PCHs in `chain` that have a `.prebuilt` file."""
        headers: frozenset[str] = frozenset() if self.parent is None else self.parent.prebuilt_headers
        return headers | self.added_headers if os.path.exists(f"{self.path}.prebuilt") else headers

    def load_content(self) -> PchContent:
        """Raise OSError if the content cannot be loaded."""
        fields = load_entry(f"{self.path}.content", _CONTENT_CACHE_KEY)
        if fields is None:
            raise OSError(f"{self.path}.content is missing or corrupt")
        return PchContent(**fields)

    def load_chain_scans(self) -> list[HeaderScan]:
        """Return the scan of each PCH in `chain`. Raise OSError if one cannot be loaded."""
        scans = []
        for pch in self.chain:
            if pch.scan is None:
                raise OSError(f"{pch.path}.macros is missing or corrupt")
            scans.append(pch.scan)
        return scans

    def mark_used(self) -> None:
        # A parent gets a later time than its child, so that it is evicted later.
        for pch in reversed(self.chain):
            os.utime(f"{pch.path}.record")


class PchStore:
    """The precompiled headers for one set of compiler flags."""

    def __init__(self, flags: list[str], is_clang: bool) -> None:
        """`flags` is the compiler and its options, without the source and the outputs."""
        self.is_clang = is_clang
        self.is_shared = is_clang and _create_shared_directory()
        self.root_directory = os.environ["FORGE_PRECOMPILE_DIR"] if self.is_shared else f"{STATE_DIRECTORY}/precompiled"
        self.flags = self.make_relocatable(flags)
        key_flags = flags
        if is_clang:
            # Clang accepts a PCH whose flags differ in these options, so more sources can share one.
            self.flags = [flag for flag in self.flags if not flag.startswith(f"-D{ASSERTION_MACRO_PREFIX}")]
            key_flags = [flag for flag in remove_options(self.flags, "-mllvm") if not _is_diagnostic_flag(flag)]
        name = _compute_name([_FORMAT, os.environ.get("FORGE_TOOLCHAIN", ""), *key_flags])
        self.directory = f"{self.root_directory}/{name}"
        os.makedirs(self.directory, exist_ok=True)

    def make_relocatable(self, arguments: list[str]) -> list[str]:
        """For a shared store, return `arguments` with each path in the checkout relative to the working directory."""
        if not self.is_shared:
            return arguments
        checkout = os.environ["FORGE_PRECOMPILE"]
        resolved_checkout = os.path.realpath(checkout)
        relocatable_arguments = []
        for argument in arguments:
            option, match, suffix = argument.partition(checkout)
            if match and option in _PATH_OPTIONS and suffix[:1] in ("", "/"):
                relocatable_arguments.append(option + os.path.relpath(resolved_checkout + suffix))
            elif not argument.startswith("-fdebug-prefix-map="):
                relocatable_arguments.append(argument)
        return relocatable_arguments

    def get_signature(self, path: str) -> str:
        """Return a string that is equal for two versions of the header `path` only if they can share a PCH."""
        return compute_digest(read_bytes_or_empty(path)) if self.is_shared else get_file_signature(path)

    def get_lock_path(self, parent: PrecompiledHeader | None) -> str:
        """Return the lock that a process holds while it creates a child of `parent`."""
        return f"{self.directory if parent is None else parent.path}.lock"

    def find_candidates(self, includes: IncludeTree) -> list[PrecompiledHeader]:
        """Return the up-to-date PCHs that contain only headers in `includes`, the largest first."""
        candidates_by_checksum: dict[str, PrecompiledHeader] = {}
        # A name starts with the depth, so a parent is visited before its children.
        for record_name in sorted(name for name in os.listdir(self.directory) if name.endswith(".record")):
            depth, parent_checksum, checksum = record_name.partition(".")[0].split("-")
            parent = candidates_by_checksum.get(parent_checksum)
            if depth != "0" and parent is None:
                continue
            path = f"{self.directory}/{record_name.removesuffix('.record')}"
            signatures = load_entry(f"{path}.record", _SIGNATURES_CACHE_KEY)
            is_up_to_date = signatures is not None and signatures.items() <= includes.signatures.items()
            if is_up_to_date and os.path.exists(f"{path}.gch"):
                candidates_by_checksum[checksum] = PrecompiledHeader(path, parent, frozenset(signatures))
        return sorted(candidates_by_checksum.values(), key=lambda pch: -includes.get_weighted_size(pch.headers))

    def find_prebuilt_headers(self, includes: IncludeTree) -> frozenset[str]:
        """Return the headers in `includes` that have the same content in some PCH with a `.prebuilt` file."""
        headers: set[str] = set()
        for name in os.listdir(self.directory):
            if name.endswith(".prebuilt"):
                record_path = f"{self.directory}/{name.removesuffix('.prebuilt')}.record"
                signatures = load_entry(record_path, _SIGNATURES_CACHE_KEY) or {}
                headers.update(path for path, _ in signatures.items() & includes.signatures.items())
        return frozenset(headers)

    def get_include_options(self, pch: PrecompiledHeader) -> list[str]:
        """Return the compiler options that load `pch`."""
        if not self.is_clang:
            return ["-include", pch.path]
        # After a crash the original command runs, so the large reproducers that Clang writes to /tmp are useless.
        options = ["-include-pch", f"{pch.path}.gch", "-fno-crash-diagnostics"]
        if self.is_shared:
            options.append(f"-ffile-prefix-map={_WORKING_DIRECTORY_ALIAS}/=")
        return options

    def restore_paths(self, output: bytes) -> bytes:
        """Return the compiler's `output` with the paths from a shared PCH relative to the working directory."""
        return output.replace(f"{_WORKING_DIRECTORY_ALIAS}/".encode(), b"")

    def preprocess_pch(
        self, parent: PrecompiledHeader | None, headers: frozenset[str], includes: IncludeTree
    ) -> PchContent | None:
        """Return the content of the PCH that `create_pch` would create, or None if it would fail."""
        include_names = includes.get_include_names(headers, self.flags)
        path = self._get_pch_path(parent, include_names, [includes.signatures[header] for header in sorted(headers)])
        has_failed = time.time_ns() - get_mtime_ns(f"{path}.failed") < _RETRY_DELAY_NS
        if not include_names or has_failed or os.path.exists(f"{path}.record"):
            return None
        self._write_source(path, parent, include_names)
        # Only Clang's PCH omits the includes of its parent.
        chain = parent.chain if parent is not None and self.is_clang else []
        source = f"{path}.chain"
        names = [os.path.basename(member_path) for member_path in (*(member.path for member in chain), path)]
        write_atomically(source, "".join(f'#include "{name}"\n' for name in names).encode())
        try:
            output = capture_output([*self.flags, "-w", "-E", "-dD", "-x", "c++", source])
        finally:
            remove_files(source, path, f"{path}.inc")
        return None if output is None else PchContent.from_output(output)

    def create_pch(
        self,
        parent: PrecompiledHeader | None,
        headers: frozenset[str],
        includes: IncludeTree,
        content: PchContent,
        *,
        is_prebuilt: bool,
    ) -> PrecompiledHeader | None:
        """Precompile those `headers` of `includes` that can be included directly, chained to `parent`.

        `content` is the result of `preprocess_pch`. Return None if they do not compile in isolation.
        """
        include_names = includes.get_include_names(headers, self.flags)
        path = self._get_pch_path(parent, include_names, [includes.signatures[header] for header in sorted(headers)])
        _evict_least_recently_used(self.root_directory)

        start_time = time.time_ns()
        temporary_output = f"{path}.partial"
        depfile = f"{path}.d"
        self._write_source(path, parent, include_names)
        command = [*self.flags, *self._get_creation_options(parent), "-MD", "-MF", depfile, "-c"]
        if self.is_shared:
            command = ["env", f"PWD={_WORKING_DIRECTORY_ALIAS}", *command, *_SHARED_CREATION_OPTIONS]
        try:
            if capture_output([*command, "-x", "c++-header", path, "-o", temporary_output]) is not None:
                write_atomically(depfile, self.restore_paths(read_bytes_or_empty(depfile)))
                added_headers = frozenset(
                    dependency for dependency in read_dependencies(depfile) if f"{self.directory}/" not in dependency
                )
                if parent is not None:
                    added_headers -= parent.headers
                # The order matters: the change times are read last, so they expose an edit during any earlier step.
                scan = scan_headers(added_headers)
                signatures = {header: self.get_signature(header) for header in added_headers}
                if any(get_ctime_ns(header) >= start_time - _TIMESTAMP_TOLERANCE_NS for header in added_headers):
                    return None
                if signatures and signatures.items() <= includes.signatures.items():
                    save_entry(f"{path}.macros", _SCAN_CACHE_KEY, vars(scan))
                    save_entry(f"{path}.content", _CONTENT_CACHE_KEY, vars(content))
                    if is_prebuilt:
                        write_atomically(f"{path}.prebuilt", b"")
                    os.replace(temporary_output, f"{path}.gch")
                    save_entry(f"{path}.record", _SIGNATURES_CACHE_KEY, signatures)
                    return PrecompiledHeader(path, parent, added_headers)
            if all(self.get_signature(header) == includes.signatures[header] for header in headers):
                write_atomically(f"{path}.failed", b"")
            return None
        finally:
            remove_files(temporary_output, depfile)

    def _get_pch_path(self, parent: PrecompiledHeader | None, include_names: list[str], signatures: list[str]) -> str:
        depth_and_parent = "0-0"
        if parent is not None:
            parent_checksum = parent.path.removesuffix(".h").rpartition("-")[2]
            depth_and_parent = f"{len(parent.chain)}-{parent_checksum}"
        return f"{self.directory}/{depth_and_parent}-{_compute_name([depth_and_parent, include_names, signatures])}.h"

    def _get_creation_options(self, parent: PrecompiledHeader | None) -> list[str]:
        options = []
        if self.is_clang:
            options.append("-fpch-instantiate-templates")
            if parent is not None:
                options += self.get_include_options(parent)
        return options

    def _write_source(self, path: str, parent: PrecompiledHeader | None, include_names: list[str]) -> None:
        directives = os.fsencode("".join(f"#include <{name}>\n" for name in include_names))
        if self.is_clang:
            if parent is not None:
                # Clang loses a parent's macro when this PCH declares the same name, unless it also sets the macro.
                ambiguous_macros = {name for scan in parent.load_chain_scans() for name in scan.ambiguous_macros}
                for name in sorted(ambiguous_macros):
                    directives += b'#pragma push_macro("%s")\n#pragma pop_macro("%s")\n' % (name, name)
            write_atomically(path, directives)
            return
        # GCC cannot chain PCHs, so the parent's includes are repeated. It also discards `#pragma GCC diagnostic` in a
        # PCH, so the includes are in a system header, which suppresses the warnings.
        preamble = b"#pragma GCC system_header\n"
        if parent is not None:
            preamble = read_bytes_or_empty(f"{parent.path}.inc")
        write_atomically(f"{path}.inc", preamble + directives)
        write_atomically(path, f'#include "{os.path.basename(path)}.inc"\n'.encode())


def _create_shared_directory() -> bool:
    """Create the directory FORGE_PRECOMPILE_DIR, and return whether it is set and writable."""
    directory = os.environ.get("FORGE_PRECOMPILE_DIR", "")
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK)


def _is_diagnostic_flag(flag: str) -> bool:
    """Return whether `flag` affects only warnings.

    `-Wp,` forwards an option to the preprocessor, and `-W[no-]deprecated` controls the macro `__DEPRECATED`.
    """
    return flag.startswith("-W") and "," not in flag and flag not in ("-Wdeprecated", "-Wno-deprecated")


def _compute_name(key: object) -> str:
    return compute_checksum(repr(key).encode())


def _evict_least_recently_used(root_directory: str) -> None:
    """Delete PCHs, for any flags, until their total size is at most _MAX_TOTAL_BYTES."""
    paths = []
    for entry in os.scandir(root_directory):
        if entry.is_dir():
            names = [name.removesuffix(".gch") for name in os.listdir(entry.path) if name.endswith(".gch")]
            paths += [f"{entry.path}/{name}" for name in names]
    total_bytes = 0
    for path in sorted(paths, key=lambda path: -get_mtime_ns(f"{path}.record")):
        total_bytes += get_file_size(f"{path}.gch")
        if total_bytes > _MAX_TOTAL_BYTES:
            remove_files(*(path + suffix for suffix in _FILE_SUFFIXES))

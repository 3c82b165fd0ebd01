"""Inspects an installation of any library in the catalog, `common/libraries.py`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.libraries import LIBRARY_SPECS, LibrarySpec
from torchforge.common.versions import Version, parse_version
from torchforge.discovery import layout
from torchforge.discovery.binaries import BinaryInfo, read_binary_info
from torchforge.discovery.search_paths import SearchLocation


@dataclass(frozen=True)
class Library:
    """An installation of a library, which may be incomplete."""

    name: str
    root: Path
    origin: str
    include_dir: Path | None
    files: Mapping[str, Path]
    """The file of each component. All are in one directory."""
    version: Version
    """The version in the headers."""
    binary_version: Version = ()
    """The version in the main library file, which may be partial or empty."""
    binary: BinaryInfo | None = None
    cuda_version: Version = ()
    """The CUDA version that it was built with, which may be partial or empty."""
    cuda_evidence: str = ""

    @property
    def spec(self) -> LibrarySpec:
        return LIBRARY_SPECS[self.name]

    @property
    def main_file(self) -> Path:
        return self.files[self.spec.components[0]]

    def __str__(self) -> str:
        return f"{self.spec.title} at {self.root}"


def inspect_library(name: str, location: SearchLocation, processor: str, *, static: bool = False) -> Library | None:
    """Return the library `name` at `location`, or None if neither its header nor its main file is there."""
    spec = LIBRARY_SPECS[name]
    include_dir = _find_include_directory(spec, location, processor)
    version: Version = ()
    if include_dir:
        version = _read_header_version(spec, include_dir)
    major = version[0] if version else None
    files = _find_component_files(spec, location, processor, static, major)
    if include_dir is None and not files:
        return None
    library = Library(name, location.root, location.origin, include_dir, files, version)
    if not files:
        return library

    binary = read_binary_info(library.main_file)
    if binary:
        binary_version = _get_binary_version(name, library.main_file, binary)
        library = replace(library, binary=binary, binary_version=binary_version)
    if spec.is_part_of_toolkit:
        return library
    cuda_binary = _read_device_code_library(spec, library.main_file, major) or binary
    if cuda_binary is None:
        return library
    return replace(library, cuda_version=cuda_binary.cuda_version, cuda_evidence=cuda_binary.cuda_evidence)


def _find_include_directory(spec: LibrarySpec, location: SearchLocation, processor: str) -> Path | None:
    if location.include_dir:
        directories = [location.include_dir]
    else:
        directories = layout.list_include_directories(location.root, processor)
    header = layout.find_header(_add_subdirectories(directories, spec), spec.header)
    if header is None:
        return None
    return header.parent


def _find_component_files(
    spec: LibrarySpec, location: SearchLocation, processor: str, static: bool, major: int | None
) -> dict[str, Path]:
    """Return the main library and the other components in its directory, or {} if there is no main library."""
    if location.library_dir:
        directories = [location.library_dir]
    else:
        directories = layout.list_library_directories(location.root, processor)
    main_component, *other_components = spec.components + spec.optional_components
    main_file = layout.find_library(_add_subdirectories(directories, spec), main_component, static=static, major=major)
    if main_file is None:
        return {}
    files = {main_component: main_file}
    for component in other_components:
        file = layout.find_library([main_file.parent], component, static=static, major=major)
        if file:
            files[component] = file
    return files


def _add_subdirectories(directories: Iterable[Path], spec: LibrarySpec) -> list[Path]:
    return [directory / subdirectory for directory in directories for subdirectory in ("", *spec.subdirectories)]


def _read_header_version(spec: LibrarySpec, include_dir: Path) -> Version:
    headers = [include_dir / name for name in spec.version_headers]
    if spec.version_macros:
        return layout.read_header_version(headers, spec.version_macros)
    version_string = re.search(r'_VERSION\s+"[^"]*', read_text_if_readable(headers[0]))
    if version_string is None:
        return ()
    return parse_version(version_string[0])


def _read_device_code_library(spec: LibrarySpec, main_file: Path, major: int | None) -> BinaryInfo | None:
    """Return the separate device code library of version `major`, if there is one and it records a CUDA version."""
    if not spec.device_code_pattern:
        return None
    candidates = glob_sorted(main_file.resolve().parent, spec.device_code_pattern)
    matching_files = [file for file in candidates if f".so.{major}" in file.name]
    if not matching_files:
        return None
    binary = read_binary_info(matching_files[0])
    if binary is None or not binary.cuda_version:
        return None
    return binary


def _get_binary_version(name: str, main_file: Path, binary: BinaryInfo) -> Version:
    """Return the version that the library file records. Only NCCL and cuDNN record one."""
    if name != "cudnn":
        return binary.nccl_version
    # cuDNN's SONAME has the major version, and its real file name may have the rest.
    soname_version = parse_version(binary.soname.partition(".so")[2])
    file_version = parse_version(os.path.basename(os.path.realpath(main_file)).partition(".so")[2])
    if file_version[:1] == soname_version[:1]:
        return file_version[:3]
    return soname_version

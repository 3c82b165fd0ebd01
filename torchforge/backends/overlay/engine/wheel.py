"""An installed torch wheel, as its own files describe it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.link.library import WheelLibrary, open_elf
from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.runtime.digest import compute_digest

_DIGEST_LENGTH = 12
_ABI_FLAG = "-D_GLIBCXX_USE_CXX11_ABI"


@dataclass(frozen=True)
class Wheel:
    site_packages: Path
    version: str
    commit: str
    cuda_version: str
    """Empty for a wheel without CUDA."""
    record_file: Path
    """The installer's `RECORD`, which lists every file with its hash."""

    @property
    def package_directory(self) -> Path:
        return self.site_packages / torch_layout.PACKAGE

    @property
    def digest(self) -> str:
        return compute_digest(self.record_file.read_bytes(), _DIGEST_LENGTH)

    def list_files(self) -> list[str]:
        """Return the files of the wheel's Python packages, relative to site-packages and without bytecode."""
        paths = (row[0] for row in csv.reader(read_text_if_readable(self.record_file).splitlines()) if row)
        return [
            path
            for path in paths
            if path.partition("/")[0] in torch_layout.PYTHON_PACKAGES and not path.endswith(".pyc")
        ]

    def find_library(self, target: str) -> Path | None:
        """Return the file of the CMake `target`, or None if the wheel has none."""
        if not re.fullmatch(r"[\w-]+", target):
            return None
        for pattern in torch_layout.LIBRARY_FILES:
            matches = glob_sorted(self.site_packages, pattern.format(target))
            if matches:
                return matches[0]
        return None

    def get_library_path(self, target: str) -> Path:
        """Return the file of the CMake `target`, or its default path if the wheel has none."""
        return self.find_library(target) or _get_default_library_path(self.site_packages, target)

    def read_configured_macros(self) -> dict[str, str]:
        """Return the value of each macro in the shipped headers that CMake configured."""
        include_directory = self.package_directory / "include"
        return parse_configured_macros(
            read_text_if_readable(include_directory / name) for name in torch_layout.SHIPPED_CONFIGURED_HEADERS
        )

    def read_compiler_flags(self) -> list[str]:
        """Return the flags that affect code generation, out of those that `torch.__config__.show()` prints."""
        recorded_flags = open_elf(self.get_library_path(torch_layout.CPU)).find_string_containing(
            torch_layout.FLAGS_MARKER
        )
        if not recorded_flags:
            raise _create_unusable_error(self, "does not record the flags that it was compiled with")
        flags = [flag for flag in recorded_flags.split() if torch_layout.RETAINED_FLAG.match(flag)]
        if not any(flag.startswith(_ABI_FLAG) for flag in flags):
            flags.append(f"{_ABI_FLAG}=1")
        return flags

    def read_public_definitions(self) -> dict[str, list[str]]:
        """Return the INTERFACE_COMPILE_DEFINITIONS of each exported CMake target."""
        exports = read_text_if_readable(self.package_directory / "share/cmake/Caffe2/Caffe2Targets.cmake")
        matches = re.findall(
            r'set_target_properties\((\w+) PROPERTIES\s+INTERFACE_COMPILE_DEFINITIONS "([\w;=]+)"', exports
        )
        return {target: macros.split(";") for target, macros in matches}


class WheelLibraries:
    """The shared libraries of a wheel by CMake target name. Each is opened on first access."""

    def __init__(self, wheel: Wheel, cache_directory: Path) -> None:
        self._wheel = wheel
        self._cache_directory = cache_directory
        self._opened_libraries: dict[str, WheelLibrary] = {}
        self._existence_cache: dict[str, bool] = {}

    def __contains__(self, target: str) -> bool:
        if target not in self._existence_cache:
            self._existence_cache[target] = self._wheel.find_library(target) is not None
        return self._existence_cache[target]

    def __getitem__(self, target: str) -> WheelLibrary:
        if target not in self._opened_libraries:
            self._opened_libraries[target] = WheelLibrary(self._wheel.get_library_path(target), self._cache_directory)
        return self._opened_libraries[target]

    def uses_python(self, target: str) -> bool:
        return self._is_or_links(target, torch_layout.PYTHON)

    def uses_cuda(self, target: str) -> bool:
        """Return whether every source of `target` may call CUDA. Only a few sources of a Python library do."""
        return self._is_or_links(target, torch_layout.C10_CUDA) and not self.uses_python(target)

    def _is_or_links(self, target: str, dependency: str) -> bool:
        return target == dependency or (target in self and f"lib{dependency}.so" in self[target].file.linkage.needed)


def parse_configured_macros(header_texts: Iterable[str]) -> dict[str, str]:
    """Return the value of each `#define` in `header_texts`. A macro without a value is "1"."""
    definitions = re.findall(r"^#define (\w+)(?:\(\))?[ \t]*(\w*)", "\n".join(header_texts), re.M)
    return {name: value or "1" for name, value in definitions}


def read_wheel(site_packages: Path) -> Wheel | None:
    """Return the torch wheel in `site_packages`, or None if torch is missing or is an editable install."""
    version_module = read_text_if_readable(site_packages / torch_layout.PACKAGE / "version.py")
    fields = dict(re.findall(r"""^(\w+)(?::[^=\n]*)? = ['"](.*)['"]$""", version_module, re.M))
    record_files = glob_sorted(site_packages, f"{torch_layout.PACKAGE}-*.dist-info/RECORD")
    if "__version__" not in fields or not record_files:
        return None
    if not _get_default_library_path(site_packages, torch_layout.CPU).exists():
        return None
    wheel = Wheel(
        site_packages=site_packages,
        version=fields["__version__"],
        commit=fields.get("git_version", ""),
        cuda_version=fields.get("cuda", ""),
        record_file=record_files[-1],
    )
    if fields.get("hip") or fields.get("xpu"):
        raise _create_unusable_error(wheel, "is for ROCm or XPU")
    return wheel


def _get_default_library_path(site_packages: Path, target: str) -> Path:
    return site_packages / torch_layout.LIBRARY_FILES[0].format(target)


def _create_unusable_error(wheel: Wheel, reason: str) -> ForgeError:
    return ForgeError(
        "wheel-unusable",
        f"The installed torch {wheel.version} {reason}, so it cannot be the base of an overlay.",
        evidence=str(wheel.package_directory),
        fix="Install a CPU or CUDA wheel from pytorch.org, or build from source: `forge configure --preset auto`.",
    )

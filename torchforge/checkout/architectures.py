"""Reads the GPU architecture names and syntax that a tree's CMake accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
lazy import tomllib

from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import Version, parse_version

ARCHITECTURE_MODULE = "Modules_CUDA_fix/upstream/FindCUDA/select_compute_arch.cmake"
"""Relative to `cmake/` in a checkout, and to `share/cmake/Caffe2/` in an installed torch."""
_NAME_BRANCH = re.compile(r'if\(\s*\$?\{?arch_name\}?\s+STREQUAL\s+"([\w+]+)"\s*\)\s*set\(\s*arch_bin\s([^)]*)\)')
_COMMON_LIST = re.compile(r"(?:set\(|list\(APPEND)\s*CUDA_COMMON_GPU_ARCHITECTURES\s([^)]*)\)")
_NUMBER_PATTERN = re.compile(r'arch_name MATCHES "(\^\(\[0-9\].*)"\)')


@dataclass(frozen=True)
class ArchitectureSyntax:
    declared_names: Mapping[str, tuple[Version, ...]] = field(default_factory=dict)
    """The compute capabilities of each lower-case name that the module defines, `common` included."""
    number_pattern: str = ""
    """The regular expression that a numeric entry such as `9.0a` has to match; empty if the module has none."""

    @property
    def names(self) -> dict[str, tuple[Version, ...]]:
        """All accepted names. The tree's definitions take precedence over the defaults."""
        return {**load_default_names(), **self.declared_names}


def read_architecture_syntax(cmake_directory: Path) -> ArchitectureSyntax:
    return parse_architecture_module(read_text_if_readable(cmake_directory / ARCHITECTURE_MODULE))


def parse_architecture_module(text: str) -> ArchitectureSyntax:
    """Parse `text`, the content of `ARCHITECTURE_MODULE`."""
    code = re.sub(r"#.*", "", text)
    names = {name.lower(): _parse_capabilities(numbers) for name, numbers in _NAME_BRANCH.findall(code)}
    names["common"] = _parse_capabilities(" ".join(_COMMON_LIST.findall(code)))
    number_pattern = ""
    match = _NUMBER_PATTERN.search(code)
    if match:
        number_pattern = match[1].replace("\\\\", "\\")
    return ArchitectureSyntax(
        declared_names={name: capabilities for name, capabilities in names.items() if capabilities},
        number_pattern=number_pattern,
    )


def load_default_names() -> dict[str, tuple[Version, ...]]:
    """Return the compute capabilities of each name in `architectures.toml`."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: tuple(map(parse_version, numbers)) for name, numbers in table.items()}


def _parse_capabilities(text: str) -> tuple[Version, ...]:
    """Return the distinct compute capabilities in `text`, sorted, without suffixed ones such as `10.1a`."""
    return tuple(sorted(set(map(parse_version, re.findall(r"\b[0-9]+\.[0-9]\b", text)))))

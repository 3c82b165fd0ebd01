"""Queries the torch in the target Python, which an extension is built against."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.discovery.python import TargetPython
from torchforge.tools.process import run_captured
lazy from torchforge.diagnose.explain import explain_text

_PROBE_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "probes/describe_torch.py"
_PROBE_TIMEOUT_SECONDS = 600
_MAX_EVIDENCE_LENGTH = 300


@dataclass(frozen=True)
class InstalledTorch:
    package_directory: Path
    version: str
    cuda_version: str
    """Empty for a build without CUDA."""
    architecture_flags: str
    """The GPU architectures that torch was compiled for."""
    compiler_family: str
    has_cxx11_abi: bool
    supported_architectures: list[str]
    """The names that `torch.utils.cpp_extension` accepts, such as `9.0a`. Empty if they could not be determined."""
    compiler_version_ranges: Mapping[str, Mapping[str, list[list[int]]]]
    """By compiler family and CUDA version, the inclusive minimum and the exclusive maximum compiler version."""

    @property
    def include_directory(self) -> Path:
        return self.package_directory / "include"

    @property
    def cpu_library(self) -> Path:
        return self.package_directory / "lib/libtorch_cpu.so"

    @property
    def cxx_standard(self) -> str:
        return max(re.findall(r"-std=c\+\+([0-9]+)", self._read_cpp_extension_source()), default="17")

    @property
    def abi_flags(self) -> list[str]:
        """The ABI flag that `torch.utils.cpp_extension` passes. Since torch 2.7 it passes none."""
        if "-D_GLIBCXX_USE_CXX11_ABI" not in self._read_cpp_extension_source():
            return []
        return [f"-D_GLIBCXX_USE_CXX11_ABI={self.has_cxx11_abi:d}"]

    def _read_cpp_extension_source(self) -> str:
        return read_text_if_readable(self.package_directory / "utils/cpp_extension.py")


class LoadedExtension(NamedTuple):
    operators: list[str]
    """The operators that loading the extension registered."""
    module_paths: list[str]
    """The files that its top-level packages were imported from."""


def inspect_installed_torch(python: TargetPython, root: Path) -> InstalledTorch:
    """Import torch in `python`, outside the project at `root`, and return how it was built."""
    document = _run_probe(python, root, [], "`import torch` fails.")
    return InstalledTorch(**document | {"package_directory": Path(document["package_directory"])})


def load_extension(
    python: TargetPython, root: Path, packages: Sequence[str], libraries: Sequence[Path]
) -> LoadedExtension:
    """Import `packages` and load `libraries` in `python`, outside the project at `root`."""
    arguments = [" ".join(packages), *map(str, libraries)]
    document = _run_probe(python, root, arguments, "The build is complete, but its native code does not load.")
    return LoadedExtension(**document)


def _run_probe(python: TargetPython, root: Path, arguments: Sequence[str], failure_cause: str) -> Any:
    command: list[str | Path] = [python.executable, _PROBE_SCRIPT, *arguments]
    result = run_captured(command, cwd=root.parent, timeout=_PROBE_TIMEOUT_SECONDS)
    if result.ok:
        return json.loads(result.stdout.splitlines()[-1])
    errors = [finding for finding in explain_text(result.output) if finding.severity == "error"]
    last_line = result.output.rpartition("\n")[2][:_MAX_EVIDENCE_LENGTH]
    raise ForgeError.from_findings([*errors, Finding("import-failed", "error", failure_cause, last_line)])

"""The preset's CMake cache variables: the only configuration that the engine reads, with or without forge."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.errors import Finding

COMPILER_VARIABLES = ("CMAKE_C_COMPILER", "CMAKE_CXX_COMPILER", "CMAKE_CUDA_HOST_COMPILER", "FORGE_NVCC")
REFUSAL_PHRASE = "cannot be overlaid on the wheel: "
"""In the cause of a refusal, it stands between the path and the reason."""


@dataclass(frozen=True)
class OverlayConfig:
    root: Path
    build_dir: Path
    variables: Mapping[str, str]

    @classmethod
    def from_cmake_cache(cls, root: Path, build_dir: Path, cache: Mapping[str, str]) -> OverlayConfig:
        """Select the variables of `cache` that its `FORGE_VARIABLES` entry lists."""
        names = cache["FORGE_VARIABLES"].split(";")
        return cls(root, build_dir, {name: cache.get(name, "") for name in names})

    @property
    def work_directory(self) -> Path:
        return self.build_dir / "overlay"

    @property
    def manifest_path(self) -> Path:
        """The file exists only while the overlay is complete and current. Without it, `import torch` fails."""
        return self.work_directory / "manifest.json"

    @property
    def hook_directory(self) -> Path:
        """The directory with `sitecustomize.py`, which goes on PYTHONPATH."""
        return self.build_dir / "python"

    @property
    def hook_script(self) -> Path:
        return self.hook_directory / "sitecustomize.py"

    @property
    def import_stub(self) -> Path:
        """A copy of `support/import_stub.py`."""
        return self.hook_directory / "torch.py"

    @property
    def mirror_directory(self) -> Path:
        return self.build_dir / "packages"

    @property
    def base_commit(self) -> str:
        return self.get_value("FORGE_BASE")

    @property
    def cache_key(self) -> str:
        """A key that identifies the base commit, the wheel and the version of forge."""
        return f"{self.base_commit} {self.get_value('FORGE_WHEEL_DIGEST')} {self.get_value('FORGE_ENGINE_DIGEST')}"

    @property
    def has_cuda(self) -> bool:
        return bool(self.get_value("FORGE_NVCC"))

    def is_optimized(self, path: str) -> bool:
        if self.get_value("CMAKE_BUILD_TYPE") == "Debug" or self.get_value("FORGE_DEV") == "ON":
            return path in self.get_list("FORGE_OPTIMIZE")
        return True

    def get_value(self, name: str) -> str:
        return self.variables.get(name, "")

    def get_list(self, name: str) -> list[str]:
        """Return the non-empty elements of the variable `name`, which is a CMake list."""
        return [element for element in self.get_value(name).split(";") if element]

    def get_arguments(self, name: str) -> list[str]:
        """Split the variable `name` into command-line arguments by the shell's rules."""
        return shlex.split(self.get_value(name))

    def create_refusal(self, path: str, reason: str, evidence: str = "", remedy: str = "") -> Finding:
        """Return the error for an edit of `path` that cannot be overlaid. `remedy` replaces the advice to revert it."""
        advice = "Revert it, or build"
        if remedy:
            advice = f"{remedy}\nOr build"
        # `attribution` reads the path from the start of the cause.
        cause = f"{path} {REFUSAL_PHRASE}{reason}."
        fix = f"{advice} from source with your other settings: {self.get_value('FORGE_SOURCE_BUILD')}"
        return Finding("cannot-overlay", "error", cause, evidence, fix)

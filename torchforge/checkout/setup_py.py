"""The build system of a tree that is packaged by `setup.py`.

Running that script starts a build, so its declarations are read from its source text.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.checkout.build_outputs import read_built_version
from torchforge.checkout.build_system import BuildSystem, WheelFiles
from torchforge.checkout.packaging import PackagingMetadata
from torchforge.common.files import glob_sorted
from torchforge.common.versions import format_version
from torchforge.tools import git

_NON_DATA_SUFFIXES = (".in", ".md", ".bzl", ".bazel", "CMakeLists.txt")


@dataclass(frozen=True)
class SetupPyBuildSystem(BuildSystem):
    root: Path
    package: str
    version_text: str
    packaging: PackagingMetadata
    uses_legacy_python_variables: bool
    """Whether the tree, as before 2.4, takes the interpreter, its headers, its library and NumPy separately."""

    @property
    def name(self) -> str:
        if self.uses_legacy_python_variables:
            return "setup.py-early"
        return "setup.py"

    def get_cmake_variables(
        self, python: Path, include_dir: Path, library: Path, numpy_include_dir: Path | None
    ) -> dict[str, str]:
        if not self.uses_legacy_python_variables:
            return {"Python_EXECUTABLE": str(python)}
        paths = {
            "PYTHON_EXECUTABLE": python,
            "PYTHON_INCLUDE_DIR": include_dir,
            "PYTHON_LIBRARY": library,
            "NUMPY_INCLUDE_DIR": numpy_include_dir,
        }
        return {name: str(path) for name, path in paths.items() if path}

    def read_metadata(self, python: Path, environment: Mapping[str, str]) -> dict[str, str]:
        version = read_built_version(self.root, self.package) or self.version_text
        headers = ["Metadata-Version: 2.1", f"Name: {self.package}", f"Version: {version}"]
        if self.packaging.min_python_version:
            headers.append(f"Requires-Python: >={format_version(self.packaging.min_python_version)}")
        headers += [f"Requires-Dist: {requirement}" for requirement in self.packaging.run_requirements]
        entry_point_lines = []
        for group, lines in self.packaging.entry_points.items():
            entry_point_lines += [f"[{group}]", *lines]
        return {
            "METADATA": _join_lines(headers),
            "top_level.txt": _join_lines([self.package]),
            "entry_points.txt": _join_lines(entry_point_lines),
        }

    def list_wheel_files(
        self, python: Path, environment: Mapping[str, str], build_outputs: Collection[str]
    ) -> WheelFiles:
        packages = [self.package, f"{self.package}gen"]
        if self.package == "torch":
            packages.append("functorch")
        tracked_files = git.list_tracked_files(self.root, packages) or set()
        sources: set[Path] = set()
        for package in packages:
            if (self.root / package / "__init__.py").exists():
                sources.update(self._find_package_sources(self.root / package, tracked_files))
        package_prefixes = tuple(f"{package}/" for package in packages)
        return WheelFiles(
            sources=[str(file.relative_to(self.root)) for file in sources],
            build_outputs=[
                path for path in build_outputs if path.startswith(package_prefixes) and not path.endswith(".a")
            ],
        )

    def _find_package_sources(self, package_directory: Path, tracked_files: set[str]) -> Iterator[Path]:
        """Yield the modules and the declared package data, and as a precaution the tracked files beside modules."""
        for file in _walk_subpackages(package_directory):
            is_tracked = str(file.relative_to(self.root)) in tracked_files
            if file.suffix in (".py", ".pyi") or (is_tracked and not file.name.endswith(_NON_DATA_SUFFIXES)):
                yield file
        for pattern in self.packaging.package_data:
            for file in glob_sorted(package_directory, pattern):
                if file.is_file() and file.suffix != ".pyc":
                    yield file


def _walk_subpackages(package_directory: Path) -> Iterator[Path]:
    """Yield the files of `package_directory` and all files under its subpackages, except hidden ones.

    A direct subdirectory that is not a package holds C++ sources, examples or installed files, and is skipped.
    """
    for directory, subdirectories, file_names in os.walk(package_directory):
        if directory == str(package_directory):
            subdirectories[:] = [name for name in subdirectories if glob_sorted(Path(directory, name), "__init__.py*")]
        yield from (Path(directory, name) for name in file_names if not name.startswith("."))


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)

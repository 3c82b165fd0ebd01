"""The interface that hides how a tree is packaged: by `setup.py`, or by scikit-build-core."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchforge.common.versions import Version


@dataclass(frozen=True)
class BackendDeclarations:
    """Settings that only the tree's build backend can evaluate, because they depend on the environment or on code."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """The CMake variables that the tree defines."""
    environment: Mapping[str, str] = field(default_factory=dict)
    backend_variables: Mapping[str, str] = field(default_factory=dict)
    """The CMake variables by which the backend describes itself, the package and the target Python."""
    build_requirements: Sequence[str] = ()
    run_requirements: Sequence[str] = ()


class WheelFiles(NamedTuple):
    """The files that the tree's own wheel would contain, as paths relative to the checkout."""

    sources: Sequence[str]
    build_outputs: Sequence[str]


class BuildSystem(ABC):
    """A packaging front end. In each method, `python` is the interpreter to use and `environment` its variables."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of `checkout.generation` in JSON output."""

    @abstractmethod
    def get_cmake_variables(
        self, python: Path, include_dir: Path, library: Path, numpy_include_dir: Path | None
    ) -> dict[str, str]:
        """Return the CMake variables by which this build system passes the target Python."""

    @abstractmethod
    def read_metadata(self, python: Path, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the content of each file of the package's `.dist-info` directory, by relative path."""

    @abstractmethod
    def list_wheel_files(
        self, python: Path, environment: Mapping[str, str], build_outputs: Collection[str]
    ) -> WheelFiles:
        """Select the files of the wheel from the working tree and from `build_outputs`."""

    def read_declarations(
        self, python: Path, environment: Mapping[str, str], cmake_version: Version
    ) -> BackendDeclarations:
        """Return what the tree's build backend declares. By default that is nothing."""
        return BackendDeclarations()

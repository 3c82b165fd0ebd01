"""The build system of a tree that is packaged by scikit-build-core, which is queried to evaluate `pyproject.toml`."""

import json
import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchforge.checkout.build_system import BackendDeclarations, BuildSystem, WheelFiles
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted
from torchforge.common.versions import Version, format_version
from torchforge.runtime.workspace import get_wheel_staging_directory
from torchforge.tools.git_submodules import is_empty_checkout, iter_declared_submodules
from torchforge.tools.process import run_captured

_QUERY_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "packaging/query_backend.py"
_TIMEOUT_SECONDS = 600
_EVIDENCE_LINE_COUNT = 4
_WHEEL_TREE_VARIABLE = re.compile(r"SKBUILD_([A-Z]+)_DIR")


@dataclass(frozen=True)
class ScikitBuildSystem(BuildSystem):
    root: Path

    @property
    def name(self) -> str:
        return "scikit-build-core"

    def get_cmake_variables(
        self, python: Path, include_dir: Path, library: Path, numpy_include_dir: Path | None
    ) -> dict[str, str]:
        return {"Python_EXECUTABLE": str(python)}

    def read_declarations(
        self, python: Path, environment: Mapping[str, str], cmake_version: Version
    ) -> BackendDeclarations:
        response = self._query_backend("declarations", python, environment, cmake_version=format_version(cmake_version))
        response["backend_variables"] = self._adapt_to_in_place_build(response["backend_variables"])
        return BackendDeclarations(**response)

    def read_metadata(self, python: Path, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the backend's metadata files, and those that CMake installed into SKBUILD_METADATA_DIR."""
        files = dict(self._query_backend("metadata", python, environment))
        metadata_directory = get_wheel_staging_directory(self.root) / "metadata"
        for file in glob_sorted(metadata_directory, "**/*"):
            if file.is_file():
                files[str(file.relative_to(metadata_directory))] = file.read_bytes().decode("utf-8", "surrogateescape")
        return files

    def list_wheel_files(
        self, python: Path, environment: Mapping[str, str], build_outputs: Collection[str]
    ) -> WheelFiles:
        return WheelFiles(**self._query_backend("files", python, environment, build_outputs=sorted(build_outputs)))

    def _adapt_to_in_place_build(self, backend_variables: Mapping[str, str]) -> dict[str, str]:
        """Replace the backend's temporary wheel directories: the checkout itself serves as site-packages."""
        variables = dict(backend_variables)
        for name in backend_variables:
            if name in ("SKBUILD_PLATLIB_DIR", "SKBUILD_PURELIB_DIR"):
                variables[name] = str(self.root)
            elif wheel_tree := _WHEEL_TREE_VARIABLE.fullmatch(name):
                variables[name] = str(get_wheel_staging_directory(self.root) / wheel_tree[1].lower())
        variables["SKBUILD_STATE"] = "editable"
        # The local version names HEAD, and would invalidate CMake's cache after every commit.
        variables["SKBUILD_PROJECT_VERSION_FULL"] = variables["SKBUILD_PROJECT_VERSION_FULL"].partition("+")[0]
        return variables

    def _query_backend(self, query: str, python: Path, environment: Mapping[str, str], **request: object) -> Any:
        """Run `query_backend.py` for `query` with the arguments in `request`, and return its JSON response."""
        root = self.root
        request["empty_submodules"] = [
            path for path in iter_declared_submodules(root) if is_empty_checkout(root / path)
        ]
        with tempfile.TemporaryDirectory(prefix="forge-") as directory:
            Path(directory, "request.json").write_text(json.dumps(request))
            result = run_captured(
                [python, _QUERY_SCRIPT, query, directory], cwd=root, env=environment, timeout=_TIMEOUT_SECONDS
            )
            if not result.ok:
                raise ForgeError(
                    "registration-failed",
                    f"scikit-build-core could not determine the {query} of {root / 'pyproject.toml'}.",
                    evidence="\n".join(result.output.splitlines()[-_EVIDENCE_LINE_COUNT:]),
                    fix="Check pyproject.toml, and that the target Python has its build requirements: `forge setup`.",
                )
            return json.loads(Path(directory, "response.json").read_text())

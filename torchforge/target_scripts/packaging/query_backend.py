"""Queries scikit-build-core about a checkout. Run from the checkout's root as `query_backend.py QUERY DIRECTORY`.

It reads `DIRECTORY/request.json` and writes `DIRECTORY/response.json`, because the tree's own plugins may print.
"""

from __future__ import annotations

import json
import os
import re
import sys
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from packaging.version import Version
from scikit_build_core.build import build_wheel, prepare_metadata_for_build_wheel
from scikit_build_core.build import wheel as wheel_builder
from scikit_build_core.build.metadata import get_standard_metadata
from scikit_build_core.cmake import CMake, CMaker
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

# Otherwise the library searches for a CMake of its own, and the one on PATH may be too old for the tree.
_WITHOUT_CMAKE: dict[str, str | list[str]] = {"wheel.cmake": "false", "wheel.platlib": "true"}


class _ConfigureIntercepted(Exception):
    """Ends the backend's build at the point where it would run CMake."""


def _patch_attribute(owner: object, name: str, replacement: object) -> AbstractContextManager[object]:
    from unittest.mock import patch

    return patch.object(owner, name, replacement)


def _filter_license_files(is_required: Callable[[str], bool], captured: list[Any]) -> AbstractContextManager[object]:
    """Make the backend skip the `license-files` that are not required, and append its metadata to `captured`."""

    def get_filtered_metadata(pyproject: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        project = pyproject.get("project", {})
        if "license-files" in project:
            project["license-files"] = [pattern for pattern in project["license-files"] if is_required(pattern)]
        captured.append(get_standard_metadata(pyproject, *arguments, **options))
        return captured[-1]

    return _patch_attribute(wheel_builder, "get_standard_metadata", get_filtered_metadata)


def _skip_absent_submodules(request: dict[str, Any]) -> AbstractContextManager[object]:
    """Skip the license files of empty submodules, since the build contains none of their code."""
    prefixes = tuple(f"{path}/" for path in request["empty_submodules"])
    return _filter_license_files(lambda pattern: not pattern.startswith(prefixes), [])


def _intercept_configure(directory: Path, request: dict[str, Any]) -> tuple[dict[str, str], Any]:
    """Run the backend's own build up to CMake. Return the cache variables that it would set, and the metadata."""
    variables: dict[str, str] = {}
    metadata: list[Any] = []

    def record_cache(_cmaker: CMaker, entries: dict[str, object]) -> None:
        variables.update((name, str(value)) for name, value in entries.items())
        raise _ConfigureIntercepted

    cmake = CMake(version=Version(request["cmake_version"]), cmake_path=Path("cmake"))
    # With any other generator the backend searches for ninja or make.
    os.environ["CMAKE_GENERATOR"] = "Unix Makefiles"
    with (
        _patch_attribute(CMake, "default_search", lambda **_options: cmake),
        _patch_attribute(CMaker, "init_cache", record_cache),
        # `forge setup` needs the declarations before it has fetched any submodule.
        _filter_license_files(lambda _pattern: False, metadata),
        suppress(_ConfigureIntercepted),
    ):
        build_wheel(str(directory))
    return variables, metadata[0]


def get_declarations(directory: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Return the tree's settings, with the overrides applied that match this environment and machine."""
    settings = SettingsReader.from_file("pyproject.toml", state="editable").settings
    variables = {name: str(value) for name, value in settings.cmake.define.items()}
    for argument in settings.cmake.args:
        define = re.fullmatch(r"-D([^:=]+)(?::\w+)?=(.*)", argument)
        if define:
            variables[define[1]] = define[2]
    if isinstance(settings.cmake.build_type, str) and settings.cmake.build_type not in ("", "Release"):
        variables["CMAKE_BUILD_TYPE"] = settings.cmake.build_type
    environment = {}
    for name, entry in settings.env.items():
        if name in os.environ and not entry.force:
            continue
        value = entry.resolve(dict(os.environ))
        if value:
            environment[name] = value
    backend_variables, metadata = _intercept_configure(directory, request)
    return {
        "variables": variables,
        "environment": environment,
        "backend_variables": backend_variables,
        "build_requirements": [line for line in settings.build.requires if "{" not in line],
        "run_requirements": [str(requirement) for requirement in metadata.dependencies],
    }


def get_metadata(directory: Path, request: dict[str, Any]) -> dict[str, str]:
    """Return the content of each file of the `.dist-info` directory, by relative path."""
    with _skip_absent_submodules(request):
        dist_info = directory / prepare_metadata_for_build_wheel(str(directory), _WITHOUT_CMAKE)
    files = (file for file in sorted(dist_info.rglob("*")) if file.is_file())
    return {str(file.relative_to(dist_info)): file.read_bytes().decode("utf-8", "surrogateescape") for file in files}


def get_wheel_files(directory: Path, request: dict[str, Any]) -> dict[str, list[str]]:
    """Return the sources of a wheel that is built without CMake, and the build outputs that are not excluded."""
    import pathspec

    with _skip_absent_submodules(request):
        wheel_path = directory / build_wheel(str(directory), _WITHOUT_CMAKE)
    with zipfile.ZipFile(wheel_path) as wheel:
        sources = [name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")]
    settings = SettingsReader.from_file("pyproject.toml", state="wheel").settings
    excluded = pathspec.GitIgnoreSpec.from_lines(settings.wheel.exclude)
    build_outputs = [name for name in request["build_outputs"] if not excluded.match_file(name)]
    return {"sources": sources, "build_outputs": build_outputs}


def main(query: str, directory: Path) -> None:
    # The variable overrides pyproject.toml and config settings, so pip's build directory is never written to.
    os.environ["SKBUILD_BUILD_DIR"] = str(directory / "build")
    handlers = {"declarations": get_declarations, "metadata": get_metadata, "files": get_wheel_files}
    response = handlers[query](directory, json.loads((directory / "request.json").read_text()))
    (directory / "response.json").write_text(json.dumps(response))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

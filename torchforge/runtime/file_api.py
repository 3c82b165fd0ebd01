"""A reader for the reply of CMake's File API, which `cmake/Incremental.cmake` requests on every configure.

See https://cmake.org/cmake/help/latest/manual/cmake-file-api.7.html. Only the `cmakeFiles` object and the directory
objects of `codemodel` are parsed; the target objects, which are most of the reply, are not. A no-op build does not
import this module.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from torchforge.runtime.files import remove_files
from torchforge.runtime.snapshot import list_directory

_PARSED_FILE_PREFIXES = ("cmakeFiles-", "codemodel-", "directory-")


class InvalidReplyError(OSError):
    """The reply is missing or corrupt. It derives from OSError so that `run.py` reports it without a traceback."""


class InstalledPath(NamedTuple):
    source: str
    """An absolute path."""
    destination: str
    """Absolute, or relative to the install prefix. It includes the file or directory name."""


class Installer(NamedTuple):
    """One `install()` rule."""

    kind: str
    """The File API's `type`, such as "file", "directory", "target", "script" or "code"."""
    destination: str
    paths: list[InstalledPath]


class CMakeDirectory(NamedTuple):
    """The top-level directory, or one added by `add_subdirectory()`."""

    binary_directory: str
    reply_path: str

    @property
    def install_script(self) -> str:
        return f"{self.binary_directory}/cmake_install.cmake"


class FileApiReply:
    """The reply of the last successful CMake run. Every method raises InvalidReplyError if a file of it is invalid."""

    def __init__(self, build_dir: str) -> None:
        self._reply_directory = _get_reply_directory(build_dir)
        index_names = [name for name in list_directory(self._reply_directory) if name.startswith("index-")]
        if not index_names:
            raise InvalidReplyError(f"{self._reply_directory} has no index file. Run CMake again.")
        self.index_path = f"{self._reply_directory}/{max(index_names)}"
        self._object_paths = {
            reference["kind"]: f"{self._reply_directory}/{reference['jsonFile']}"
            for reference in _read_json(self.index_path)["objects"]
        }
        if not {"codemodel", "cmakeFiles"} <= self._object_paths.keys():
            raise InvalidReplyError(f"{self.index_path} lacks the codemodel or cmakeFiles object. Run CMake again.")

        codemodel = _read_json(self._object_paths["codemodel"])
        self._source_dir: str = codemodel["paths"]["source"]
        self._build_dir: str = codemodel["paths"]["build"]
        # The Ninja generator has exactly one configuration.
        configuration = codemodel["configurations"][0]
        self._build_type: str = configuration["name"]
        self.directories = [
            CMakeDirectory(
                _join_path(self._build_dir, directory["build"]), f"{self._reply_directory}/{directory['jsonFile']}"
            )
            for directory in configuration["directories"]
        ]

    def get_file_paths(self) -> list[str]:
        """Return the paths of all the reply files that this class reads."""
        object_paths = [self._object_paths["codemodel"], self._object_paths["cmakeFiles"]]
        return [self.index_path, *object_paths, *(directory.reply_path for directory in self.directories)]

    def read_configure_inputs(self) -> set[str]:
        """Return the absolute paths of the files that CMake lists as inputs of the configure."""
        cmake_files = _read_json(self._object_paths["cmakeFiles"])
        return {_join_path(self._source_dir, entry["path"]) for entry in cmake_files["inputs"]}

    def read_installers(self, directory: CMakeDirectory) -> list[Installer]:
        """Return the rules of `directory` in order, without those that have the EXCLUDE_FROM_ALL option."""
        return [
            Installer(entry["type"], entry.get("destination", ""), self._parse_installed_paths(entry))
            for entry in _read_json(directory.reply_path)["installers"]
            if not entry.get("isExcludeFromAll")
        ]

    def _parse_installed_paths(self, installer: dict[str, Any]) -> list[InstalledPath]:
        base_directory = self._source_dir
        if installer["type"] in ("target", "export"):
            base_directory = self._build_dir
        # `install(DIRECTORY)` without a directory has one empty path.
        entries = [entry for entry in installer.get("paths", []) if entry]
        if installer["type"] == "export":
            # CMake also installs a file for the build type, which the reply omits.
            suffix = self._build_type.lower() or "noconfig"
            entries += [f"{entry.removesuffix('.cmake')}-{suffix}.cmake" for entry in entries if isinstance(entry, str)]
        paths = []
        for entry in entries:
            if isinstance(entry, str):
                source = entry
                name = os.path.basename(entry)
            else:
                source = entry["from"]
                name = entry["to"]
            paths.append(InstalledPath(_join_path(base_directory, source), _join_path(installer["destination"], name)))
        return paths


def remove_corrupt_reply_files(build_dir: str) -> None:
    """Remove the reply files of `build_dir` that `FileApiReply` would fail to parse, so that CMake writes them again.

    CMake names each file after a hash of its content, and never rewrites one that exists.
    """
    reply_directory = _get_reply_directory(build_dir)
    for name in list_directory(reply_directory):
        if name.startswith(_PARSED_FILE_PREFIXES):
            try:
                _read_json(f"{reply_directory}/{name}")
            except InvalidReplyError:
                remove_files(f"{reply_directory}/{name}")


def _get_reply_directory(build_dir: str) -> str:
    return f"{build_dir}/.cmake/api/v1/reply"


def _join_path(directory: str, path: str) -> str:
    return os.path.normpath(os.path.join(directory, path))


def _read_json(path: str) -> Any:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError) as error:
        raise InvalidReplyError(f"{path} is missing or is not valid JSON. Run CMake again.") from error

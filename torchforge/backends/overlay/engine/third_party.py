"""The include directories of the checkout, and the third-party directory that provides a header."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.model import CMakeModel
from torchforge.tools import git
from torchforge.tools.git_submodules import is_empty_checkout, iter_declared_submodules, read_submodule_paths

_MIN_NAME_LENGTH = 3


def get_first_party_includes(model: CMakeModel) -> list[str]:
    return [path for path in model["include_directories"] if not path.startswith(torch_layout.THIRD_PARTY_DIRECTORY)]


def find_borrowed_submodules(root: Path, commit: str) -> dict[str, Path]:
    """Return, for the empty submodules of a linked worktree, the main checkout's copy if that is as in `commit`."""
    if not (root / ".git").is_file():
        return {}
    main_root = (root / git.check_output(root, "rev-parse", "--git-common-dir")).resolve().parent
    paths = [
        path
        for path in read_submodule_paths(root)
        if is_empty_checkout(root / path) and not is_empty_checkout(main_root / path)
    ]
    if not paths:
        return {}
    arguments = ["--name-only", "-z", "--ignore-submodules=untracked", git.resolve_commit(root, commit), "--", *paths]
    comparison = git.run_command(main_root, "diff-index", *arguments)
    if not comparison.ok:
        return {}
    return {path: main_root / path for path in paths if path not in comparison.stdout.split("\0")}


def get_third_party_includes(root: Path, model: CMakeModel, borrowed_submodules: Mapping[str, Path]) -> list[Path]:
    """Return the existing directories: those that PyTorch's CMake files specify, then one for each subproject."""

    def locate_directory(path: str) -> Path:
        for submodule, location in borrowed_submodules.items():
            if Path(path).is_relative_to(submodule):
                return location / Path(path).relative_to(submodule)
        return root / path

    paths = [path for path in model["include_directories"] if path.startswith(torch_layout.THIRD_PARTY_DIRECTORY)]
    directories = list(map(locate_directory, paths))
    for subproject in model["subprojects"]:
        project = locate_directory(subproject.removesuffix("/cmake"))
        candidates = [project / name for name in torch_layout.SUBPROJECT_INCLUDE_ROOTS]
        directories.append(next(filter(Path.is_dir, candidates), project))
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def get_header_provider(model: CMakeModel, header: str) -> str:
    """Return the directory `third_party/NAME` that has `header`, even if it is not checked out; empty if unknown."""
    first_component = header.partition("/")[0]
    first_component = torch_layout.HEADER_ALIASES.get(first_component, first_component)
    location = model["header_locations"].get(first_component)
    if location:
        return _get_submodule_directory(location)
    paths = (*model["include_directories"], *model["subprojects"])
    directories = {
        _get_submodule_directory(path) for path in paths if path.startswith(torch_layout.THIRD_PARTY_DIRECTORY)
    }
    return _match_by_name(first_component, sorted(directories))


def get_missing_package(root: Path, model: CMakeModel, header: str) -> str:
    """Return what `forge setup` would install for a missing `header`: `mkl` or a submodule's path; else empty."""
    if header.startswith("mkl"):
        return "mkl"
    if header.endswith(".pb.h"):
        return ""
    submodule = get_header_provider(model, header) or find_submodule_by_name(root, header)
    if _is_incomplete_submodule(root, submodule):
        return submodule
    return ""


def find_submodule_by_name(root: Path, header: str) -> str:
    return _match_by_name(header.partition("/")[0], read_submodule_paths(root))


def _is_incomplete_submodule(root: Path, path: str) -> bool:
    """Return whether `path` is a submodule that is empty, or that contains an empty submodule."""
    if path not in read_submodule_paths(root):
        return False
    return any(is_empty_checkout(root / member) for member in (path, *iter_declared_submodules(root, path)))


def _get_submodule_directory(path: str) -> str:
    return "/".join(path.split("/")[:2])


def _match_by_name(header: str, directories: list[str]) -> str:
    """Return the first of `directories` whose name resembles `header`, or "" if there is none.

    For example, `httplib.h` is in `cpp-httplib`, `libkineto.h` in `kineto`, and `pocketfft_hdronly.h` in `pocketfft`.
    """
    stem = header.partition(".")[0].lower().removeprefix("lib")
    for directory in directories:
        name = directory.rpartition("/")[2].lower()
        is_name_component = len(stem) >= _MIN_NAME_LENGTH and stem in name.split("-")
        if is_name_component or stem == name or stem.startswith(f"{name}_"):
            return directory
    return ""

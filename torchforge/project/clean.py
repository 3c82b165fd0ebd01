"""`forge clean`: removes the files that forge and its builds created, and no others."""

import contextlib
from pathlib import Path

from torchforge.backends.factory import get_cmake_backend_classes
from torchforge.backends.file_removal import remove_empty_parents, remove_path
from torchforge.common.files import glob_sorted
from torchforge.presets import editors, presets_file
from torchforge.project.project import Project
from torchforge.runtime.files import read_text_or_empty
from torchforge.runtime.incremental.manifest import read_edges
from torchforge.runtime.workspace import get_forge_directory, get_records_directory, is_forge_build_directory

# What CMake and ninja create in a build directory.
_CMAKE_FILE_NAMES = (
    ".cmake",
    ".ninja_deps",
    ".ninja_log",
    "CMakeCache.txt",
    "CMakeFiles",
    "CTestTestfile.cmake",
    "Testing",
    "build.ninja",
    "cmake_install.cmake",
    "compile_commands.json",
    "install_manifest.txt",
)
# What forge creates in `.forge`.
_FORGE_FILE_NAMES = (
    ".gitignore",
    "active",
    "bin",
    "cmake",
    "compilers.record",
    "forge_caches.py",
    "fork-point",
    "installed.json",
    "lock",
    "nccl-partial",
    "partial-clone",
    "published.json",
    "python",
    "sides",
    "state.json",
    "sync.json",
    "wheel",
)


def clean_project(project: Project, *, remove_all: bool) -> list[Path]:
    """Remove the build of the active preset, and return the build directories that were cleaned.

    With `remove_all`, remove the builds of all presets, and forge's presets, editor files and state too.
    """
    root = project.root
    if not remove_all and not get_forge_directory(root).exists():
        # Acquiring the lock would create that directory.
        return []
    with project.acquire_lock():
        backend = project.load_backend(ignore_corrupt=True)
        candidates = []
        if backend:
            backend.clean()
            # The stored path is stale if the checkout has moved.
            candidates = [root / "build" / backend.configuration.build_dir.name]
        if remove_all or not backend:
            # Whichever preset is active, an earlier one may have installed files into the checkout.
            for backend_class in get_cmake_backend_classes():
                backend_class.remove_installed_files(root)
        if remove_all:
            candidates = glob_sorted(root, "build/*")
        build_dirs = [directory for directory in candidates if is_forge_build_directory(directory)]
        for build_dir in build_dirs:
            # It may be a symbolic link to a directory that an earlier iteration removed.
            if build_dir.exists():
                _remove_build_directory(root, build_dir)
        if remove_all:
            presets_file.remove_generated_entries(root)
            editors.remove_editor_files(root)
            _remove_forge_directory(root)
    return build_dirs


def _remove_build_directory(root: Path, build_dir: Path) -> None:
    records_directory = get_records_directory(build_dir)
    if _can_contain_user_files(build_dir):
        _remove_generated_files(build_dir)
    else:
        # The records identify the directory as forge's, so they are removed last in case the clean is interrupted.
        for entry in sorted(build_dir.iterdir(), key=lambda entry: entry == records_directory):
            remove_path(entry)
    remove_empty_parents(root, records_directory)


def _remove_forge_directory(root: Path) -> None:
    forge_directory = get_forge_directory(root)
    for entry in forge_directory.iterdir():
        if entry.name in _FORGE_FILE_NAMES or not _can_contain_user_files(forge_directory):
            remove_path(entry)
    remove_empty_parents(root, forge_directory / "lock")


def _can_contain_user_files(directory: Path) -> bool:
    """Return whether `directory` is a symbolic link or a mount point, such as for a faster disk with other data."""
    return directory.is_symlink() or directory.is_mount()


def _remove_generated_files(build_dir: Path) -> None:
    """Remove only the files in `build_dir` that the build is known to have generated."""
    records_directory = get_records_directory(build_dir)
    for path in _list_generated_paths(build_dir):
        if build_dir in path.parents and records_directory not in path.parents:
            remove_path(path)
            remove_empty_parents(build_dir, path)
    remove_path(records_directory)
    if any(build_dir.iterdir()):
        # Without a records directory, the next configure would reject a build directory that has other files.
        records_directory.mkdir()


def _list_generated_paths(build_dir: Path) -> list[Path]:
    configured_files = read_text_or_empty(get_records_directory(build_dir) / "configured.txt").splitlines()
    paths = [Path(name) for name in configured_files]
    # A configure that failed may have left no build graph.
    with contextlib.suppress(OSError):
        for edge in read_edges(str(build_dir)):
            if edge.outputs[0].endswith("/CMakeFiles/edit_cache.util"):
                # CMake generates this edge for each of its binary directories.
                paths.append(Path(edge.outputs[0]).parents[1])
            elif edge.rule != "phony":
                paths += map(Path, edge.outputs)
    for backend_class in get_cmake_backend_classes():
        paths += backend_class.find_outputs_outside_graph(build_dir)
    return paths + [build_dir / name for name in _CMAKE_FILE_NAMES]

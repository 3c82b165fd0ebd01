"""Writes the script that applies a build's cache keys in the process that imports torch."""

from __future__ import annotations

from pathlib import Path

from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_digest, compute_json_digest
from torchforge.runtime.files import (
    get_file_signature,
    get_output_signature,
    read_bytes_or_empty,
    read_text_or_empty,
    remove_files,
    write_if_changed,
)
from torchforge.runtime.workspace import get_forge_directory, get_records_directory, read_cmake_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torchforge.runtime.steps.publish_record import PublishRecord

CACHE_SCRIPT_NAME = "forge_caches.py"
PRECOMPILED_HEADER_NAMES = ("extension.h.gch", "extension.h.sign")
"""The files that `load_inline(use_pch=True)` writes into `torch/include/torch`. GCC uses the first unchecked."""

_TEMPLATE = Path(__file__).with_name("torch_caches.py")
# The jiterator hashes each kernel's complete source itself, but not the NVRTC options, which this file selects.
_JITERATOR_SOURCE = "aten/src/ATen/native/cuda/jit_utils.cpp"
# The build's Python runs the script of its own build, which need not be the registered one.
_STARTUP_MODULE_TEMPLATE = """\
# Written by forge. Keys the run-time caches of {package} by the build when the package is imported.
import os
import sys


class CacheKeyFinder:
    has_run = False

    def find_spec(self, name, path=None, target=None):
        script = {script!a}
        if name != {package!a} or self.has_run or hasattr(sys, "_forge_target_executable"):
            return None
        self.has_run = True
        if os.path.exists(script):
            with open(script, "rb") as file:
                exec(compile(file.read(), script, "exec"), {{"__name__": "forge_caches"}})
        return None


sys.meta_path.insert(0, CacheKeyFinder())
"""


def get_installed_script_path(root: Path) -> Path:
    """Return the script of a source build. All presets share it, as they do the package directory."""
    return get_forge_directory(root) / CACHE_SCRIPT_NAME


def create_startup_members(root: Path, package: str) -> dict[str, bytes]:
    """Return, by name, the site-packages files that make plain `python` run the script of the build in `root`."""
    module_name = f"_forge_{package}_caches"
    source = _STARTUP_MODULE_TEMPLATE.format(package=package, script=str(get_installed_script_path(root)))
    return {f"{module_name}.py": source.encode(), f"{module_name}.pth": f"import {module_name}\n".encode()}


def update_installed_script(root: Path, package: str, build_dir: Path, record: PublishRecord) -> Path:
    """Key the caches by what the source build in `build_dir` has installed, and return the script's path."""
    package_directory = root / package

    def describe_headers() -> object:
        include_prefix = f"{package_directory}/include/"
        digests = {path: copy.digest for path, copy in record.copies.items() if path.startswith(include_prefix)}
        return [build_dir.name, read_cmake_cache(build_dir).get("Python_EXECUTABLE"), digests]

    script = get_installed_script_path(root)
    write_cache_script(
        script,
        root=root,
        build_dir=build_dir,
        package_directory=package_directory,
        code_signatures=[get_output_signature(path) for path in sorted(package_directory.glob("lib/*.so"))],
        header_signatures=[get_file_signature(record.path)],
        describe_headers=describe_headers,
    )
    return script


def write_cache_script(
    script: Path,
    *,
    root: Path,
    build_dir: Path,
    package_directory: Path,
    code_signatures: Sequence[str],
    header_signatures: Sequence[str],
    describe_headers: Callable[[], object],
) -> None:
    """Bring `script` up to date, and remove a precompiled header in `package_directory` that is outdated.

    `code_signatures` identify the native code. `describe_headers` returns a JSON value that identifies the content of
    the installed headers, and is called only if one of the signatures has changed.
    """
    records_directory = get_records_directory(build_dir)
    stamp_path = records_directory / "cache-script"
    input_signatures = [get_file_signature(path) for path in (_TEMPLATE, root / _JITERATOR_SOURCE)]
    stamp_key = repr([str(build_dir), input_signatures, code_signatures, header_signatures])
    if disk_cache.load_entry(stamp_path, stamp_key) == get_file_signature(script):
        return

    header_key = compute_json_digest(describe_headers())
    if header_key not in read_text_or_empty(script):
        remove_files(*(package_directory / "include/torch" / name for name in PRECOMPILED_HEADER_NAMES))
    jiterator_source = read_bytes_or_empty(root / _JITERATOR_SOURCE)
    arguments = (
        str(records_directory / "caches"),
        header_key,
        compute_json_digest([header_key, code_signatures]),
        compute_digest(jiterator_source) if jiterator_source else "",
    )
    write_if_changed(script, f"{read_text_or_empty(_TEMPLATE)}\n\napply_cache_keys{arguments!a}\n")
    disk_cache.save_entry(stamp_path, stamp_key, get_file_signature(script))

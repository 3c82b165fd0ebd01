"""The import hook. With its directory on PYTHONPATH, `import torch` either loads the overlay or fails.

forge does not use PYTHONPATH for it: the build's Python runs this file just before it imports one of torch's packages.

It needs only the standard library and Python 3.8. Run as a script with the path of a manifest, it checks that the
libraries load. `manifest.py` in the engine documents the manifest's fields.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MANIFEST_FORMAT = 1
_HOOK_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_BUILD_DIRECTORY = os.path.dirname(os.path.realpath(_HOOK_DIRECTORY))
_MANIFEST_PATH = os.path.join(_BUILD_DIRECTORY, "overlay", "manifest.json")
_MIRROR_DIRECTORY = os.path.realpath(os.path.join(_BUILD_DIRECTORY, "packages"))
_MIRRORED_PACKAGES = ("torch", "torchgen", "functorch")
_TEST_UTILITIES_MODULE = "torch.testing._internal.common_utils"


def _create_import_error(reason: str) -> ImportError:
    return ImportError(f"forge will not let torch run without your edits: {reason}.")


def _read_manifest(path: str) -> dict[str, Any]:
    import json

    try:
        with open(path, encoding="utf-8") as file:
            manifest: dict[str, Any] = json.load(file)
    except (OSError, ValueError):
        reason = "the last build was refused, failed or is still running. Run `forge build`"
        raise _create_import_error(reason) from None
    if manifest.get("format") != _MANIFEST_FORMAT:
        raise _create_import_error("another version of forge built the overlay. Run `forge build`")
    return manifest


def _verify_file_signatures(manifest: dict[str, Any]) -> None:
    """Raise ImportError if a library has changed, because the patches contain addresses in those exact files."""
    for path, recorded_signature in manifest["files"].items():
        if _get_file_signature(path) != recorded_signature:
            raise _create_import_error(f"{path} changed after the overlay was built. Run `forge build`")


def _get_file_signature(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"


def _load_overlay(manifest: dict[str, Any]) -> None:
    """Load the overlay first in the global scope, so that the wheel's libraries and later extensions bind to it."""
    import ctypes

    _verify_file_signatures(manifest)
    for path in manifest["patched"]:
        file_name = os.path.basename(path)
        try:
            ctypes.CDLL(file_name, mode=os.RTLD_NOLOAD)
        except OSError:
            continue
        raise _create_import_error(f"{file_name} was loaded before torch. Import torch first")
    *_, overlay_path, start_path = manifest["libraries"]
    try:
        start_library = ctypes.CDLL(start_path, mode=os.RTLD_GLOBAL | os.RTLD_NOW)
    except OSError as error:
        raise _create_import_error(str(error)) from None
    start_library.forge_get_overlay_error.restype = ctypes.c_char_p
    patch_error = start_library.forge_get_overlay_error()
    if patch_error:
        raise _create_import_error(patch_error.decode())
    overlay_library = ctypes.CDLL(overlay_path)
    global_scope = ctypes.CDLL(None)
    for name in manifest["interposed"]:
        expected_address = ctypes.cast(overlay_library[name], ctypes.c_void_p).value
        if ctypes.cast(global_scope[name], ctypes.c_void_p).value != expected_address:
            raise _create_import_error(f"another library's {name} was bound instead of the overlay's")


def _run_script(path: str) -> dict[str, Any]:
    """Run `path` and return its globals. Cached bytecode could be stale, because it records only whole seconds."""
    script_globals = {"__name__": "forge_script", "__file__": path}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), script_globals)
    return script_globals


def _hide_gpus() -> None:
    """Empty CUDA_VISIBLE_DEVICES for good: CUDA reads it only at its first use, and a script may set it before that."""
    name = b"CUDA_VISIBLE_DEVICES"
    os.environb[name] = b""

    def exclude_variable(function: Any) -> Any:
        return lambda key, *value: None if os.fsencode(key) == name else function(key, *value)

    os.putenv = exclude_variable(os.putenv)
    os.unsetenv = exclude_variable(os.unsetenv)


class _TestUtilitiesLoader(SourceFileLoader):
    """Makes the tests' `find_library_location` build the libraries that only a source build has."""

    def __init__(self, name: str, path: str, helper_command: list[str]) -> None:
        super().__init__(name, path)
        self._helper_command = helper_command

    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        if not hasattr(module, "find_library_location"):
            return
        import functools
        import pathlib
        import subprocess

        find_existing_library = module.find_library_location

        @functools.lru_cache
        def find_library_location(lib_name: str) -> Any:
            result = subprocess.run([*self._helper_command, lib_name], capture_output=True)
            if result.returncode:
                raise RuntimeError(f"forge could not build {lib_name}:\n{result.stderr.decode(errors='replace')}")
            if result.stdout:
                return pathlib.Path(os.fsdecode(result.stdout))
            return find_existing_library(lib_name)

        module.find_library_location = find_library_location


class _OverlayFinder:
    """Imports torch's packages from the package mirror, and loads the overlay just before `torch._C`."""

    def __init__(self) -> None:
        self._loaded_manifest: dict[str, Any] | None = None

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in _MIRRORED_PACKAGES:
            return self._find_mirrored_package(name)
        if name == "torch._C" and path and os.path.realpath(os.path.dirname(path[0])) == _MIRROR_DIRECTORY:
            self._load_overlay_once()
            # The default finder would return `import_stub.py`, which is also named `torch._C` in the mirror.
            for suffix in EXTENSION_SUFFIXES:
                location = os.path.join(path[0], f"_C{suffix}")
                if os.path.exists(location):
                    from importlib.util import spec_from_file_location

                    return spec_from_file_location(name, location)
            raise _create_import_error(f"the wheel has no torch._C for {sys.executable}")
        if name == _TEST_UTILITIES_MODULE and self._loaded_manifest:
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin:
                spec.loader = _TestUtilitiesLoader(name, spec.origin, self._loaded_manifest["helper_command"])
            return spec
        return None

    def _find_mirrored_package(self, name: str) -> ModuleSpec | None:
        manifest = self._loaded_manifest or _read_manifest(_MANIFEST_PATH)
        # The interpreters of other environments inherit PYTHONPATH too.
        if os.path.realpath(manifest["site"]) not in map(os.path.realpath, sys.path):
            spec = None
        else:
            _verify_file_signatures(manifest)
            spec = PathFinder.find_spec(name, [manifest["mirror"]])
        if spec is None:
            # The default finder must not return `import_stub.py`, which has the package's name beside each hook.
            sys.path[:] = [entry for entry in sys.path if not _is_hook_directory(entry)]
        return spec

    def _load_overlay_once(self) -> None:
        if self._loaded_manifest:
            return
        manifest = _read_manifest(_MANIFEST_PATH)
        if manifest["hide_gpus"]:
            _hide_gpus()
        if manifest["libraries"]:
            _load_overlay(manifest)
        if manifest.get("extension_check"):
            script_path, state_digest = manifest["extension_check"]
            _run_script(script_path)["install_check"](manifest["site"], state_digest)
        _run_script(os.path.join(_HOOK_DIRECTORY, "forge_caches.py"))
        self._loaded_manifest = manifest


def _is_hook_directory(directory: str) -> bool:
    markers = ("sitecustomize.py", os.path.join(os.pardir, "overlay", "baseline"))
    return all(os.path.exists(os.path.join(directory, name)) for name in markers)


def _run_shadowed_sitecustomize() -> None:
    """Run the `sitecustomize` module that Python would have imported without an overlay's hook."""
    search_path = [directory for directory in sys.path if not _is_hook_directory(directory)]
    spec = PathFinder.find_spec("sitecustomize", search_path)
    if spec and spec.loader and spec.origin != __file__:
        from importlib.util import module_from_spec

        module = module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


def _run_load_check(manifest_path: str) -> None:
    import ctypes

    manifest = _read_manifest(manifest_path)
    # torch/__init__.py loads this library before it imports `torch._C`.
    global_dependencies = os.path.join(manifest["site"], "torch", "lib", "libtorch_global_deps.so")
    if os.path.exists(global_dependencies):
        ctypes.CDLL(global_dependencies, mode=os.RTLD_GLOBAL)
    try:
        _load_overlay(manifest)
    except ImportError as error:
        sys.exit(str(error))
    os._exit(0)


if __name__ == "__main__":
    _run_load_check(sys.argv[1])
else:
    sys.meta_path.insert(0, _OverlayFinder())
    if __name__ == "sitecustomize":
        _run_shadowed_sitecustomize()

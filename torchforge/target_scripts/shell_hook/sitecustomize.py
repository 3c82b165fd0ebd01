"""The import hook of `forge shell`, which builds the checkout before its package is imported.

Every Python that starts in the shell runs this module, so it delays most imports until they are needed. The build's
Python runs a copy of it and calls `install_finder`, which works without PYTHONPATH.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FORMAT_VERSION = 1
_CHECKOUT_MARKERS = (".git", ".forge", "CMakeLists.txt", "setup.py")
_HOOK_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


def _run_sitecustomize(directories: list[str]) -> None:
    """Run the first `sitecustomize` in `directories`, if any. Python runs only the first on its path: this one."""
    spec = PathFinder.find_spec("sitecustomize", directories)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


def _get_hook_signature(directory: str) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.join(directory, "sitecustomize.py"))
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _find_checkout(path: str, package: str) -> str | None:
    """Return the root of the innermost checkout of `package` that contains `path`, or None if there is none."""
    directory = os.path.realpath(path)
    # A virtual environment may be inside another checkout.
    while directory not in (os.sep, os.path.realpath(sys.prefix)):
        has_marker = any(os.path.exists(os.path.join(directory, name)) for name in _CHECKOUT_MARKERS)
        if has_marker and os.path.exists(os.path.join(directory, package, "__init__.py")):
            return directory
        directory = os.path.dirname(directory)
    return None


def _list_program_paths() -> list[str]:
    """Return the working directory, and the arguments that name the program's scripts or tests."""
    try:
        paths = [os.getcwd()]
    except FileNotFoundError:
        paths = []
    for argument in getattr(sys, "argv", ()):
        path = argument.partition("::")[0]
        is_code = path.endswith(".py") or ("_pytest" in sys.modules and os.path.isdir(path))
        if is_code and os.path.exists(path):
            paths.append(path)
    return paths


class _BuildOnImportFinder:
    """A meta path finder that runs forge on the first import of one of the checkout's packages."""

    is_forge_shell_finder = True

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        # A stored `.env` file or Jupyter kernel may have settings without "packages" and "root".
        self._packages = settings.get("packages", [settings["package"]])
        self._has_run = False
        path_entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self._hook_signatures = {entry: _get_hook_signature(entry) for entry in path_entries}
        """The state of `sitecustomize.py` in each PYTHONPATH entry, where the build may create or replace one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._packages or self._has_run:
            return None
        # In the build's Python, `sys.executable` is not the target Python's path.
        python = getattr(sys, "_forge_target_executable", sys.executable)
        target_python = self._settings["python"]
        if os.path.realpath(os.path.dirname(python)) != os.path.realpath(os.path.dirname(target_python)):
            warning = f"this is {sys.executable}, and the checkout is built for {target_python}."
            sys.stderr.write(f"forge: warning: {warning}\n")
            self._has_run = True
            return None
        self._require_same_checkout(name)
        self._build_checkout(name)
        self._has_run = True
        return self._find_built_package(name)

    def _require_same_checkout(self, package: str) -> None:
        """Raise ImportError if the program runs in, or is a file of, another checkout than the shell's."""
        root = self._settings.get("root")
        if not root:
            return
        for path in _list_program_paths():
            checkout = _find_checkout(path, self._settings["package"])
            if checkout not in (None, os.path.realpath(root)):
                reason = f"this shell imports {root}, and {os.path.abspath(path)} belongs to the checkout {checkout}"
                raise _create_import_error(package, f"{reason}. Use `forge run` or `forge shell` there")

    def _build_checkout(self, package: str) -> None:
        """Run forge. Raise ImportError unless the build succeeds."""
        import subprocess

        if self._settings["format"] != _FORMAT_VERSION:
            raise _create_import_error(package, "another version of forge opened this shell. Open a new shell")
        try:
            # Run from `/`, so that no file in the user's directory shadows one of forge's modules.
            status = subprocess.call(self._settings["command"], cwd="/", stdin=subprocess.DEVNULL, stdout=2)
        except OSError as error:
            raise _create_import_error(package, f"forge does not start ({error}). Open a new shell") from None
        if status != 0:
            raise _create_import_error(package, "the build failed or was refused. `forge build` shows the reason")

    def _find_built_package(self, package: str) -> ModuleSpec | None:
        """Find `package` with the directories, import hooks and .pth files that the build may have just created."""
        import importlib.util

        changed_entries = [
            entry for entry, signature in self._hook_signatures.items() if _get_hook_signature(entry) != signature
        ]
        for entry in changed_entries:
            sys.path_importer_cache.pop(os.path.abspath(entry), None)
        importlib.invalidate_caches()
        # A hook that an earlier version of forge wrote cannot read this build, so the new one has to take precedence.
        _run_sitecustomize(changed_entries)
        spec = importlib.util.find_spec(package)
        if spec is not None:
            return spec

        import site

        for directory in site.getsitepackages():
            site.addsitedir(directory)
        return importlib.util.find_spec(package)


def _create_import_error(package: str, reason: str) -> ImportError:
    return ImportError(f"forge will not let {package} run without your edits: {reason}.")


def install_finder(settings: dict[str, Any]) -> None:
    """Build before the first import, unless another copy of this module does so already."""
    if not any(hasattr(finder, "is_forge_shell_finder") for finder in sys.meta_path):
        sys.meta_path.insert(0, _BuildOnImportFinder(settings))


def _install_hook() -> None:
    # Another sitecustomize may also run the next one on the path, which must not be this one again.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HOOK_DIRECTORY]
    try:
        _run_sitecustomize(sys.path)
    finally:
        settings_json = os.environ.get("FORGE_SHELL_GUARD")
        if settings_json:
            import json

            install_finder(json.loads(settings_json))


if __name__ == "sitecustomize":
    _install_hook()

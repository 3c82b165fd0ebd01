"""Makes an interpreter import one build. `backends/build_python.py` copies this module next to its settings.

The build's Python reaches it from a `.pth` file, or under `-S` from `forge_bootstrap.py`. Any other Python reaches it
from `sitecustomize.py` or `import_stub.py` on PYTHONPATH. It delays most imports until they are needed.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
# These store `sys.executable` in files that outlive the process, such as the first line of an installed script.
_INSTALLER_MODULES = ("pip._internal", "torchforge")

with open(os.path.join(_DIRECTORY, "forge_settings"), "rb") as _settings_file:
    _settings: dict[str, Any] = marshal.load(_settings_file)

_is_installed = False


def enter_target_environment() -> None:
    """Give the build's Python the prefix and packages of the target Python, then install the hooks."""
    import site

    if _is_installed:
        return
    if sys.base_prefix != _settings["base_prefix"]:
        # PYTHONPATH names the standard library, whose `encodings` then takes precedence over the bootstrap module.
        _run_script(os.path.join(_DIRECTORY, "forge_bootstrap"))
    vars(sys).update(_home=_settings["home"], _base_executable=_settings["base_executable"])
    sys.prefix = _settings["prefix"]
    sys.exec_prefix = _settings["exec_prefix"]
    _set_site_variables()
    # The order is that of `site`: a virtual environment, the user's packages, then the installation.
    directories = site.getsitepackages([sys.prefix]) if sys.prefix != sys.base_prefix else []
    if site.ENABLE_USER_SITE:
        directories.append(site.getusersitepackages())
    directories += site.getsitepackages()
    sys.path += _settings["search_path"]
    for directory in dict.fromkeys(directories):
        if os.path.isdir(directory):
            site.addsitedir(directory)
    install_hooks(_DIRECTORY)
    sys.meta_path.insert(0, _SiteCompletionFinder())


def install_hooks(stub_directory: str) -> None:
    """Install the import hooks unless that is done, and hide the modules in `stub_directory` from imports."""
    global _is_installed
    # The directory stays in `sys.path`, because a parent may pass that list to a child that it starts with `-S`.
    sys.path_importer_cache[stub_directory] = _EmptyFinder()
    if _is_installed:
        return
    _is_installed = True
    is_target = _is_target_python()
    if is_target:
        vars(sys)["_forge_target_executable"] = _settings["target_python"]
        if os.path.dirname(sys.executable) != os.path.dirname(_settings["build_python"]):
            sys.executable = _settings["build_python"]
    sys.meta_path.insert(0, _BuildFinder(is_target))
    if _settings["shell_settings"]:
        shell_hook = _run_script(os.path.join(_DIRECTORY, "forge_shell_hook"))
        shell_hook["install_finder"](_settings["shell_settings"])


def _set_site_variables() -> None:
    import site

    site.PREFIXES[:] = _settings["site_prefixes"]
    site.ENABLE_USER_SITE = _settings["has_user_site"] and site.check_enableusersite()


def _is_target_python() -> bool:
    directories = [os.path.dirname(_settings[name]) for name in ("build_python", "target_python")]
    is_in_directory = os.path.realpath(os.path.dirname(sys.executable or "")) in map(os.path.realpath, directories)
    return is_in_directory and list(sys.version_info[:2]) == _settings["version"]


def _run_script(path: str) -> dict[str, Any]:
    """Run `path` and return its globals. Cached bytecode could be stale, because it records only whole seconds."""
    script_globals = {"__name__": "forge_import_hook", "__file__": path}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), script_globals)
    return script_globals


class _EmptyFinder:
    def find_spec(self, name: str, target: object = None) -> None:
        return None


class _SiteCompletionFinder:
    """Runs when `site` imports `sitecustomize`. Before Python 3.15, it has by then repeated and reset some work."""

    def __init__(self) -> None:
        self._has_run = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "sitecustomize" and not self._has_run:
            self._has_run = True
            sys.path[:] = dict.fromkeys(sys.path)
            _set_site_variables()


class _BuildFinder:
    """Runs the build's hook before the first import of one of its packages. Without the hook, that import fails."""

    def __init__(self, is_target: bool) -> None:
        self._is_target = is_target
        self._has_run = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _INSTALLER_MODULES and self._is_target:
            sys.executable = _settings["target_python"]
        if name not in _settings["packages"] or self._has_run or not _settings["hook"] or not self._uses_build():
            return None
        if not os.path.exists(_settings["hook"]):
            reason = f"the build in {_settings['build_dir']} is missing. Run `forge build`"
            raise ImportError(f"forge will not let {name} run without your edits: {reason}.")

        import importlib.util

        _run_script(_settings["hook"])
        self._has_run = True
        return importlib.util.find_spec(name)

    def _uses_build(self) -> bool:
        """Return whether this interpreter imports the build. Those of other environments inherit PYTHONPATH too."""
        return self._is_target or os.path.realpath(_settings["package_parent"]) in map(os.path.realpath, sys.path)

"""Verifies a wheel by installing it into a temporary virtual environment and importing it outside the checkout."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import Finding, ForgeError
from torchforge.diagnose.explain import explain_text
from torchforge.discovery.loader import trace_load
from torchforge.discovery.python import TargetPython
from torchforge.distribution.wheel_format import unpack_wheel
from torchforge.runtime.elf import read_linkage
from torchforge.tools.process import run_captured

_TIMEOUT_SECONDS = 600
# These could make the import succeed in this shell only.
_SEARCH_PATH_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONHOME")
_IMPORT_SCRIPT = """
import importlib, sys
for name in sys.argv[1:]:
    print(importlib.import_module(name).__file__)
"""


class VerifiedWheel(NamedTuple):
    path: Path
    external_libraries: dict[str, Path | None]
    """For each shared library that the wheel needs and does not contain, its path on this machine, if it has one."""


class _TemporaryVenv(NamedTuple):
    directory: Path
    site_directory: Path
    environment: dict[str, str]
    """The environment variables of the processes that run in it."""

    @property
    def python(self) -> Path:
        return self.directory / "bin/python"


def verify_wheel(
    pending_wheel: Path, python: TargetPython, package: str, root: Path, *, import_first: str = ""
) -> VerifiedWheel:
    """Check that `package` imports from `pending_wheel`, whose file name starts with a dot, and remove that dot.

    `root` is the checkout that it was built from, and `import_first` a module to import before `package`. If the check
    fails, the wheel is deleted and ForgeError is raised.
    """
    final_path = pending_wheel.with_name(pending_wheel.name.removeprefix("."))
    modules = [import_first, package] if import_first else [package]
    try:
        with tempfile.TemporaryDirectory(prefix=".forge-trial-", dir=pending_wheel.parent) as directory:
            venv = _create_venv(Path(directory), python, root)
            # The installer parses the wheel's file name, so it needs the final one.
            wheel_link = venv.directory / final_path.name
            wheel_link.symlink_to(pending_wheel.absolute())
            unpack_wheel(wheel_link, venv.python, venv.site_directory, venv.python.parent, extra_metadata={})
            _check_import(venv, modules)
            external_libraries = _find_external_libraries(venv)
            _reject_build_directory_libraries(external_libraries, root)
        return VerifiedWheel(pending_wheel.replace(final_path), external_libraries)
    finally:
        pending_wheel.unlink(missing_ok=True)


def _create_venv(directory: Path, python: TargetPython, root: Path) -> _TemporaryVenv:
    """Create a virtual environment in `directory` that sees the packages of `python`, except the checkout `root`."""
    environment = {name: value for name, value in os.environ.items() if name not in _SEARCH_PATH_VARIABLES}
    result = run_captured(
        [python.executable, "-m", "venv", "--without-pip", directory], env=environment, timeout=_TIMEOUT_SECONDS
    )
    site_directory = next(directory.glob("lib/*/site-packages"), None)
    if site_directory is None:
        raise ForgeError(
            "wheel-broken",
            f"{python.executable} could not create a virtual environment to verify the wheel in.",
            evidence=result.output,
            fix="Install the target Python's venv module.",
        )
    # This supplies the wheel's requirements. It does not activate the editable install, because Python ignores the
    # `.pth` files in a directory that another `.pth` file adds.
    search_path = [entry for entry in python.search_path if entry.resolve() != root]
    (site_directory / "target-python.pth").write_bytes(b"".join(os.fsencode(entry) + b"\n" for entry in search_path))
    return _TemporaryVenv(directory, site_directory, environment)


def _check_import(venv: _TemporaryVenv, modules: Sequence[str]) -> None:
    """Raise ForgeError unless all `modules` import in `venv`, and the last one comes from its own site-packages."""
    result = run_captured(
        [venv.python, "-c", _IMPORT_SCRIPT, *modules],
        cwd=venv.directory,
        env=venv.environment,
        timeout=_TIMEOUT_SECONDS,
    )
    if result.ok and Path(result.stdout.splitlines()[-1]).is_relative_to(venv.site_directory):
        return
    root_causes = [finding for finding in explain_text(result.output) if finding.severity == "error"]
    cause = f"{modules[-1]} does not import from the wheel outside the checkout, so the wheel was deleted."
    raise ForgeError.from_findings([*root_causes, Finding("wheel-broken", "error", cause)])


def _find_external_libraries(venv: _TemporaryVenv) -> dict[str, Path | None]:
    """Return the path that the dynamic loader finds for each library that the installed wheel needs and lacks."""
    wheel_libraries = []
    needed_names: set[str] = set()
    for file in venv.site_directory.rglob("*.so*"):
        dependencies = read_linkage(file).needed
        if dependencies:
            wheel_libraries.append(file)
            needed_names.update(dependencies)
    external_names = needed_names - {file.name for file in wheel_libraries}
    relative_paths = [f"./{file.relative_to(venv.site_directory)}" for file in wheel_libraries]
    loaded_paths = trace_load(venv.python, relative_paths, venv.site_directory, venv.environment).loaded
    return {name: loaded_paths.get(name) for name in sorted(external_names)}


def _reject_build_directory_libraries(libraries: Mapping[str, Path | None], root: Path) -> None:
    build_directory = root / "build"
    paths = [str(path) for path in libraries.values() if path and path.is_relative_to(build_directory)]
    if paths:
        raise ForgeError(
            "wheel-broken",
            f"The wheel loads libraries from the build directory {build_directory}.",
            evidence="\n".join(paths),
            fix="Add those libraries to the package's install rules.",
        )

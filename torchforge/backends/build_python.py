"""The build's Python: a small virtual environment that imports one build, whatever its variables and flags are.

It has the prefix and the packages of the target Python. It is stored outside the build directory: if `forge clean`
could remove it, `python` in a running `forge run` or `forge shell` would become the plain target Python.
"""

import json
import marshal
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import tempfile

from torchforge.backends.interface import ImportSettings
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY, get_user_cache_directory
from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted
from torchforge.resolve.configuration import Configuration
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, write_if_changed
from torchforge.runtime.locks import acquire_lock
from torchforge.tools.process import run_captured

_ENVIRONMENT_ENTRY = re.compile(r".*/forge-python-[0-9a-f]{16}/(bin|lib/[^/]+/site-packages)")
_SCRIPTS_DIRECTORY = TARGET_SCRIPTS_DIRECTORY / "build_python"
_STUB_SCRIPT = _SCRIPTS_DIRECTORY / "import_stub.py"
_BOOTSTRAP_SCRIPT = _SCRIPTS_DIRECTORY / "forge_bootstrap.py"
_COPIED_SCRIPTS = {
    "forge_startup.py": _SCRIPTS_DIRECTORY / "forge_startup.py",
    "sitecustomize.py": _SCRIPTS_DIRECTORY / "sitecustomize.py",
    "forge_shell_hook": TARGET_SCRIPTS_DIRECTORY / "shell_hook/sitecustomize.py",
}
_PROBE_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "probes/describe_site.py"
_MARSHAL_VERSION = 4
_MAX_SCRIPT_HEADER_LENGTH = 1024
# pip and uv write the second form if the interpreter's path is long or contains a space.
_SCRIPT_INTERPRETER = re.compile(rb"#!/bin/sh\n'''exec' ['\"]?(/.*?)['\"]? \"\$0\"|#! ?(/\S+)")
# PYTHONPATH may name the startup module of another build, so this directory goes first for the import.
_PTH_TEMPLATE = (
    "import sys; sys.path.insert(0, {directory!a}); import forge_startup; del sys.path[0]; "
    "forge_startup.enter_target_environment()\n"
)
# The second line is a command to sh and a string to Python, so `python $(which pytest)` works too.
_WRAPPER_TEMPLATE = """\
#!/bin/sh
"exec" "${{0%/*}}/python" "$0" "$@"
import os, runpy, sys
if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    sys.path[0] = os.path.dirname(os.path.realpath({script!a}))
runpy.run_path({script!a}, run_name="__main__")
"""


def activate_build_python(
    environment: Mapping[str, str], configuration: Configuration, settings: ImportSettings
) -> dict[str, str]:
    """Create or update the build's Python, and return `environment` with it in place of any other build's.

    It goes first on PATH. Its hooks also go on PYTHONPATH, for a child that runs the target Python by its path.
    """
    directory = _select_directory(configuration, settings)
    site_directory = _update_environment(directory, configuration, settings)
    activated_environment = dict(environment)
    for variable, entry in (("PATH", directory / "bin"), ("PYTHONPATH", site_directory)):
        inherited_entries = environment[variable].split(os.pathsep) if environment.get(variable) else []
        kept_entries = [inherited for inherited in inherited_entries if not _ENVIRONMENT_ENTRY.fullmatch(inherited)]
        activated_environment[variable] = os.pathsep.join([str(entry), *kept_entries])
    return activated_environment


def get_child_python(environment: Mapping[str, str], target_python: Path) -> Path:
    """Return the build's Python that is active in `environment`, or else `target_python`."""
    first_entry = environment.get("PATH", "").partition(os.pathsep)[0]
    if _ENVIRONMENT_ENTRY.fullmatch(first_entry):
        return Path(first_entry, "python")
    return target_python


def _select_directory(configuration: Configuration, settings: ImportSettings) -> Path:
    parent_directory = get_user_cache_directory() / "pythons"
    existing_ancestor = next(path for path in (parent_directory, *parent_directory.parents) if os.path.exists(path))
    if not os.access(existing_ancestor, os.W_OK) or not existing_ancestor.is_dir():
        parent_directory = _create_private_temporary_directory()
    if os.pathsep in str(parent_directory):
        cause = f"The path {parent_directory} contains a colon, so it cannot be added to PATH."
        raise ForgeError("bad-path", cause, fix="Set XDG_CACHE_HOME to a writable directory without one.")
    paths = [configuration.build_dir, configuration.python.path, *settings.search_path]
    identity = [list(map(str, paths)), bool(settings.shell_settings)]
    return parent_directory / f"forge-python-{compute_json_digest(identity)}"


def _create_private_temporary_directory() -> Path:
    """Return a directory with a stable name that only this user can modify, because Python runs the code in it."""
    directory = Path(tempfile.gettempdir(), f"torchforge-pythons-{os.getuid()}")
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        cause = f"{get_user_cache_directory()} is not writable, and {directory} is not a private directory of yours."
        raise ForgeError("bad-path", cause, fix="Set XDG_CACHE_HOME to a writable directory.")
    return directory


def _update_environment(directory: Path, configuration: Configuration, settings: ImportSettings) -> Path:
    """Write the environment in `directory` unless it is current, and return its site-packages directory."""
    target_python = configuration.python.path
    inputs = [target_python, target_python.parent, target_python.parents[1] / "pyvenv.cfg"]
    inputs += [*_COPIED_SCRIPTS.values(), _STUB_SCRIPT, _BOOTSTRAP_SCRIPT, _PROBE_SCRIPT, Path(__file__)]
    stamp_path = directory / "stamp"
    stamp_key = repr([settings, list(map(get_file_signature, inputs))])
    with acquire_lock(directory / "lock"):
        # A cache cleaner may have removed some of the files.
        written_paths = disk_cache.load_entry(stamp_path, stamp_key)
        if not written_paths or not all(map(os.path.exists, written_paths)):
            written_paths = list(map(str, _write_environment(directory, configuration, settings)))
            disk_cache.save_entry(stamp_path, stamp_key, written_paths)
    return Path(written_paths[0])


def _write_environment(directory: Path, configuration: Configuration, settings: ImportSettings) -> list[Path]:
    """Return the site-packages directory, followed by the files that were written."""
    target_python = configuration.python.path
    description = _describe_site(target_python)
    site_directory = directory / description["site_directory"]
    startup_settings = description | {
        "target_python": str(target_python),
        "build_python": str(directory / "bin/python"),
        "build_dir": str(configuration.build_dir),
        "packages": list(settings.packages),
        "package_parent": str(settings.package_parent),
        "hook": str(settings.hook or ""),
        "search_path": list(map(str, settings.search_path)),
        "shell_settings": settings.shell_settings,
    }
    proxy_prefix = directory / "base"
    bootstrap_arguments = (str(proxy_prefix), description["base_prefix"], str(site_directory), list(settings.packages))
    bootstrap_source = f"{_BOOTSTRAP_SCRIPT.read_text()}\n\nleave_proxy_installation{bootstrap_arguments!a}\n"
    proxy_paths = _write_proxy_installation(proxy_prefix, target_python, description, bootstrap_source)
    interpreter = proxy_prefix / "bin" / target_python.resolve().name if proxy_paths else target_python
    home = interpreter.parent if proxy_paths else description["home"]
    contents: dict[Path, str | bytes] = {
        site_directory / "forge_bootstrap": bootstrap_source,
        site_directory / "forge_settings": marshal.dumps(startup_settings, _MARSHAL_VERSION),
        **{site_directory / name: script.read_bytes() for name, script in _COPIED_SCRIPTS.items()},
        **{site_directory / f"{package}.py": _STUB_SCRIPT.read_bytes() for package in settings.packages},
        site_directory / "forge.pth": _PTH_TEMPLATE.format(directory=str(site_directory)),
        directory / "pyvenv.cfg": f"home = {home}\ninclude-system-site-packages = false\n",
    }
    for path, content in contents.items():
        write_if_changed(path, content)
    programs = _write_programs(directory / "bin", target_python, interpreter, description["version"])
    return [site_directory, *contents, *proxy_paths, *programs]


def _write_proxy_installation(
    proxy_prefix: Path, target_python: Path, description: Mapping[str, Any], bootstrap_source: str
) -> list[Path]:
    """Write the installation that `forge_bootstrap.py` describes, and return its files.

    Return no files for a Python without the standard layout, such as one that runs from CPython's build directory.
    """
    base_prefix = Path(description["base_prefix"])
    standard_library = Path(description["standard_library"])
    archive = Path(description["standard_library_archive"])
    if archive.parent != standard_library.parent or not archive.is_relative_to(base_prefix):
        return []
    # Python accepts a directory in place of the archive.
    bootstrap_path = proxy_prefix / archive.relative_to(base_prefix) / "encodings.py"
    write_if_changed(bootstrap_path, bootstrap_source)
    links = {
        proxy_prefix / standard_library.relative_to(base_prefix): standard_library,
        proxy_prefix / "include": base_prefix / "include",
        # Python searches for its prefix from the target of its link, but does not resolve a link to a directory.
        proxy_prefix / "bin": target_python.resolve().parent,
    }
    for link, target in links.items():
        _update_link(link, target)
    return [bootstrap_path, *filter(os.path.exists, links)]


def _update_link(link: Path, target: Path) -> None:
    """Point `link` at `target` atomically. If it were briefly missing, PATH would lead to the target Python."""
    if not (link.is_symlink() and link.readlink() == target):
        temporary_link = link.with_name(f".{link.name}.new")
        temporary_link.unlink(missing_ok=True)
        temporary_link.symlink_to(target)
        temporary_link.replace(link)


def _describe_site(target_python: Path) -> dict[str, Any]:
    result = run_captured([target_python, "-I", _PROBE_SCRIPT])
    if not result.ok:
        raise ForgeError(
            "python-not-found",
            f"The target Python {target_python} does not run.",
            evidence=result.output[-500:],
            fix="Repair it, or select another with `forge configure --python EXE`.",
        )
    description: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    return description


def _write_programs(bin_directory: Path, target_python: Path, interpreter: Path, version: list[int]) -> list[Path]:
    """Write the links to `interpreter` and a wrapper for each console script of `target_python`. Return their paths."""
    bin_directory.mkdir(exist_ok=True)
    interpreter_names = {"python", "python3", f"python{version[0]}.{version[1]}", target_python.name}
    programs = [bin_directory / name for name in interpreter_names]
    for link in programs:
        _update_link(link, interpreter)
    for script in glob_sorted(target_python.parent, "*"):
        if script.name not in interpreter_names and _is_console_script(script, target_python):
            wrapper = bin_directory / script.name
            write_if_changed(wrapper, _WRAPPER_TEMPLATE.format(script=str(script)), mode=0o755)
            programs.append(wrapper)
    for obsolete_program in set(bin_directory.iterdir()) - set(programs):
        obsolete_program.unlink()
    return programs


def _is_console_script(path: Path, target_python: Path) -> bool:
    """Return whether `path` is an executable whose first line names `target_python`, under any of its names."""
    if not path.is_file() or not os.access(path, os.R_OK | os.X_OK):
        return False
    with path.open("rb") as file:
        match = _SCRIPT_INTERPRETER.match(file.read(_MAX_SCRIPT_HEADER_LENGTH))
    if not match:
        return False
    interpreter = Path(os.fsdecode(match[1] or match[2]))
    if not interpreter.name.startswith("python") or interpreter.parent.resolve() != target_python.parent.resolve():
        return False
    # A virtual environment has one Python, which may be copied to each name. /usr/bin may have several.
    return (target_python.parents[1] / "pyvenv.cfg").exists() or interpreter.resolve() == target_python.resolve()

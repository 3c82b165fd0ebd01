"""The scripts that a command runs and the modules that they import, found without running them."""

from __future__ import annotations

import glob
import os
import re
import shlex

from torchforge.runtime.files import read_bytes_if_readable, remove_files
from torchforge.runtime.incremental.programs import resolve_programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_SCRIPT_SUFFIXES = (".py", ".sh", ".cmake", ".pl")
_OUTPUT_FLAG_PREFIXES = ("-o", "--out", ">")
# The groups are the module after `from`, and the names after `import`.
_IMPORT_STATEMENT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.M)
# The groups are the path in `file(READ)` or `file(STRINGS)`, and the arguments of `execute_process()`.
_CMAKE_READ_COMMAND = re.compile(r"^[ \t]*(?:file\s*\(\s*(?:READ|STRINGS)\s+(\S+)|execute_process\s*\(([^)]*))", re.M)


def remove_bytecode(module_paths: Iterable[str]) -> None:
    """Remove the cached bytecode of `module_paths`, which Python reuses after a same-size edit in the same second."""
    for path in module_paths:
        directory, name = os.path.split(path)
        prefix = f"{directory}/__pycache__/{name.removesuffix('.py')}"
        remove_files(*glob.glob(f"{glob.escape(prefix)}.*.pyc"))


class ScriptFinder:
    """Find scripts and modules in the checkout at `root`. Imports of `package`, the build's product, are ignored."""

    def __init__(self, root: str, package: str) -> None:
        self._root = root
        self._package = package
        self._cached_imports: dict[tuple[str, str], list[str]] = {}

    def find_command_inputs(self, command: str, working_directory: str) -> list[str]:
        """Return the programs and scripts that the shell `command` runs, and the modules that the scripts import."""
        try:
            arguments = shlex.split(command)
        except ValueError:
            arguments = command.split()
        inputs: list[str] = []
        for previous, argument in zip(["&&", *arguments], arguments):
            path = os.path.normpath(os.path.join(working_directory, argument))
            is_script_name = argument.endswith(_SCRIPT_SUFFIXES) and not previous.startswith(_OUTPUT_FLAG_PREFIXES)
            if previous == "cd":
                working_directory = path
            elif previous == "-m":
                module_files = _find_module_files(argument, [working_directory])
                module_files += _find_module_files(f"{argument}.__main__", [working_directory])
                inputs += self._add_transitive_imports(module_files, working_directory)
            elif is_script_name and os.path.isfile(path):
                inputs += self._add_transitive_imports([path], os.path.dirname(path))
            elif previous == "&&" and "/" in argument:
                inputs += resolve_programs([path])
        return list(dict.fromkeys(inputs))

    def find_listfile_inputs(self, listfile: str) -> list[str]:
        """Return the checkout's files that `listfile` names in `file(READ)`, `file(STRINGS)` or `execute_process()`.

        CMake does not list those as inputs of the configure.
        """
        inputs: list[str] = []
        for read_argument, process_arguments in _CMAKE_READ_COMMAND.findall(_read_script(listfile)):
            # The value of a leading `${VARIABLE}/` is unknown, so both likely directories are tried.
            tokens = (read_argument or process_arguments).split()
            arguments = [re.sub(r"^\$\{\w+\}/", "", token.strip('"')) for token in tokens]
            for directory in {os.path.dirname(listfile), self._root}:
                if read_argument:
                    path = os.path.normpath(os.path.join(directory, arguments[0]))
                    if os.path.isfile(path):
                        inputs.append(path)
                else:
                    # The empty first argument keeps the keyword COMMAND from being parsed as the program.
                    inputs += self.find_command_inputs(shlex.join(["", *arguments]), directory)
        return [path for path in inputs if path.startswith(f"{self._root}/")]

    def _add_transitive_imports(self, scripts: list[str], search_directory: str) -> list[str]:
        """Return `scripts` and all the modules that they import. `search_directory` is the first on `sys.path`."""
        queue = list(scripts)
        visited = set(scripts)
        for script in queue:
            for path in self._get_direct_imports(script, search_directory):
                if path not in visited:
                    visited.add(path)
                    queue.append(path)
        return queue

    def _get_direct_imports(self, script: str, search_directory: str) -> list[str]:
        if not script.endswith(".py") or script.startswith(f"{self._root}/.forge/"):
            return []
        key = (script, search_directory)
        if key not in self._cached_imports:
            self._cached_imports[key] = list(self._parse_imports(script, search_directory))
        return self._cached_imports[key]

    def _parse_imports(self, script: str, search_directory: str) -> Iterator[str]:
        for from_module, import_list in _IMPORT_STATEMENT.findall(_read_script(script)):
            module_names = re.findall(r"(?:^\(?|,)\s*([\w.]+)", re.sub(r"#.*", "", import_list))
            if from_module:
                # Each imported name may be a submodule.
                module_names = [from_module, *(f"{from_module}.{name}" for name in module_names)]
            relative_level = len(from_module) - len(from_module.lstrip("."))
            directories = [search_directory, self._root]
            if relative_level:
                directories = [os.path.normpath(script + "/.." * relative_level)]
            for name in module_names:
                if name.partition(".")[0] != self._package:
                    yield from _find_module_files(name.strip("."), directories)


def _read_script(path: str) -> str:
    return os.fsdecode(read_bytes_if_readable(path))


def _find_module_files(module_name: str, directories: list[str]) -> list[str]:
    """Return the files in `directories` that importing `module_name` runs, including those of its parent packages."""
    components = module_name.split(".")
    files = []
    for directory in directories:
        for depth in range(1, len(components) + 1):
            stem = os.path.join(directory, *components[:depth]).rstrip("/")
            files += [path for path in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(path)]
    return files

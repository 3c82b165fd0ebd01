"""Run the user's test command in the bisection's checkout."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.project.child_process import locate_program
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import write_atomically
from torchforge.tools import git, process
from torchforge.workflows.worktrees.revisions import list_modified_paths

_ELF_MAGIC = b"\x7fELF"
_SCRIPT_SUFFIXES = (".py", ".sh")
_SHA256_LENGTH = 64


class UncommittedFile(NamedTuple):
    content: bytes
    mode: int


class BisectCommand:
    """A command that was given in the user's checkout, with its paths translated to another checkout.

    It cannot run in the user's checkout, because Python would import the package from there.
    """

    def __init__(self, root: Path, cwd: Path, arguments: Sequence[str]) -> None:
        self._root = root
        self._cwd = cwd.resolve()
        self._arguments = list(arguments)
        self._checkout_paths: dict[str, str] = {}
        """For each argument that names a file of the checkout, its path relative to the root."""
        self._external_files: dict[str, Path] = {}
        """For each argument that names any other file, its absolute path."""
        for argument in arguments:
            file = self._resolve_file(argument)
            if file is None:
                continue
            # A virtual environment inside the checkout does not exist in the other checkout.
            is_venv_program = (file.parent.parent / "pyvenv.cfg").exists()
            if file.is_relative_to(root) and not is_venv_program:
                self._checkout_paths[argument] = str(file.relative_to(root))
            else:
                self._external_files[argument] = file
        self.uncommitted_files = _read_uncommitted_files(root, list(self._checkout_paths.values()))
        """The files to copy into the other checkout, by relative path. An example is a script that reproduces a bug."""

    def compute_fingerprint(self) -> object:
        """Return a JSON value that changes with the command and with its known inputs from outside the commits."""
        contents = [file.content for file in self.uncommitted_files.values()]
        contents += [file.read_bytes() for file in self._external_files.values() if file.suffix in _SCRIPT_SUFFIXES]
        return [self._arguments, str(self._cwd), [compute_digest(content, _SHA256_LENGTH) for content in contents]]

    def run_in_checkout(
        self, root: Path, python: Path, environment: Mapping[str, str], on_line: Callable[[str], None]
    ) -> int:
        """Run the command in the checkout at `root`. Return its exit status, which is negative for a signal."""
        cwd = root / self._cwd.relative_to(self._root)
        cwd.mkdir(parents=True, exist_ok=True)
        for path, file in self.uncommitted_files.items():
            write_atomically(root / path, file.content, mode=file.mode)
        program_name, *arguments = (self._translate_argument(argument, root) for argument in self._arguments)
        program = locate_program(program_name, python, cwd, environment)
        return process.run_streamed([program, *arguments], on_line, cwd=cwd, env=environment)

    def _resolve_file(self, argument: str) -> Path | None:
        """Return the file that `argument` names as a path or a pytest node ID, or None if it names no file."""
        path = Path(os.path.normpath(self._cwd / argument.partition("::")[0]))
        if not os.path.isfile(path):
            return None
        if path.is_relative_to(self._root):
            return path
        return path.parent.resolve() / path.name

    def _translate_argument(self, argument: str, root: Path) -> str:
        """Return `argument` as it must be written for a command that runs in the checkout at `root`."""
        path, separator, node_id = argument.partition("::")
        if os.sep not in path:
            return argument
        if argument in self._checkout_paths:
            return f"{root / self._checkout_paths[argument]}{separator}{node_id}"
        if argument in self._external_files:
            return f"{self._external_files[argument]}{separator}{node_id}"
        return argument


def _read_uncommitted_files(root: Path, paths: list[str]) -> dict[str, UncommittedFile]:
    """Read those of `paths` that are untracked or modified."""
    if not paths:
        return {}
    tracked_paths = git.list_tracked_files(root, paths) or set()
    committed_paths = tracked_paths - set(list_modified_paths(root, "HEAD"))
    files = {}
    for path in paths:
        file = root / path
        # A compiled program, such as a C++ test, must come from the build of each commit.
        if path not in committed_paths and not _is_elf_file(file):
            files[path] = UncommittedFile(file.read_bytes(), file.stat().st_mode & 0o777)
    return files


def _is_elf_file(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_ELF_MAGIC)) == _ELF_MAGIC

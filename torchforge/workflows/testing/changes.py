"""Find the changed files, and the definitions and operators that each change affects."""

import re
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.tools import git
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.suite import IDENTIFIER

_DOCUMENTATION_SUFFIXES = (".md", ".rst", ".png", ".svg")
# Untracked files with other suffixes are logs, traces and similar output.
_SOURCE_SUFFIXES = (".py", ".pyi", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh", ".mm", ".metal", ".yaml", ".in")
_HUNK_HEADER = re.compile(r"^@@ \S+ \+(?P<start>[0-9]+)(?:,(?P<count>[0-9]+))? @@", re.MULTILINE)
_CHANGED_LINE = re.compile(r"^(?!\+\+\+ |--- )[+-](.*)", re.MULTILINE)
_PYTHON_DEFINITION = re.compile(r" {0,4}(?:async def|def|class) (\w+)")
# In PyTorch these start in the first column: an operator's YAML entry, a defining macro, and a C++ function.
_NATIVE_DEFINITION = re.compile(r"- (?:func|name): (\w+)|[A-Z_0-9]+\((\w+)|(?:\w[\w:<>,&* ]*[ &*:])?(\w+)\(")
_MAX_DIFFED_FILES = 100


class FileChange(NamedTuple):
    path: str
    symbols: tuple[str, ...] = ()
    """The definitions that contain the changed lines."""
    operators: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()
    """The identifiers in the added and removed lines."""


def is_code(path: str) -> bool:
    return not path.endswith(_DOCUMENTATION_SUFFIXES)


def find_merge_base(root: Path, base_revision: str) -> str:
    """Return the commit that the changes since `base_revision` are relative to."""
    return git.check_output(root, "merge-base", "--end-of-options", base_revision, "HEAD")


def list_changed_files(root: Path, base_revision: str) -> list[str]:
    """Return the files that differ from `base_revision`, and the untracked sources, relative to `root`."""
    modified_paths = filter(None, _run_diff(root, base_revision, "--name-only", "-z").split("\0"))
    new_paths = [path for path in git.list_untracked_files(root, ()) if path.endswith(_SOURCE_SUFFIXES)]
    return sorted({*modified_paths, *new_paths})


def read_changes(
    root: Path, paths: list[str], base_revision: str | None, operator_tests: OperatorTests
) -> list[FileChange]:
    """Describe the change to each of `paths`. Without `base_revision`, each file counts as changed entirely."""
    changes = []
    for path in paths:
        diff = ""
        if base_revision and len(paths) <= _MAX_DIFFED_FILES:
            diff = _run_diff(root, base_revision, "--unified=0", "--no-color", "--no-ext-diff", path=path)
        definitions = _find_changed_definitions(root, path, diff)
        symbols = tuple(dict.fromkeys(filter(None, definitions)))
        operators = tuple(operator_tests.find_implemented_operators(path, definitions))
        identifiers = IDENTIFIER.findall("\n".join(_CHANGED_LINE.findall(diff)))
        changes.append(FileChange(path, symbols, operators, tuple(dict.fromkeys(identifiers))))
    return changes


def _find_changed_definitions(root: Path, path: str, diff: str) -> list[str]:
    """Return the name of the definition that contains each changed line, or "" for a line outside any."""
    changed_line_numbers = _find_changed_line_numbers(diff)
    if not changed_line_numbers:
        return []
    definition_pattern = _PYTHON_DEFINITION if path.endswith(".py") else _NATIVE_DEFINITION
    definitions = []
    current_definition = ""
    for line_number, line in enumerate(read_text_if_readable(root / path).split("\n"), start=1):
        match = definition_pattern.match(line)
        if match:
            current_definition = next(filter(None, match.groups()))
        if line_number in changed_line_numbers:
            definitions.append(current_definition)
        if line.startswith("}"):
            current_definition = ""
    return definitions


def _find_changed_line_numbers(diff: str) -> set[int]:
    line_numbers: set[int] = set()
    for hunk in _HUNK_HEADER.finditer(diff):
        start = int(hunk["start"])
        # A deletion has a count of 0, and is attributed to the preceding line.
        line_count = max(int(hunk["count"] or 1), 1)
        line_numbers.update(range(start, start + line_count))
    return line_numbers


def _run_diff(root: Path, base_revision: str, *options: str, path: str = ".") -> str:
    """Diff the working tree against the merge base of HEAD and `base_revision`."""
    arguments = ("--relative", "--no-renames", "--merge-base", *options, "--end-of-options", base_revision, "--", path)
    result = git.run_command(root, "--literal-pathspecs", "diff", *arguments)
    if not result.ok:
        raise ForgeError(
            "changes-unknown",
            f"git cannot determine what changed since {base_revision}.",
            evidence=result.stderr.strip().partition("\n")[0],
            fix="--edited and --changed need a git checkout, and --since needs a commit or branch of that checkout.",
        )
    return result.stdout

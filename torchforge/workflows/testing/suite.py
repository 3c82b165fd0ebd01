"""Index the test files by reading them as text. Importing PyTorch's whole test suite takes many minutes."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchforge.common.files import read_text_if_readable
from torchforge.runtime.files import get_file_signature
from torchforge.workflows.testing.index_cache import load_index, save_index

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{3,}")
_TEST_DIRECTORIES = ("test", "tests")
_IGNORED_DIRECTORIES = ("__pycache__", "build")
_TEST_FILE_PATH = re.compile(r"tests?/(?!run_test\.py)(?:.*/)?(?:test_[^/]*|[^/]*_test)\.py")
_TEST_CODE_PATH = re.compile(r"tests?/|[^/]+/testing/_internal/")
# These two start with a newline, which the regular expression engine finds faster than a multiline `^`.
_TEST_DEFINITION = re.compile(r"\n[ \t]*(?:(?:async )?def (test\w*)|class (\w+))")
_IMPORT_STATEMENT = re.compile(r"\n[ \t]*(?:from ([\w.]+) import (\([^)]*|.*)|import ([\w.]+))")
_OWNERS_COMMENT = re.compile(r"# Owner\(s\): *\[(.*)\]")
_OWNERS_SEARCH_LENGTH = 1000
_MAX_OUTDATED_FILES = 20


class IndexedFile(NamedTuple):
    """The index entry of one test file. Lists are stored as space-separated strings, which load faster."""

    signature: str
    line_count: int
    test_names: str
    """The names of its test functions and classes, in lower case."""
    imports: str
    """The dotted names that it imports."""
    identifiers: str
    owners: str
    """The labels in its `# Owner(s):` comment, such as `module: autograd`."""
    has_operator_tests: bool
    """Whether it generates tests from the OpInfo database with `@ops`."""


def is_test_file(path: str) -> bool:
    return bool(_TEST_FILE_PATH.fullmatch(path))


def is_top_level_test(path: str) -> bool:
    """Return whether the test file `path` is directly in the test directory, and not in a subdirectory."""
    return path.count("/") == 1


def is_test_code(path: str) -> bool:
    """Return whether `path` is a test, or a helper or data file that only tests use."""
    return bool(_TEST_CODE_PATH.match(path))


class SuiteIndex:
    """The test files of the checkout at `root`, which are read on first use. All paths are relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def files(self) -> dict[str, IndexedFile]:
        root = self.root
        files = {}
        cached_files = {path: IndexedFile(*fields) for path, fields in (load_index(root, "suite") or {}).items()}
        for path in sorted(_find_test_files(root)):
            signature = get_file_signature(f"{root}/{path}")
            file = cached_files.get(path)
            if file is None or file.signature != signature:
                file = _index_file(root / path, signature)
            files[path] = file
        if files != cached_files:
            save_index(root, "suite", {path: tuple(file) for path, file in files.items()})
        return files

    def find_files_with_identifier(self, identifier: str, max_count: float = math.inf) -> list[str]:
        """Return the files that contain `identifier`, or none if there are more than `max_count`."""
        snapshot_paths, positions_by_identifier, changed_files = self._identifier_index
        positions = positions_by_identifier.get(identifier, "")
        if len(positions) > max_count + _MAX_OUTDATED_FILES:
            return []
        paths = list(filter(None, map(snapshot_paths.__getitem__, map(ord, positions))))
        paths += [path for path, identifiers in changed_files.items() if identifier in identifiers]
        return paths if len(paths) <= max_count else []

    def find_importing_files(self, module_names: Collection[str]) -> set[str]:
        return {
            path
            for name in module_names
            for path, file in self.files.items()
            if name in file.imports and name in file.imports.split()
        }

    def has_identifier(self, path: str, names: Collection[str]) -> bool:
        """Return whether the test file `path` may contain one of `names`. Very short names are not indexed."""
        if not all(map(IDENTIFIER.fullmatch, names)):
            return True
        return not set(names).isdisjoint(self.files[path].identifiers.split())

    @cached_property
    def _identifier_index(self) -> tuple[list[str], dict[str, str], dict[str, set[str]]]:
        """A stored inverted index, and the identifiers of the few files that have changed since it was computed.

        The index has the positions of the files that contain each identifier, as the code points of one string, which
        loads several times faster than a list. The path at the position of an outdated file is empty.
        """
        signatures = {path: file.signature for path, file in self.files.items()}
        index = load_index(self.root, "identifiers")
        if index is None or len(signatures.items() - index["signatures"].items()) > _MAX_OUTDATED_FILES:
            positions: dict[str, list[str]] = defaultdict(list)
            for position, file in enumerate(self.files.values()):
                character = chr(position)
                for identifier in file.identifiers.split():
                    positions[identifier].append(character)
            index = {"signatures": signatures, "positions": {name: "".join(codes) for name, codes in positions.items()}}
            save_index(self.root, "identifiers", index)
        paths = [path if signatures.get(path) == signature else "" for path, signature in index["signatures"].items()]
        changed_files = {path: set(self.files[path].identifiers.split()) for path in sorted(signatures.keys() - paths)}
        return paths, index["positions"], changed_files

    def get_entry_point(self, path: str) -> str:
        """Return the top-level file that imports the tests of `path`, or else `path`.

        Running both files would run those tests twice.
        """
        return self._importing_files.get(path, path)

    def list_imported_files(self, path: str) -> list[str]:
        """Return the test files whose entry point is the other file `path`."""
        return [imported_path for imported_path, importer in self._importing_files.items() if importer == path]

    @cached_property
    def _importing_files(self) -> dict[str, str]:
        """For each test file in a subdirectory that a top-level file imports, the path of that top-level file."""
        importing_files = {}
        for path in filter(is_top_level_test, self.files):
            directory = os.path.dirname(path)
            for module in self.files[path].imports.split():
                imported_path = f"{directory}/{module.replace('.', '/')}.py"
                if "." in module and imported_path in self.files:
                    importing_files[imported_path] = path
        return importing_files


def _find_test_files(root: Path) -> Iterator[str]:
    for test_directory in _TEST_DIRECTORIES:
        top = str(root / test_directory)
        for directory, subdirectories, file_names in os.walk(top):
            subdirectories[:] = [
                name for name in subdirectories if not name.startswith(".") and name not in _IGNORED_DIRECTORIES
            ]
            relative_directory = test_directory + directory.removeprefix(top)
            for name in file_names:
                path = f"{relative_directory}/{name}"
                if name.endswith(".py") and is_test_file(path):
                    yield path


def _index_file(path: Path, signature: str) -> IndexedFile:
    text = "\n" + read_text_if_readable(path)
    imports = set()
    for package, members, module in _IMPORT_STATEMENT.findall(text):
        imports.add(package or module)
        imports.update(f"{package}.{member}" for member in re.findall(r"\w+", members))
    test_names = [function_name or class_name for function_name, class_name in _TEST_DEFINITION.findall(text)]
    owners_match = _OWNERS_COMMENT.search(text, 0, _OWNERS_SEARCH_LENGTH)
    return IndexedFile(
        signature=signature,
        line_count=text.count("\n"),
        test_names=" ".join(dict.fromkeys(test_names)).lower(),
        imports=" ".join(sorted(imports)),
        identifiers=" ".join(dict.fromkeys(IDENTIFIER.findall(text))),
        owners=owners_match[1].lower() if owners_match else "",
        has_operator_tests="@ops(" in text,
    )

"""Splits the output of `cc -E -dD` into the text of each included file."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.declarations import (
    INCLUDE_PLACEHOLDER,
    Declaration,
    create_opaque_declaration,
    parse_declarations,
)
from torchforge.backends.overlay.engine.analysis.naming_rules import format_instantiation_name
from torchforge.backends.overlay.engine.analysis.tokens import find_words, tokenize
from torchforge.runtime.digest import compute_digest

_FILE_LITERAL = '"forge-source-file"'
PREPROCESSOR_FLAGS = ("-E", "-dD", "-w", "-U__FILE__", f"-D__FILE__={_FILE_LITERAL}")
"""With a constant `__FILE__`, the base's copy of a header and the checkout's expand to the same text."""

_LINE_MARKER = re.compile(r'\n# \d+ "(.*)"( [12])?[ \d]*(?=\n)')
_MACRO_DIRECTIVE = re.compile(r"^#(?:define|undef) ([\w$]+)(.*)", re.MULTILINE)
# As in `__FILE__, __LINE__` and `__FILE__ ":" STRINGIZE(__LINE__)`, where the file name can be stringized too.
_LINE_AFTER_FILE = re.compile(r'(forge-source-file(?:\\")?"\s*(?:,\s*(?:static_cast<\w+>\s*\(\s*)?|":"\s*"))\d+')
_EXPLICIT_INSTANTIATION = re.compile(r"(?<!extern )\btemplate\s+(?:class|struct|union)\b([^;{]*)")


class FileExpansion:
    """The preprocessed text of one inclusion of a file, with a placeholder for each file that it entered."""

    def __init__(self, digest: str, path: str, load_text: Callable[[], str], index_terms: str | None = None) -> None:
        self.digest = digest
        self.path = path
        self._load_text = load_text
        if index_terms is not None:
            self.index_terms = index_terms

    @cached_property
    def text(self) -> str:
        return self._load_text()

    @cached_property
    def code(self) -> str:
        """The text without macro definitions, and without the line numbers that diagnostics pass with `__FILE__`."""
        return _LINE_AFTER_FILE.sub(r"\g<1>0", _MACRO_DIRECTIVE.sub("", self.text))

    @cached_property
    def macros(self) -> dict[str, set[str]]:
        """The words in the definitions of each macro that the file defines or undefines."""
        macros: dict[str, set[str]] = {}
        for name, definition in _MACRO_DIRECTIVE.findall(self.text):
            macros.setdefault(name, set()).update(find_words(definition))
        return macros

    @cached_property
    def index_terms(self) -> str:
        """The words and explicit instantiations, each between two spaces, then `|` and `#NAME` for each macro."""
        terms = find_words(self.code) | find_instantiation_names(self.code)
        return " ".join(["", *sorted(terms), "|", *(f"#{name}" for name in self.macros)])

    @property
    def macro_names(self) -> list[str]:
        """The keys of `macros`, which this finds without loading the text."""
        return [term[1:] for term in self.index_terms.partition(" |")[2].split()]

    @cached_property
    def declarations(self) -> list[Declaration]:
        return parse_declarations(self.code)

    @cached_property
    def opaque_declaration(self) -> Declaration:
        return create_opaque_declaration(self.code)

    @cached_property
    def namespace_scope_includes(self) -> set[int]:
        """The positions of the placeholders at namespace scope. The others are inside a class or a function."""
        before_last = self.code.rpartition(INCLUDE_PLACEHOLDER)[0]
        tokens = tokenize(before_last)
        if all(token.startswith("#") for token in tokens):
            return set(range(tokens.count(INCLUDE_PLACEHOLDER) + 1))
        return {entry.include_index for entry in self.declarations if entry.include_index is not None}


class TranslationUnit(NamedTuple):
    """A preprocessed source: its inclusions in the order in which they were entered, starting with the source."""

    files: list[FileExpansion]
    parents: list[int]
    """The position of each file's includer, which is -1 for the source."""

    def list_children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.files]
        for position in range(1, len(self.files)):
            children[self.parents[position]].append(position)
        return children

    def is_at_namespace_scope(self, position: int) -> bool:
        """Return whether the file at `position` consists of declarations, and is not part of a larger one."""
        while position:
            parent = self.parents[position]
            if self.parents[parent:position].count(parent) not in self.files[parent].namespace_scope_includes:
                return False
            position = parent
        return True


def find_instantiation_names(text: str) -> set[str]:
    """Return the pseudo-identifiers for the classes that `text` instantiates explicitly."""
    heads = _EXPLICIT_INSTANTIATION.findall(text)
    return {format_instantiation_name(word) for head in heads for word in find_words(head)}


def split_output(
    output: str, resolve_path: Callable[[str], str], expansions: dict[str, FileExpansion]
) -> TranslationUnit:
    """Split the preprocessor's `output` at its line markers.

    `resolve_path` maps a marker's file name to a path that is the same for the base and the checkout. Equal expansions
    are shared through `expansions`, which is keyed by digest.
    """
    pieces = _LINE_MARKER.split(f"\n{output}")
    paths = [resolve_path(pieces[1])]
    parents = [-1]
    chunks: list[list[str]] = [[]]
    current = 0
    for file_name, flag, text in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        # GCC writes the predefined macros with no flag on the marker. They count as a file, as they do for Clang.
        is_pseudo_file = current == 0 and file_name in ("<built-in>", "<command-line>")
        if flag == " 2":
            current = max(parents[current], 0)
        elif flag == " 1" or is_pseudo_file:
            chunks[current].append(f"\n{INCLUDE_PLACEHOLDER}\n")
            paths.append(resolve_path(file_name))
            parents.append(current)
            chunks.append([])
            if flag == " 1":
                current = len(paths) - 1
            else:
                chunks[-1].append(text)
                continue
        chunks[current].append(text)
    files = [_intern_expansion(path, "".join(texts), expansions) for path, texts in zip(paths, chunks)]
    return TranslationUnit(files, parents)


def _intern_expansion(path: str, text: str, expansions: dict[str, FileExpansion]) -> FileExpansion:
    digest = compute_digest(f"{path}\n{text}", 24)
    if digest not in expansions:
        expansions[digest] = FileExpansion(digest, path, lambda: text)
    return expansions[digest]

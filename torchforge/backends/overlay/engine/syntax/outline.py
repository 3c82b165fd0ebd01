"""Splits C++ source text into its declarations, and compares the declarations of two versions of a file.

The text is not preprocessed: the declarations of all branches of an `#if` are listed, each with its conditions.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from torchforge.backends.overlay.engine.syntax import heads
from torchforge.backends.overlay.engine.syntax.heads import IDENTIFIER, Head, parse_head

_RAW_STRING_LITERAL = r'R"(?P<fence>[^\s()\\"]{0,16})\(.*?(?:\)(?P=fence)"|\Z)'
_STRING_LITERAL = r'"(?:\\.|[^"\\\n])*"'
_CHARACTER_LITERAL = r"'(?:\\.[^'\n]*|[^'\\\n])'"
_LITERAL = f"{_RAW_STRING_LITERAL}|{_STRING_LITERAL}|{_CHARACTER_LITERAL}"
_COMMENT_OR_LITERAL = re.compile(rf"(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))|{_LITERAL}", re.S)
_TOKEN = re.compile(rf"{_LITERAL}|\w+|[-+*/%&|^<>=!:.#]+|\S", re.S)
_DIRECTIVE_LINE = re.compile(r"^[ \t]*#.*", re.M)
_DELIMITER_OR_DIRECTIVE = re.compile(r"[{}();]|^[ \t]*#.*", re.M)
_BRACE_OR_DIRECTIVE = re.compile(r"[{}]|^[ \t]*#.*", re.M)
_DIRECTIVE_PARTS = re.compile(r"\s*#\s*(?P<keyword>\w*)\s*(?P<operand>.*)", re.S)
_DIRECTIVE_KINDS = {"include": heads.INCLUDE, "define": heads.DEFINE, "undef": heads.DEFINE}
_FUNCTION_LIKE_MACRO_DEFINITION = re.compile(r"\s*#\s*define\s+\w+\(")
_WINDOWS_CONDITIONAL = re.compile(r"^#ifdef _WIN32\n(?:[^#\n].*\n)+#else\n(?P<posix>(?:[^#\n].*\n)+)#endif$", re.M)
"""Autograd's generated headers open each class in both branches of this conditional, which unbalances the braces."""
_MACRO_CALL_START = re.compile(rf"\s*(?:(?:public|private|protected)\s*:\s*)?(?:{heads.MACRO_NAME.pattern})\s*\(")
_MACRO_CALL_END = re.compile(r"[ \t]*\n(?!\s*[{;:(,)=.]|\s*(?:const|override|noexcept)\s*[{;])")
"""A line break after which the declaration does not continue."""
_INITIALIZER_LIST_START = re.compile(r"\)\s*(?:noexcept\s*)?:(?!:)")
_TRAILING_MEMBER_NAME = re.compile(r"[\w>]\s*\Z")
_MEMBER_NAME_SEARCH_LENGTH = 80
_MAX_NESTING_DEPTH = 100
"""Deeper namespaces and classes are skipped, so that the parser stays within Python's recursion limit."""


@dataclass
class OutlineDeclaration:
    """A declaration, a macro call at declaration level, or a preprocessor directive other than a conditional."""

    head: Head
    scope: tuple[str, ...]
    """The enclosing namespaces. An anonymous namespace is ""."""
    conditions: tuple[str, ...]
    """For each enclosing `#if`, its directives up to the branch that has this declaration."""
    text: str
    """The head and the body, without comments."""
    start: int
    """The offset of `text` in `Outline.text`."""
    body_offset: int
    """The offset of the body in `text`, or the length of `text` if there is no body."""
    members: list[OutlineDeclaration] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.head.kind

    @property
    def names(self) -> tuple[str, ...]:
        return self.head.names

    @property
    def head_text(self) -> str:
        return self.text[: self.body_offset]

    @property
    def body(self) -> str:
        return self.text[self.body_offset :]

    @cached_property
    def identifiers(self) -> frozenset[str]:
        """The identifiers and keywords of `text` and `conditions`."""
        return frozenset(IDENTIFIER.findall(" ".join((mask_string_literals(self.text), *self.conditions))))

    @cached_property
    def head_identifiers(self) -> frozenset[str]:
        """The identifiers and keywords of `head_text`."""
        return frozenset(IDENTIFIER.findall(mask_string_literals(self.head_text)))

    @cached_property
    def comparison_key(self) -> tuple[object, ...]:
        """A value that is equal for two declarations that differ only in whitespace."""
        # `#define A(x)` and `#define A (x)` have the same tokens, but different meanings.
        is_function_like_macro = self.kind == heads.DEFINE and bool(_FUNCTION_LIKE_MACRO_DEFINITION.match(self.text))
        return self.scope, self.conditions, split_tokens(self.text), is_function_like_macro


@dataclass
class Outline:
    text: str
    """The file's text without comments."""
    declarations: list[OutlineDeclaration]
    """The declarations at namespace scope, in all namespaces."""
    is_balanced: bool
    """False if the braces do not match, for example because two branches of an `#if` each open one."""


class _Signature(NamedTuple):
    """The parts of a declaration that determine which symbol it defines."""

    scope: tuple[str, ...]
    conditions: tuple[str, ...]
    kind: str
    head_tokens: tuple[str, ...]
    has_body: bool


def strip_comments(text: str) -> str:
    """Return `text` with continued lines joined, CRLF converted to LF, and each comment replaced by a space."""
    joined_text = text.replace("\r\n", "\n").replace("\\\n", "")
    return _COMMENT_OR_LITERAL.sub(lambda match: " " if match["comment"] else match[0], joined_text)


def blank_comments(text: str) -> str:
    """Return the equivalent of `strip_comments(text)` in which every token has the offset that it has in `text`."""
    joined_text = text.replace("\r\n", " \n").replace("\\ \n", "   ").replace("\\\n", "  ")
    return _COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]) if match["comment"] else match[0], joined_text)


def mask_string_literals(text: str) -> str:
    """Return `text` with each string or character literal replaced by a blank string of the same length."""
    return _COMMENT_OR_LITERAL.sub(lambda match: '"' + " " * (len(match[0]) - 2) + '"', text)


def split_tokens(text: str) -> tuple[str, ...]:
    """Return the tokens of `text`. An `@` token marks the end of each directive, where the line break matters."""
    return tuple(match[0] for match in _TOKEN.finditer(_DIRECTIVE_LINE.sub(r"\g<0> @", text)))


def parse_outline(text: str) -> Outline:
    stripped_text = _WINDOWS_CONDITIONAL.sub(r"\g<posix>", strip_comments(text))
    parser = _OutlineParser(stripped_text)
    declarations = parser.parse_block(scope=(), is_class=False, depth=0)
    return Outline(stripped_text, declarations, parser.is_balanced)


def walk_declarations(declarations: list[OutlineDeclaration]) -> Iterator[OutlineDeclaration]:
    """Yield each of `declarations`, followed by its members, recursively."""
    for declaration in declarations:
        yield declaration
        yield from walk_declarations(declaration.members)


def diff_declarations(
    before: list[OutlineDeclaration], after: list[OutlineDeclaration]
) -> tuple[list[OutlineDeclaration], list[OutlineDeclaration]]:
    """Return the declarations removed from `before` and those added to `after`. A changed or moved one is in both."""
    removed: list[OutlineDeclaration] = []
    added: list[OutlineDeclaration] = []
    # Comparing the text first is cheap, and leaves few declarations to tokenize.
    for old_run, new_run in _find_differing_runs(_get_text_keys(before), _get_text_keys(after)):
        old_declarations = before[old_run]
        new_declarations = after[new_run]
        old_keys = [declaration.comparison_key for declaration in old_declarations]
        new_keys = [declaration.comparison_key for declaration in new_declarations]
        for removed_run, added_run in _find_differing_runs(old_keys, new_keys):
            removed += old_declarations[removed_run]
            added += new_declarations[added_run]
    return removed, added


def may_drop_definitions(before: Outline, after: Outline) -> bool:
    """Return whether the object compiled from `after` may lack a symbol that the one from `before` defines."""
    if not (before.is_balanced and after.is_balanced):
        return True
    old_signatures = _collect_signatures(before)
    new_signatures = _collect_signatures(after)
    if any(signature.kind != heads.INCLUDE for signature in old_signatures - new_signatures):
        return True
    # A new macro or alias can change the meaning of an unchanged head.
    return any(signature.kind in (heads.DEFINE, heads.ALIAS) for signature in new_signatures - old_signatures)


def _get_text_keys(declarations: list[OutlineDeclaration]) -> list[tuple[object, ...]]:
    return [(declaration.scope, declaration.conditions, declaration.text) for declaration in declarations]


def _find_differing_runs(
    old_keys: list[tuple[object, ...]], new_keys: list[tuple[object, ...]]
) -> Iterator[tuple[slice, slice]]:
    """Yield each slice of `old_keys` that was replaced, with the slice of `new_keys` that replaces it."""
    matcher = SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if tag != "equal":
            yield slice(old_start, old_stop), slice(new_start, new_stop)


def _collect_signatures(outline: Outline) -> set[_Signature]:
    return {
        _Signature(item.scope, item.conditions, item.kind, split_tokens(item.head_text), bool(item.body))
        for item in walk_declarations(outline.declarations)
    }


class _Definition(NamedTuple):
    """The parsed part of a declaration whose body has been consumed."""

    head: Head
    body_start: int
    members: list[OutlineDeclaration]


@dataclass
class _Block:
    """The parser's state in one file, namespace or class. The last four fields describe the pending declaration."""

    scope: tuple[str, ...]
    is_class: bool
    depth: int
    declarations: list[OutlineDeclaration] = field(default_factory=list)
    start: int = 0
    conditions: tuple[str, ...] = ()
    definition: _Definition | None = None
    parenthesis_depth: int = 0


class _OutlineParser:
    """Scans from one delimiter or directive to the next, and enters only the bodies of namespaces and classes."""

    def __init__(self, text: str) -> None:
        self.is_balanced = True
        self._text = text
        self._masked_text = mask_string_literals(text)
        self._offset = 0
        self._conditions: list[str] = []

    def parse_block(self, scope: tuple[str, ...], is_class: bool, depth: int) -> list[OutlineDeclaration]:
        """Return the declarations up to the block's closing brace, or up to the end of the text if `depth` is 0."""
        block = _Block(scope, is_class, depth)
        self._start_declaration(block)
        while match := _DELIMITER_OR_DIRECTIVE.search(self._masked_text, self._offset):
            self._offset = match.end()
            if match[0] == "(":
                block.parenthesis_depth += 1
            elif match[0] == ")":
                block.parenthesis_depth = max(0, block.parenthesis_depth - 1)
                if self._is_after_standalone_macro_call(block):
                    self._finish_declaration(block, self._offset)
            elif match[0] == ";":
                if block.parenthesis_depth == 0:
                    self._finish_declaration(block, self._offset)
            elif match[0] == "{":
                self._parse_body(block, match.start())
            elif match[0] == "}":
                self._finish_declaration(block, match.start())
                if depth > 0:
                    return block.declarations
                self.is_balanced = False
            else:
                self._parse_directive(block, match.start())
        self._offset = len(self._text)
        self._finish_declaration(block, self._offset)
        if depth > 0:
            self.is_balanced = False
        return block.declarations

    def _start_declaration(self, block: _Block) -> None:
        block.start = self._offset
        block.conditions = tuple(self._conditions)

    def _finish_declaration(self, block: _Block, end: int) -> None:
        """Add the pending declaration, which extends to the offset `end`, unless it is empty. Start the next one."""
        masked_text = self._masked_text[block.start : end].lstrip()
        if masked_text not in ("", ";"):
            start = end - len(masked_text)
            definition = block.definition or _Definition(parse_head(masked_text.rstrip(";"), False), end, [])
            declaration = OutlineDeclaration(
                head=definition.head,
                scope=block.scope,
                conditions=block.conditions,
                text=self._text[start:end],
                start=start,
                body_offset=definition.body_start - start,
                members=definition.members,
            )
            block.declarations.append(declaration)
        block.start = end
        block.conditions = tuple(self._conditions)
        block.definition = None

    def _is_after_standalone_macro_call(self, block: _Block) -> bool:
        """Return whether the pending declaration is a complete macro call, which needs no `;` to end it."""
        if block.parenthesis_depth > 0 or block.definition:
            return False
        text = self._masked_text
        if not (_MACRO_CALL_START.match(text, block.start) and _MACRO_CALL_END.match(text, self._offset)):
            return False
        return parse_head(text[block.start : self._offset], False).kind == heads.MACRO_USE

    def _parse_body(self, block: _Block, brace_offset: int) -> None:
        """Consume the text from the `{` at `brace_offset` to the matching `}`."""
        head_text = self._masked_text[block.start : brace_offset]
        if block.parenthesis_depth > 0 or block.definition or _is_before_member_initializer(head_text):
            # These braces are part of an expression.
            self._skip_body()
            return
        head = parse_head(head_text, True)
        can_nest = block.depth < _MAX_NESTING_DEPTH
        if head.kind == heads.NAMESPACE and not block.is_class and can_nest:
            scope = block.scope
            # `extern "C" {` has the same kind, but opens no scope.
            if "namespace" in head_text:
                scope += head.names or ("",)
            block.declarations += self.parse_block(scope, is_class=False, depth=block.depth + 1)
            self._start_declaration(block)
        elif head.kind == heads.CLASS and can_nest:
            members = self.parse_block(block.scope, is_class=True, depth=block.depth + 1)
            block.definition = _Definition(head, brace_offset, members)
        else:
            self._skip_body()
            block.definition = _Definition(head, brace_offset, [])
            # The other kinds continue up to a `;`.
            if head.kind in (heads.FUNCTION, heads.MACRO_USE, heads.OTHER):
                self._finish_declaration(block, self._offset)

    def _skip_body(self) -> None:
        depth = 1
        # Directives are matched so that the braces in them are not counted.
        for match in _BRACE_OR_DIRECTIVE.finditer(self._masked_text, self._offset):
            if match[0] == "{":
                depth += 1
            elif match[0] == "}":
                depth -= 1
            if depth == 0:
                self._offset = match.end()
                return
        self._offset = len(self._text)
        self.is_balanced = False

    def _parse_directive(self, block: _Block, start: int) -> None:
        """Apply a conditional directive at the offset `start` to the conditions, or add another as a declaration."""
        text = self._text[start : self._offset]
        keyword = ""
        operand = ""
        parts = _DIRECTIVE_PARTS.match(text)
        if parts:
            keyword = parts["keyword"]
            operand = " ".join(split_tokens(parts["operand"]))
        if keyword.startswith("if"):
            self._conditions.append(f"{keyword} {operand}")
        elif keyword.startswith("el") and self._conditions:
            self._conditions[-1] += f" {keyword} {operand}"
        elif keyword == "endif":
            del self._conditions[-1:]
        else:
            head = Head(_DIRECTIVE_KINDS.get(keyword, heads.OTHER))
            if head.kind == heads.DEFINE:
                head = Head(heads.DEFINE, tuple(IDENTIFIER.findall(operand)[:1]))
            block.declarations.append(
                OutlineDeclaration(head, block.scope, tuple(self._conditions), text, start, len(text))
            )
        # A directive in the middle of a declaration remains part of that declaration's text.
        if not self._masked_text[block.start : start].strip():
            self._start_declaration(block)


def _is_before_member_initializer(head_text: str) -> bool:
    """Return whether a `{` after `head_text` initializes a member, as the first one in `Class() : member{1} {}`."""
    has_trailing_name = _TRAILING_MEMBER_NAME.search(head_text[-_MEMBER_NAME_SEARCH_LENGTH:])
    return bool(has_trailing_name and _INITIALIZER_LIST_START.search(head_text))

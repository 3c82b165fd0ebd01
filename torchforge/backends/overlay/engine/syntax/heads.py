"""Parses the kind and the names of a C++ declaration from its head, which is the text before its body or its `;`.

Macros are not expanded. An ambiguous head has no names, so callers must assume that it can declare anything.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

# The values of `Head.kind`.
FUNCTION = "function"
CLASS = "class"
ENUM = "enum"
ALIAS = "alias"
VARIABLE = "variable"
MACRO_USE = "macro-use"
NAMESPACE = "namespace"
FORWARD = "forward"
INCLUDE = "include"
DEFINE = "define"
OTHER = "other"

OPERATOR = "operator"
"""The name that every overloaded operator gets."""
IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
"""An identifier or a keyword."""
MACRO_NAME = re.compile(r"_*[A-Z][A-Z0-9]*_\w*|[A-Z][A-Z0-9]{2,}")

_IGNORED_SYNTAX = re.compile(r"^[ \t]*#.*|\[\[.*?\]\]|\b(?:public|private|protected)\s*:(?!:)|\bextern\s*\"\s*\"", re.M)
"""Directives, attributes, access specifiers and linkage specifications."""
_OPERATOR_NAME = re.compile(r"\boperator\b\s*(?:\(\s*\)|[^(]*)")
_BRACKET = re.compile(r"[(){}]")
_NON_TEMPLATE_ANGLE = re.compile(r"->|[<>=!]=(?=\s)|<<")
_INNERMOST_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_POINTER_PREFIX = r"\(\s*(?:\w+\s*::\s*)*[*&]\s*(?:const\s+)?"
_POINTER_DECLARATOR = re.compile(rf"{_POINTER_PREFIX}\w*\s*\)\s*[(\[]")
"""The start of a pointer or reference to a function or an array, as in `(*callback)(`."""
_POINTER_NAME = re.compile(rf"{_POINTER_PREFIX}(\w+)\s*\)")
_SINGLE_COLON = r"(?<!:):(?!:)"
_CLASS_KEY = re.compile(r"\b(enum|class|struct|union)\b")
_EXPLICIT_INSTANTIATION = re.compile(r"\s*(extern\s+)?template\b(?!\s*<)")
_CALL = re.compile(r"(?P<qualifiers>(?:\w+\s*::\s*)*)(?P<name>~?\w+)\s*\((?P<pointer>\*?)\)")
"""A name with parentheses in a flattened head: a function declarator, a macro call, or a type before `(*)`."""
_KEYWORDS_WITH_ARGUMENTS = {
    "alignas",
    "decltype",
    "explicit",
    "noexcept",
    "requires",
    "sizeof",
    "throw",
    "_Pragma",
    "__align__",
    "__attribute__",
    "__declspec",
    "__launch_bounds__",
}


class Head(NamedTuple):
    kind: str
    names: tuple[str, ...] = ()
    qualifier: str = ""
    """The class or namespace directly before the name, as in `Class::name`."""
    is_specialization: bool = False


@lru_cache(maxsize=2**15)
def parse_head(text: str, has_body: bool) -> Head:
    """Parse the head `text`, whose comments are stripped and whose string literals are masked.

    `has_body` means that a `{` follows `text`.
    """
    return _HeadParser(text, has_body).parse_head()


class _HeadParser:
    def __init__(self, text: str, has_body: bool) -> None:
        self._text = text
        self._has_body = has_body
        self._flattened = _flatten_head(text)
        self._has_initializer = "=" in self._flattened
        self._signature = self._flattened.partition("=")[0]
        """The flattened head without its initializer."""
        self._identifiers: list[str] = IDENTIFIER.findall(self._signature)

    def parse_head(self) -> Head:
        identifiers = self._identifiers
        if not identifiers:
            is_linkage_block = self._has_body and "extern" in self._text
            return Head(NAMESPACE if is_linkage_block else OTHER)
        if "namespace" in identifiers:
            return self._parse_namespace()
        if "<" in self._signature or ">" in self._signature or "static_assert" in identifiers:
            return Head(OTHER)

        calls = self._find_calls()
        declarator = self._find_function_declarator(calls)
        if not (declarator or self._has_initializer):
            type_head = self._parse_class_or_enum()
            if type_head:
                return type_head
        if "using" in identifiers:
            return Head(ALIAS, (identifiers[-1],))
        if declarator:
            return self._parse_function(declarator)
        if calls and not self._has_identifier_after(calls[-1]):
            return Head(MACRO_USE, (calls[-1]["name"],))
        if len(identifiers) == 1 and not self._has_initializer:
            return Head(MACRO_USE, (identifiers[0],))
        return self._parse_variables()

    def _parse_namespace(self) -> Head:
        """Parse a namespace definition, a namespace alias or a using-directive."""
        identifiers = self._identifiers
        if self._has_body:
            return Head(NAMESPACE, tuple(identifiers[identifiers.index("namespace") + 1 :]))
        if self._has_initializer:
            return Head(ALIAS, (identifiers[-1],))
        return Head(OTHER)

    def _find_calls(self) -> list[re.Match[str]]:
        # A call in the size of an array or the width of a bit field does not declare a function.
        prefix = re.split(rf"\[|{_SINGLE_COLON}", self._signature)[0]
        return [call for call in _CALL.finditer(prefix) if call["name"] not in _KEYWORDS_WITH_ARGUMENTS]

    def _find_function_declarator(self, calls: list[re.Match[str]]) -> re.Match[str] | None:
        """Return the first of `calls` that declares a function or a function pointer, and is not a macro call."""
        for call in calls:
            if call["pointer"] or not MACRO_NAME.fullmatch(call["name"]):
                return call
        if not (calls and self._has_body) or _CLASS_KEY.search(self._signature):
            return None
        # A name that looks like a macro's is a function's if it is between a return type and a body.
        preceding_identifiers = IDENTIFIER.findall(self._signature[: calls[0].start()])
        has_return_type = any(not MACRO_NAME.fullmatch(identifier) for identifier in preceding_identifiers)
        if has_return_type and not self._has_identifier_after(calls[0]):
            return calls[0]
        return None

    def _parse_class_or_enum(self) -> Head | None:
        """Parse a type's definition or forward declaration. Return None for another head, such as `struct T x`."""
        class_key = _CLASS_KEY.search(self._signature)
        if not class_key:
            return None
        without_calls = re.sub(r"\w+\s*\(\*?\)", "", self._signature[class_key.end() :])
        before_bases = re.split(_SINGLE_COLON, without_calls)[0]
        identifiers = [name for name in IDENTIFIER.findall(before_bases) if name not in ("class", "struct", "final")]
        names = tuple(identifiers[-1:])
        if self._has_body:
            template_names = re.findall(r"\b(\w+)\s*<", self._text.partition(" : ")[0])
            kind = ENUM if class_key[1] == "enum" else CLASS
            return Head(kind, names, is_specialization=any(name in template_names for name in names))
        non_macro_count = sum(not MACRO_NAME.fullmatch(identifier) for identifier in identifiers)
        if "typedef" in self._identifiers or non_macro_count > 1:
            return None
        if _EXPLICIT_INSTANTIATION.match(self._text):
            return Head(OTHER, names)
        return Head(FORWARD, names)

    def _parse_function(self, declarator: re.Match[str]) -> Head:
        """Parse a function, a function pointer, or a typedef of either."""
        if declarator["pointer"]:
            kind = self._get_alias_kind_or(VARIABLE)
            pointer_name = _POINTER_NAME.search(self._text)
            if pointer_name:
                return Head(kind, (pointer_name[1],))
            return Head(kind)
        qualifiers = IDENTIFIER.findall(declarator["qualifiers"])
        qualifier = qualifiers[-1] if qualifiers else ""
        return Head(self._get_alias_kind_or(FUNCTION), (declarator["name"],), qualifier)

    def _parse_variables(self) -> Head:
        """Parse a list of declarators. For example, `int a = 1, b[2], c : 3` declares three names."""
        names = []
        for declarator in self._flattened.split(","):
            identifiers = IDENTIFIER.findall(re.split(rf"[=\[]|{_SINGLE_COLON}", declarator)[0])
            if identifiers:
                names.append(identifiers[-1])
        return Head(self._get_alias_kind_or(VARIABLE), tuple(names))

    def _get_alias_kind_or(self, default_kind: str) -> str:
        """Return ALIAS if the head is a typedef, and `default_kind` otherwise."""
        if "typedef" in self._identifiers:
            return ALIAS
        return default_kind

    def _has_identifier_after(self, call: re.Match[str]) -> bool:
        return bool(IDENTIFIER.search(self._signature[call.end() :]))


def _flatten_head(text: str) -> str:
    """Return `text` without template arguments, the contents of brackets, and the symbol of an overloaded operator."""
    text = _IGNORED_SYNTAX.sub(" ", text)
    text = _OPERATOR_NAME.sub(f"{OPERATOR} ", text)
    text = _NON_TEMPLATE_ANGLE.sub(" ", _collapse_brackets(text))
    while True:
        text, replacement_count = _INNERMOST_TEMPLATE_ARGUMENTS.subn(" ", text)
        if replacement_count == 0:
            return text


def _collapse_brackets(text: str) -> str:
    """Replace each outermost `(...)` with `()`, or with `(*)` if it declares a pointer, and `{...}` with a space."""
    pieces = []
    depth = 0
    offset = 0
    for bracket in _BRACKET.finditer(text):
        if bracket[0] in ")}":
            depth = max(0, depth - 1)
        else:
            if depth == 0:
                pieces += [text[offset : bracket.start()], _get_bracket_placeholder(text, bracket.start())]
            depth += 1
        offset = bracket.end()
    if depth == 0:
        pieces.append(text[offset:])
    return "".join(pieces)


def _get_bracket_placeholder(text: str, offset: int) -> str:
    if text[offset] == "{":
        return " "
    if _POINTER_DECLARATOR.match(text, offset):
        return "(*)"
    return "()"

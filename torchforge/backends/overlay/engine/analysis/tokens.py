"""Splits C++ text into tokens."""

from __future__ import annotations

import re

RAW_STRING = r'(?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\((?s:.*?)\)(?P=delimiter)"\w*'
_QUOTED = r"""(?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')\w*"""
_NUMBER = r"\.?\d(?:[eEpP][+-]|'\w|[\w.])*"
_IDENTIFIER = r"(?:[^\W\d]|\$)[\w$]*"
_PUNCTUATOR = r"::|->\*?|\.\.\.|\.\*|<=>|<<=?|>>=?|\+\+|--|&&|\|\||##|[-+*/%&|^!=<>]="
_DIRECTIVE = r"^[ \t]*#.*"
_TOKEN = re.compile(rf"({_DIRECTIVE}|{RAW_STRING}|{_QUOTED}|{_NUMBER}|{_IDENTIFIER}|{_PUNCTUATOR}|\S)", re.MULTILINE)
_WORD = re.compile(r"[\w$]+")
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def tokenize(text: str) -> list[str]:
    """Return the tokens of `text`, which has no comments. A directive such as `#pragma` is one token."""
    return [token.lstrip() for token, _ in _TOKEN.findall(text)]


def is_identifier(token: str) -> bool:
    """Return whether `token` is an identifier or a keyword."""
    return token.replace("$", "_").isidentifier()


def find_words(text: str) -> set[str]:
    """Return a superset of the identifiers in `text`: it includes the words in literals and comments."""
    return set(_WORD.findall(text))


def match_brackets(tokens: list[str]) -> dict[int, int] | None:
    """Return the index of the closing bracket for each opening one, or None if the brackets are unbalanced."""
    closing_indexes = {}
    open_indexes = []
    for index, token in enumerate(tokens):
        if token in _CLOSING_BRACKETS:
            open_indexes.append(index)
        elif token in (")", "]", "}"):
            if not open_indexes or _CLOSING_BRACKETS[tokens[open_indexes[-1]]] != token:
                return None
            closing_indexes[open_indexes.pop()] = index
    if open_indexes:
        return None
    return closing_indexes

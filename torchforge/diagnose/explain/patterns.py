"""The pattern syntax of the rules, and the word prefilter that skips most patterns for most logs.

A pattern is a regular expression over normalized text (lowercase ASCII, with `'` for every quote character), except:

- A space matches any whitespace, including line breaks.
- `~` skips up to 600 characters.
- `*` and `+` repeat at most 300 times, which keeps a search linear in the size of the log.
"""

import re
import string
from functools import cached_property
from typing import NamedTuple

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])+\]|\{\d*,?\d*\}| \?|\.\*|[a-z]+|.", re.DOTALL)
_REGEX_BY_TOKEN = {
    " ": r"\s{1,80}",
    " ?": r"\s{0,80}",
    "~": r"[\s\S]{0,600}?",
    ".*": r".{0,300}?",
    "*": "{0,300}",
    "+": "{1,300}",
}
_QUANTIFIER_PREFIXES = ("?", "*", "+", "{")
_NORMALIZE_ASCII = bytes.maketrans(f'{string.ascii_uppercase}"`'.encode(), f"{string.ascii_lowercase}''".encode())
_NONLETTERS_TO_SPACES = bytes(code if chr(code) in string.ascii_lowercase else ord(" ") for code in range(256))


def normalize_text(text: str) -> str:
    """Return `text` in the form that patterns match. Each character keeps its offset."""
    if not text.isascii():
        for quote in "\u2018\u2019\u201c\u201d":
            text = text.replace(quote, "'")
    return text.encode("ascii", errors="replace").translate(_NORMALIZE_ASCII).decode()


class WordIndex:
    """The distinct words (runs of letters) of a normalized text."""

    def __init__(self, normalized_text: str) -> None:
        self.words = set(normalized_text.encode().translate(_NONLETTERS_TO_SPACES).split())
        self._joined_words = b" ".join(self.words)
        self._substring_cache: dict[bytes, bool] = {}

    def has_substring(self, substring: bytes) -> bool:
        if substring not in self._substring_cache:
            self._substring_cache[substring] = substring in self._joined_words
        return self._substring_cache[substring]


class _RequiredLiterals(NamedTuple):
    """The letters that every match of a pattern contains."""

    words: frozenset[bytes]
    substrings: list[bytes]
    """Longest first, because a longer substring is more likely to be absent."""


class Pattern:
    def __init__(self, source: str) -> None:
        self.source = source
        self._tokens: list[str] = _TOKEN.findall(source)
        self._required_words, self._required_substrings = _find_required_literals(self._tokens)

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """The regular expression. It is compiled on first use, which the prefilter prevents for most patterns."""
        return re.compile("".join(_REGEX_BY_TOKEN.get(token, token) for token in self._tokens), re.MULTILINE)

    def can_match(self, index: WordIndex) -> bool:
        """Return False only if the text of `index` cannot contain a match."""
        return self._required_words <= index.words and all(map(index.has_substring, self._required_substrings))


def _find_required_literals(tokens: list[str]) -> _RequiredLiterals:
    """Collect the runs of letters in `tokens` that are outside all groups. A top-level `|` makes none required."""
    words: set[bytes] = set()
    substrings: list[bytes] = []
    # `~` can match a letter, so the padding is never a word boundary.
    padded_tokens = ["~", *tokens, "~", "~"]
    group_depth = 0
    for index, token in enumerate(tokens):
        if token == "(":
            group_depth += 1
        elif token == ")":
            group_depth -= 1
        if group_depth:
            continue
        if token == "|":
            return _RequiredLiterals(frozenset(), [])
        if not token.isalpha():
            continue
        previous_token, _, next_token, second_next_token = padded_tokens[index : index + 4]
        is_next_optional = second_next_token.startswith(_QUANTIFIER_PREFIXES)
        if next_token.startswith(_QUANTIFIER_PREFIXES):
            # The quantifier applies to the last letter.
            substrings.append(token[:-1].encode())
        elif _is_word_boundary(previous_token) and _is_word_boundary(next_token) and not is_next_optional:
            words.add(token.encode())
        else:
            substrings.append(token.encode())
    return _RequiredLiterals(frozenset(words), sorted(substrings, key=len, reverse=True))


def _is_word_boundary(token: str) -> bool:
    """Return whether `token` can never match a letter."""
    if token[0] == "\\":
        return token[1] in "bdns" or not token[1].isalpha()
    return len(token) == 1 and token in " ':;,_-/=#<>!@%0123456789"

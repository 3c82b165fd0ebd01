"""Parse and evaluate pytest's `-k` expressions: identifiers combined with `and`, `or`, `not` and parentheses."""

import re
from collections import deque
from dataclasses import dataclass

from torchforge.common.errors import UsageError

_TOKEN = re.compile(r"[()]|[^\s()]+")
_MAX_TOKENS = 400
_MAX_DEPTH = 50
_MAX_QUOTED_LENGTH = 80


@dataclass(frozen=True)
class Identifier:
    text: str
    """In lower case, because pytest ignores case."""

    def matches_name(self, name: str) -> bool:
        return self.text in name.lower()


@dataclass(frozen=True)
class Negation:
    operand: Expression

    def matches_name(self, name: str) -> bool:
        return not self.operand.matches_name(name)


@dataclass(frozen=True)
class Conjunction:
    operands: tuple[Expression, ...]

    def matches_name(self, name: str) -> bool:
        return all(operand.matches_name(name) for operand in self.operands)


@dataclass(frozen=True)
class Disjunction:
    operands: tuple[Expression, ...]

    def matches_name(self, name: str) -> bool:
        return any(operand.matches_name(name) for operand in self.operands)


type Expression = Identifier | Negation | Conjunction | Disjunction


def parse_expression(text: str) -> Expression:
    """Parse the `-k` expression `text`. Raise UsageError if it is malformed."""
    return _ExpressionParser(text).parse_all()


class _ExpressionParser:
    """A recursive-descent parser. `not` binds tighter than `and`, which binds tighter than `or`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = deque[str](_TOKEN.findall(text))

    def parse_all(self) -> Expression:
        if len(self._tokens) > _MAX_TOKENS:
            raise self._create_error(f"has more than {_MAX_TOKENS} tokens")
        expression = self._parse_disjunction(depth=0)
        if self._tokens:
            raise self._create_error(f"has '{self._tokens[0]}' where `and` or `or` is expected")
        return expression

    def _parse_disjunction(self, depth: int) -> Expression:
        operands = [self._parse_conjunction(depth)]
        while self._accept_token("or"):
            operands.append(self._parse_conjunction(depth))
        if len(operands) == 1:
            return operands[0]
        return Disjunction(tuple(operands))

    def _parse_conjunction(self, depth: int) -> Expression:
        operands = [self._parse_operand(depth)]
        while self._accept_token("and"):
            operands.append(self._parse_operand(depth))
        if len(operands) == 1:
            return operands[0]
        return Conjunction(tuple(operands))

    def _parse_operand(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            raise self._create_error(f"is nested more than {_MAX_DEPTH} levels deep")
        if not self._tokens or self._tokens[0] in (")", "and", "or"):
            raise self._create_error("is missing an operand")
        if self._accept_token("not"):
            return Negation(self._parse_operand(depth + 1))
        if self._accept_token("("):
            expression = self._parse_disjunction(depth + 1)
            if not self._accept_token(")"):
                raise self._create_error("is missing a closing parenthesis")
            return expression
        return Identifier(self._tokens.popleft().lower())

    def _accept_token(self, expected: str) -> bool:
        """Consume the next token if it is `expected`, and return whether it was."""
        if self._tokens and self._tokens[0] == expected:
            self._tokens.popleft()
            return True
        return False

    def _create_error(self, problem: str) -> UsageError:
        return UsageError(
            "bad-test-expression",
            f"-k {self._text[:_MAX_QUOTED_LENGTH]!r} {problem}.",
            fix="Combine identifiers with and, or, not and parentheses, as in: -k 'lerp and not cuda'",
        )

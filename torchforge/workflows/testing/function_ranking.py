"""Rank the functions of one test file by how likely each is to cover a change."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from torchforge.workflows.testing.changes import FileChange
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.outline import DefinitionKind, Outline
from torchforge.workflows.testing.plan import SelectedTest
from torchforge.workflows.testing.ranking import MAX_OPERATORS_PER_FILE
from torchforge.workflows.testing.signals import tokenize_name

# The weight of a term of the change, by its origin.
_EDITED_SYMBOL_WEIGHT = 3.0
_FILE_NAME_WEIGHT = 1.5
_OPERATOR_WEIGHT = 1.5
_CHANGED_LINE_WEIGHT = 0.7
# A term in a test's body is weaker evidence than one in its name, and a long body has more terms by chance.
_BODY_FACTOR = 0.7
_TYPICAL_BODY_LINE_COUNT = 30
# A test that is generated for a changed operator ranks like one whose name has a common token of the edited symbol.
_TABLE_TEST_SCORE = 4.0
_MIN_UNAMBIGUOUS_NAME_LENGTH = 3
_IDENTIFIER = re.compile(r"\w+", re.ASCII)


class RankedFunction(NamedTuple):
    test: SelectedTest
    score: float
    is_table_test: bool


class FunctionRanker:
    def __init__(self, changes: Sequence[FileChange], operator_tests: OperatorTests) -> None:
        self._identifier_weights: dict[str, float] = {}
        self._token_weights: dict[str, float] = {}
        operators: set[str] = set()
        for change in changes:
            named_operators = [name for symbol in change.symbols for name in operator_tests.find_in_symbol(symbol)]
            file_operators = change.operators if len(change.operators) <= MAX_OPERATORS_PER_FILE else ()
            operators.update(file_operators or named_operators)
            self._add_terms([*change.symbols, *named_operators], _EDITED_SYMBOL_WEIGHT)
            self._add_terms([PurePosixPath(change.path).stem], _FILE_NAME_WEIGHT)
            self._add_terms(file_operators, _OPERATOR_WEIGHT)
            self._add_terms(change.identifiers, _CHANGED_LINE_WEIGHT)
        self._variants = tuple(sorted(set(map(get_test_name_substring, filter(operator_tests.is_operator, operators)))))

    def rank_functions(self, outlines: Iterable[Outline]) -> list[RankedFunction]:
        """Return all test functions of `outlines`, likeliest first. Rare terms have more weight than common ones."""
        tests = [(outline, test) for outline in outlines for test in outline.list_definitions(DefinitionKind.TEST)]
        name_terms = [self._token_weights.keys() & tokenize_name(test.qualified_name) for _, test in tests]
        body_terms = [
            self._identifier_weights.keys() & _IDENTIFIER.findall(outline.get_source(test)) for outline, test in tests
        ]
        name_scores = _score_term_sets(name_terms, self._token_weights)
        body_scores = _score_term_sets(body_terms, self._identifier_weights)
        functions = []
        for (outline, test), name_score, body_score in zip(tests, name_scores, body_scores, strict=True):
            length_factor = math.sqrt(max(1, (test.last_line - test.first_line) / _TYPICAL_BODY_LINE_COUNT))
            score = name_score + _BODY_FACTOR * body_score / length_factor
            is_table_test = outline.is_table_test(test)
            variants = self._variants if is_table_test else ()
            if variants:
                score += _TABLE_TEST_SCORE
            functions.append(
                RankedFunction(SelectedTest(outline.path, test.qualified_name, variants), score, is_table_test)
            )
        return sorted(functions, key=lambda function: -function.score)

    def _add_terms(self, identifiers: Iterable[str], weight: float) -> None:
        for identifier in identifiers:
            self._identifier_weights[identifier] = max(self._identifier_weights.get(identifier, 0), weight)
            for token in tokenize_name(identifier):
                self._token_weights[token] = max(self._token_weights.get(token, 0), weight)


def get_test_name_substring(operator: str) -> str:
    """Return the substring that identifies the tests of `operator` by their names."""
    substring = f"_{operator.strip('_').lower()}"
    # A name as short as `eq` or `ne` starts many unrelated identifiers.
    if len(operator) < _MIN_UNAMBIGUOUS_NAME_LENGTH:
        return f"{substring}_"
    return substring


def _score_term_sets(term_sets: list[set[str]], weights: dict[str, float]) -> list[float]:
    """Return the sum of each set's weights, each multiplied by the term's inverse document frequency."""
    counts = Counter(term for terms in term_sets for term in terms)
    scores = {term: weights[term] * math.log((1 + len(term_sets)) / count) for term, count in counts.items()}
    return [math.fsum(scores[term] for term in terms) for terms in term_sets]

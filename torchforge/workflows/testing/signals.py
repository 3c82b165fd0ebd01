"""Compute the signals that relate one changed file to test files. Each gives a test file a strength from 0 to 1."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, cached_property

from torchforge.common.files import read_text_if_readable
from torchforge.workflows.testing.history import CommitHistory, compute_change_frequencies
from torchforge.workflows.testing.suite import IDENTIFIER, SuiteIndex

type FileScores = dict[str, float]
"""A value for each test file. Files with the value 0 may be omitted."""
type ScoreTable = dict[str, FileScores]
"""The values of several signals or features, by name."""

# A component of a name in CamelCase or snake_case.
_NAME_TOKEN = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z][a-z0-9]*")
_STOP_TOKENS = frozenset({"test", "py", "cpp", "h", "init", "src", "csrc"})
_INFLECTION_SUFFIX = re.compile(r"(?<=...)(?:s|ing|er)$")
# The first group is the name of a Python function, a class or a struct. The second is that of a C++ function.
_DEFINITION = re.compile(
    r"^(?:[ ]{0,4}(?:async )?def|class|struct) (?:[A-Z_]+_API )?(\w+)|^\w[\w:<>,&* ]*?[ &*:](\w+)\(", re.MULTILINE
)
# An identifier is too common to be a signal if it occurs in more test files than both of these limits allow.
_MAX_RARE_IDENTIFIER_FRACTION = 0.1
_MAX_RARE_IDENTIFIER_COUNT = 3
_RARITY_EXPONENT = -0.7
# Added to the best score before normalizing, so that weak evidence does not become a strength of 1.
_IDENTIFIER_SMOOTHING = 0.3
_MIN_PARTIAL_MATCH_LENGTH = 4
_PARTIAL_MATCH_FACTOR = 0.6


def get_module_name(path: str) -> str:
    """Return the dotted name of the Python module at `path`, which is relative to the checkout."""
    return path.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def get_import_names(path: str) -> set[str]:
    """Return the names under which a test file can import the Python module at `path`."""
    module = get_module_name(path)
    if not path.startswith("test"):
        return {module}
    # A test helper is also imported by its name relative to the test directory, or by its last component.
    last_component = module.rpartition(".")[2]
    return {module, module.partition(".")[2], last_component, f".{last_component}"}


class SignalExtractor:
    def __init__(self, suite: SuiteIndex) -> None:
        self._suite = suite

    def compute_path_signals(self, path: str) -> ScoreTable:
        """Return the signals that depend only on the changed file's `path`."""
        directory, name = os.path.split(path)
        stem = name.partition(".")[0]
        name_tokens = tokenize_name(stem)
        if name.startswith("__init__"):
            name_tokens = tokenize_name(os.path.basename(directory))
        path_tokens = name_tokens | tokenize_name(directory)
        return {
            "name": self._file_name_index.score_tokens(name_tokens),
            "name_in_path": self._file_name_index.score_tokens(path_tokens),
            "directory": self._directory_index.score_tokens(path_tokens),
            "owner": self._owner_index.score_tokens(path_tokens),
            "test_names": self._score_test_names(stem.strip("_").lower()),
        }

    def compute_content_signals(self, path: str) -> ScoreTable:
        """Return the signals that depend on the content of the changed file `path`, or of the test files."""
        text = read_text_if_readable(self._suite.root / path)
        defined_names = [name or cpp_function for name, cpp_function in _DEFINITION.findall(text)]
        return {
            "imports": self._score_importers(path),
            "definitions": self.score_identifiers(defined_names),
            "vocabulary": self.score_identifiers(IDENTIFIER.findall(text)),
            "module_named": self.score_identifiers([os.path.basename(path).partition(".")[0]]),
        }

    def score_identifiers(self, identifiers: Iterable[str]) -> FileScores:
        """Score the test files that contain some of `identifiers`. Rarer identifiers have more weight."""
        max_file_count = max(_MAX_RARE_IDENTIFIER_COUNT, _MAX_RARE_IDENTIFIER_FRACTION * len(self._suite.files))
        totals: FileScores = defaultdict(float)
        for identifier in set(identifiers):
            tests = self._suite.find_files_with_identifier(identifier, max_file_count)
            for test in tests:
                totals[test] += len(tests) ** _RARITY_EXPONENT
        scale = max(totals.values(), default=0) + _IDENTIFIER_SMOOTHING
        return {test: math.sqrt(total / scale) for test, total in totals.items()}

    def _score_importers(self, path: str) -> FileScores:
        """Score the test files that import `path`. The more there are, the lower the score."""
        if not path.endswith((".py", ".pyi")):
            return {}
        importers = self._suite.find_importing_files(get_import_names(path))
        return {test: 1 / math.log2(1 + len(importers)) for test in importers}

    def _score_test_names(self, stem: str) -> FileScores:
        """Score the files whose test names contain `stem`, as `test_while_loop_in_cond` contains `while_loop`."""
        if len(stem) < _MIN_PARTIAL_MATCH_LENGTH:
            return {}
        counts = {test: file.test_names.count(stem) for test, file in self._suite.files.items()}
        total = sum(counts.values()) + 1
        return {test: math.sqrt(count / total) for test, count in counts.items() if count}

    @cached_property
    def _file_name_index(self) -> _TokenIndex:
        return _TokenIndex({test: os.path.basename(test) for test in self._suite.files})

    @cached_property
    def _directory_index(self) -> _TokenIndex:
        """The index of each file's directory, relative to the top-level test directory."""
        return _TokenIndex({test: os.path.dirname(test).partition("/")[2] for test in self._suite.files})

    @cached_property
    def _owner_index(self) -> _TokenIndex:
        """The index of each file's owner labels, without prefixes such as `module:`."""
        return _TokenIndex({test: re.sub(r"\w+:", "", file.owners) for test, file in self._suite.files.items()})


def compute_history_signals(history: CommitHistory, path: str) -> ScoreTable:
    """Return how often each test file was changed together with `path`, and with any file in its directory."""
    return {
        "history": compute_change_frequencies(history.commits_by_file.get(path, ())),
        "directory_history": compute_change_frequencies(history.commits_by_directory.get(os.path.dirname(path), ())),
    }


@cache
def tokenize_name(name: str) -> frozenset[str]:
    """Split `name` into normalized tokens. `SparseTensors.cpp` and `test_sparse_tensor.py` give the same set."""
    tokens = {token.lower() for token in _NAME_TOKEN.findall(name)} - _STOP_TOKENS
    return frozenset(_INFLECTION_SUFFIX.sub("", token) for token in tokens)


class _TokenIndex:
    """An inverted index of one short label for each test file.

    The tokens of a label have weights that sum to 1, in proportion to their inverse document frequencies.
    """

    def __init__(self, labels: dict[str, str]) -> None:
        tokens_by_test = {test: tokenize_name(label) for test, label in labels.items()}
        file_counts = Counter(token for tokens in tokens_by_test.values() for token in tokens)
        rarities = {token: math.log(1 + len(labels) / count) for token, count in file_counts.items()}
        self._weights_by_token: ScoreTable = defaultdict(dict)
        for test, tokens in tokens_by_test.items():
            total_rarity = sum(rarities[token] for token in tokens)
            for token in tokens:
                self._weights_by_token[token][test] = rarities[token] / total_rarity

    def score_tokens(self, query_tokens: frozenset[str]) -> FileScores:
        """Return the fraction of each label that `query_tokens` cover. A partial match has a reduced weight."""
        long_tokens = tuple(token for token in query_tokens if len(token) >= _MIN_PARTIAL_MATCH_LENGTH)
        scores: FileScores = defaultdict(float)
        for label_token, weights in self._weights_by_token.items():
            if label_token in query_tokens:
                factor = 1.0
            elif _matches_partially(label_token, long_tokens):
                factor = _PARTIAL_MATCH_FACTOR
            else:
                continue
            for test, weight in weights.items():
                scores[test] += weight * factor
        return scores


def _matches_partially(label_token: str, query_tokens: tuple[str, ...]) -> bool:
    """Return whether `label_token` starts or ends with one of `query_tokens`, or is a prefix of one.

    For example, the label token `torchinductor` matches the query token `inductor`.
    """
    if label_token.startswith(query_tokens) or label_token.endswith(query_tokens):
        return True
    if len(label_token) < _MIN_PARTIAL_MATCH_LENGTH:
        return False
    return any(token.startswith(label_token) for token in query_tokens)

"""Rank the test files by how likely each is to cover a change.

A signal relates one changed file to test files. A feature aggregates a signal over all changed files, or describes a
test file by itself. The score of a test file is the sum of its features, weighted as in `weights.toml`.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
lazy import tomllib

from torchforge.common.units import format_count
from torchforge.workflows.testing.changes import FileChange
from torchforge.workflows.testing.history import CommitHistory
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.plan import format_name_list
from torchforge.workflows.testing.platforms import get_platforms
from torchforge.workflows.testing.signals import (
    ScoreTable,
    SignalExtractor,
    compute_history_signals,
    get_module_name,
)
from torchforge.workflows.testing.suite import SuiteIndex, is_top_level_test

# The operators of a source that has more than this would select half of the suite.
MAX_OPERATORS_PER_FILE = 60
_MAX_SAMPLED_CHANGES = 60
# With this many commits in the history, only the weights that were fitted with history apply.
_FULL_HISTORY_COMMIT_COUNT = 100
_NATIVE_DIRECTORIES = ("aten/", "c10/")

# The explanation of each signal, in order of preference.
_REASON_TEMPLATES = {
    "edited_symbols": "uses {symbol}, which you edited",
    "operators": "tests {operators}",
    "history": "edited together with {name} in {commits}",
    "name": "named like {name}",
    "imports": "imports {module}",
    "test_names": "has tests named after {name}",
    "definitions": "uses what {name} defines",
    "directory_history": "often edited together with {directory}/",
    "directory": "in the test directory of {directory}/",
    "owner": "has the owners' label of {directory}/",
    "vocabulary": "shares rare names with {name}",
    "name_in_path": "named like {directory}/",
}
# These signals are facts, so any strength justifies their reason. The others are heuristics.
_EXACT_SIGNALS = ("operators", "history", "directory_history", "imports")
_MIN_HEURISTIC_STRENGTH = 0.2
_MAX_REASONS = 2


class RankedFile(NamedTuple):
    path: str
    reasons: list[str]
    related_paths: list[str]
    """The changed files that have a signal for this test file."""


class FileRanker:
    def __init__(self, suite: SuiteIndex, history: CommitHistory, operator_tests: OperatorTests) -> None:
        self.history = history
        self._suite = suite
        self._operator_tests = operator_tests
        self._extractor = SignalExtractor(suite)
        self._signal_cache: dict[FileChange, ScoreTable] = {}

    def rank_tests(
        self, changes: Sequence[FileChange], max_count: int, allowed_paths: Collection[str] | None = None
    ) -> list[RankedFile]:
        """Return up to `max_count` test files for `changes`, likeliest first, optionally only from `allowed_paths`.

        A file for which no reason can be given is omitted.
        """
        signals_by_change = {}
        for change in self.sample_changes(changes):
            if change not in self._signal_cache:
                self._signal_cache[change] = self.compute_signals(change)
            signals_by_change[change] = self._signal_cache[change]
        if not signals_by_change:
            return []
        scores = self._compute_scores(self.compute_features(signals_by_change))
        ranking: list[RankedFile] = []
        for test in sorted(scores, key=lambda test: -scores[test]):
            if len(ranking) == max_count:
                break
            if allowed_paths is not None and test not in allowed_paths:
                continue
            reasons = self._explain_rank(test, signals_by_change)
            if reasons:
                ranking.append(RankedFile(test, reasons, _find_related_paths(test, signals_by_change)))
        return ranking

    @staticmethod
    def sample_changes(changes: Sequence[FileChange]) -> Sequence[FileChange]:
        """Return an evenly spaced sample of `changes`, which bounds the time to rank a bulk edit."""
        stride = len(changes) // _MAX_SAMPLED_CHANGES + 1
        return changes[::stride]

    def compute_signals(self, change: FileChange) -> ScoreTable:
        operator_fractions = {}
        if len(change.operators) <= MAX_OPERATORS_PER_FILE:
            for test, operators in self._operator_tests.group_by_test_file(change.operators).items():
                operator_fractions[test] = len(operators) / len(change.operators)
        return {
            **self._extractor.compute_path_signals(change.path),
            **self._extractor.compute_content_signals(change.path),
            **compute_history_signals(self.history, change.path),
            "edited_symbols": self._extractor.score_identifiers(change.symbols),
            "operators": operator_fractions,
            "edited_operators": operator_fractions if change.symbols else {},
        }

    def compute_features(self, signals_by_change: Mapping[FileChange, ScoreTable]) -> ScoreTable:
        """Return all features. Each signal gives two: its maximum over the changes, and its mean as `NAME_mean`."""
        features: ScoreTable = defaultdict(lambda: defaultdict(float))
        for signals in signals_by_change.values():
            for signal, strengths in signals.items():
                maximums = features[signal]
                means = features[f"{signal}_mean"]
                for test, strength in strengths.items():
                    maximums[test] = max(maximums[test], strength)
                    means[test] += strength / len(signals_by_change)
        features["popular"] = self.history.test_frequencies
        # The first commit that changed two files together is much stronger evidence than the tenth.
        for name in list(features):
            if "history" in name or name == "popular":
                features[name] = {test: math.log1p(value * 100) for test, value in features[name].items()}
        changed_paths = [change.path for change in signals_by_change]
        return features | self._compute_location_features(changed_paths) | self._static_features

    def _compute_location_features(self, changed_paths: list[str]) -> ScoreTable:
        tests = self._suite.files
        changed_platforms = {platform for path in changed_paths for platform in get_platforms(path)}
        native_count = sum(path.startswith(_NATIVE_DIRECTORIES) for path in changed_paths)
        native_fraction = native_count / max(len(changed_paths), 1)
        return {
            "other_platform": {test: 1.0 for test in tests if get_platforms(test) - changed_platforms},
            "same_platform": {test: 1.0 for test in tests if get_platforms(test) & changed_platforms},
            "main_suite": {test: native_fraction for test in tests if is_top_level_test(test)},
        }

    @cached_property
    def _static_features(self) -> ScoreTable:
        """The features that do not depend on the change."""
        files = self._suite.files
        file_counts = Counter(map(os.path.dirname, files))
        return {
            "size": {test: math.log(file.line_count) for test, file in files.items()},
            "directory_size": {test: math.log(file_counts[os.path.dirname(test)]) for test in files},
            "identifier_count": {test: math.log(2 + file.identifiers.count(" ")) for test, file in files.items()},
            "in_subdirectory": {test: 1.0 for test in files if not is_top_level_test(test)},
        }

    def _compute_scores(self, features: ScoreTable) -> dict[str, float]:
        weights = _interpolate_weights(self.history.commit_count)
        scores = dict.fromkeys(self._suite.files, 0.0)
        for feature, values in features.items():
            if feature in weights:
                # The history also has test files that no longer exist.
                for test in values.keys() & scores.keys():
                    scores[test] += weights[feature] * values[test]
        return scores

    def _explain_rank(self, test: str, signals_by_change: Mapping[FileChange, ScoreTable]) -> list[str]:
        """Return the best reasons to run `test`. Each refers to the change for which its signal is strongest."""
        reasons: list[str] = []
        explained_signals: list[str] = []
        for signal, template in _REASON_TEMPLATES.items():
            if signal == "name_in_path" and "name" in explained_signals:
                continue
            strength, change = max(
                (signals[signal].get(test, 0), change) for change, signals in signals_by_change.items()
            )
            threshold = 0 if signal in _EXACT_SIGNALS else _MIN_HEURISTIC_STRENGTH
            if strength > threshold:
                reasons.append(template.format(**self._get_template_values(test, change)))
                explained_signals.append(signal)
            if len(reasons) == _MAX_REASONS:
                break
        return reasons

    def _get_template_values(self, test: str, change: FileChange) -> dict[str, str]:
        directory, name = os.path.split(change.path)
        files_by_symbol = {symbol: self._suite.find_files_with_identifier(symbol) for symbol in change.symbols}
        used_symbols = [symbol for symbol, files in files_by_symbol.items() if test in files]
        rarest_symbol = min(used_symbols, key=lambda symbol: len(files_by_symbol[symbol]), default="")
        commit_count = sum(test in tests for tests, _ in self.history.commits_by_file.get(change.path, ()))
        operators_by_test = self._operator_tests.group_by_test_file(change.operators[:MAX_OPERATORS_PER_FILE])
        return {
            "directory": directory or ".",
            "name": name,
            "module": get_module_name(change.path),
            "symbol": rarest_symbol,
            "operators": format_name_list(operators_by_test.get(test, [])),
            "commits": format_count(commit_count, "commit"),
        }


@cache
def read_weights() -> dict[str, dict[str, float]]:
    """Return the tables of `weights.toml`."""
    return tomllib.loads(Path(__file__).with_name("weights.toml").read_text(encoding="utf-8"))


def _interpolate_weights(commit_count: int) -> dict[str, float]:
    """Return the weight of each feature, moving from `without_history` to `with_history` as `commit_count` grows."""
    tables = read_weights()
    history_fraction = min(1, commit_count / _FULL_HISTORY_COMMIT_COUNT)
    weights = {}
    for feature, weight_with_history in tables["with_history"].items():
        weight_without_history = tables["without_history"].get(feature, weight_with_history)
        weights[feature] = history_fraction * weight_with_history + (1 - history_fraction) * weight_without_history
    return weights | tables["manual"]


def _find_related_paths(test: str, signals_by_change: Mapping[FileChange, ScoreTable]) -> list[str]:
    return [
        change.path
        for change, signals in signals_by_change.items()
        if any(test in signals[signal] for signal in _REASON_TEMPLATES)
    ]

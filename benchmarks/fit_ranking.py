"""Prints the fitted tables of weights.toml: `python benchmarks/fit_ranking.py CHECKOUT PULL_REQUESTS`. Needs NumPy.

A softmax over the test files is fitted to put its mass on one that the author edited. The held-out part is never read.
"""

import sys
from pathlib import Path

import numpy
from pull_requests import iter_queries, read_splits

from torchforge.workflows.testing.history import CommitHistory
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.ranking import FileRanker, read_weights
from torchforge.workflows.testing.suite import SuiteIndex

FOLDS, STEPS, L2_PENALTY = 10, 10, 2.0


def create_training_set(root, path, names):
    """Each question has the other folds as its history."""
    suite, part = SuiteIndex(root), read_splits(path)[0]
    ranker = FileRanker(suite, CommitHistory.from_commits([]), operators := OperatorTests(suite))
    queries, rows, labels = list(iter_queries(part, suite, operators)), [], []
    for fold in range(FOLDS):
        hidden = {question.number for question in queries[fold::FOLDS]}
        ranker.history = CommitHistory.from_commits(
            part[number] for number in sorted(part.keys() - hidden, reverse=True)
        )
        for question in queries[fold::FOLDS]:
            features = ranker.compute_features(
                {change: ranker.compute_signals(change) for change in ranker.sample_changes(question.changes)}
            )
            rows.append(numpy.array([[features[name].get(test, 0) for test in suite.files] for name in names], "f").T)
            labels.append([test in question.edited_tests for test in suite.files])
    return numpy.array(rows), numpy.array(labels)


def fit_weights(values, labels):
    """By Newton's method, with shorter steps at first."""
    weights = numpy.zeros(values.shape[2], "f")
    for step in range(STEPS):
        scores = values @ weights
        mass = numpy.exp(scores - scores.max(1, keepdims=True))
        mass /= mass.compute_sum(1, keepdims=True)
        target = (mass + 1e-12) * labels
        target /= target.compute_sum(1, keepdims=True)
        flat, means = values.reshape(-1, len(weights)), numpy.einsum("qt,qtf->qf", mass, values)
        gradient = (target - mass).ravel() @ flat - L2_PENALTY * weights
        hessian = (flat * mass.reshape(-1, 1)).T @ flat - means.T @ means + L2_PENALTY * numpy.eye(len(weights))
        change = numpy.linalg.solve(hessian, gradient)
        weights += change * min(1, 2 ** (step - 4))
    return weights


def compute_top_five_rate(scores, labels):
    return numpy.take_along_axis(labels, numpy.argsort(-scores, 1)[:, :5], 1).any(1).mean()


def main(root, path):
    tables = {table: list(read_weights()[table]) for table in ("without_history", "with_history")}
    names = tables["with_history"]
    values, labels = create_training_set(root, path, names)
    for table, feature_names in tables.items():
        features = numpy.ascontiguousarray(values[..., [names.index(name) for name in feature_names]])
        weights = fit_weights(features, labels)
        print(
            f"\n[{table}]",
            *(f"{name} = {weight:.2f}" for name, weight in zip(feature_names, weights, strict=True)),
            sep="\n",
        )
        print(
            f"{table}: {compute_top_five_rate(features @ weights, labels):.1%} of {len(labels)} fitted to",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))

"""The files that each code generator reads.

Each run records a trace: the files that it opens, lists or looks for. Until a generator has run on the base commit, its
inputs are predicted instead, so that an edit of any other file does not have to wait for that run.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypedDict

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cmake_model.custom_commands import GeneratorRule
from torchforge.backends.overlay.engine.cmake_model.values import matches_pattern
from torchforge.backends.overlay.engine.config import OverlayConfig

if TYPE_CHECKING:
    from torchforge.backends.overlay.engine.baseline import Baseline
    from torchforge.backends.overlay.engine.tree import SourceTree

_IMPORT_STATEMENT = re.compile(r"^\s*(?:from \S+ )?import (?:\([^)]*|.*)", re.M)
_FILE_NAME_LITERAL = re.compile(r"""["']([\w/-]+\.\w+)["']""")
# A C++ file name refers to an output or an `#include`, and every package has an `__init__.py`.
_IGNORED_LITERALS = (*torch_layout.SOURCE_SUFFIXES, *torch_layout.HEADER_SUFFIXES, "/__init__.py")


class Revision(Enum):
    """The version of the checkout that a generator runs on."""

    BASE = "base"
    EDITED = "edit"


class GeneratorStamp(TypedDict):
    """The record of a completed run, which `support/run_generator.py` writes."""

    key: str
    edits: dict[str, str]
    """The digest of each file that differed from the base commit, by path."""
    inputs: list[str]
    """The trace. A directory that was listed has a trailing `/`."""


class PredictedInputs(TypedDict):
    files: list[str]
    """The files of the base commit that match `patterns`."""
    patterns: list[str]
    """CMake's declared dependencies, which also match files that are added later."""
    name_literals: list[str]
    """The file names in the generator's code, each after a `/`. They cover what CMake does not declare."""


def predict_inputs(
    generator: str, rule: GeneratorRule, files: Collection[str], read_file: Callable[[str], str]
) -> PredictedInputs:
    patterns = _extend_dependencies(generator, rule["dependencies"])
    prefixes = tuple(pattern.partition("*")[0] for pattern in patterns)
    candidates = sorted(path for path in files if path.startswith(prefixes))
    declared_files = [path for path in candidates if any(matches_pattern(path, pattern) for pattern in patterns)]
    name_literals = []
    # The stub generator never runs on the base commit, so its prediction is never replaced and has to be narrow.
    if generator in torch_layout.CXX_GENERATORS:
        scripts = {path: read_file(path) for path in declared_files if path.endswith(".py")}
        name_literals = _find_name_literals(torch_layout.GENERATORS[generator].script, scripts)
    return {"files": declared_files, "patterns": patterns, "name_literals": name_literals}


def _find_name_literals(main_script: str, scripts: dict[str, str]) -> list[str]:
    """Return the file names in `main_script` and in the imported modules among `scripts`, which maps paths to texts."""
    imported_names = set()
    for text in scripts.values():
        for statement in _IMPORT_STATEMENT.findall(text):
            imported_names.update(re.split(r"\W", statement))
    literals: set[str] = set()
    for path, text in scripts.items():
        if path == main_script or Path(path).stem in imported_names:
            literals.update(f"/{name}" for name in _FILE_NAME_LITERAL.findall(text))
    return sorted(name for name in literals if not name.endswith(_IGNORED_LITERALS))


def _extend_dependencies(generator: str, dependencies: list[str]) -> list[str]:
    """Add what CMake omits: some templates, the script's parent packages, and the headers that torchgen checks."""
    patterns = list(dependencies)
    for dependency in dependencies:
        directory = posixpath.dirname(dependency)
        if torch_layout.GENERATOR_TEMPLATE.search(dependency):
            patterns.append(f"{directory}/*")
        elif dependency.endswith(".in"):
            patterns.append(f"{directory}/*.in")
    script = PurePosixPath(torch_layout.GENERATORS[generator].script)
    patterns += [f"{package}/__init__.py" for package in script.parents if package.name]
    if generator == torch_layout.ATEN:
        patterns.append(f"{torch_layout.CHECKED_HEADERS}/*.h")
    return list(dict.fromkeys(patterns))


def get_stamp_path(config: OverlayConfig, generator: str, revision: Revision) -> Path:
    """Return the path of a run's stamp. Its outputs are in the directory of the same name without the suffix."""
    return config.work_directory / "generated" / f"{generator}-{revision.value}.json"


def read_stamp(config: OverlayConfig, generator: str, revision: Revision) -> GeneratorStamp | None:
    """Return None if the stamp is missing or corrupt, or is for another commit or version of forge."""
    path = get_stamp_path(config, generator, revision)
    try:
        stamp: GeneratorStamp = json.loads(path.read_text(encoding="utf-8"))
        is_valid = stamp["key"] == config.cache_key and {"inputs", "edits"} <= stamp.keys()
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None
    if is_valid and path.with_suffix("").is_dir():
        return stamp
    return None


class GeneratorInputs:
    def __init__(self, tree: SourceTree, baseline: Baseline) -> None:
        self._tree = tree
        self._predictions = baseline.predicted_inputs
        self._traces: dict[tuple[str, Revision], set[str] | None] = {}

    def get_dependent_generators(self, path: str) -> list[str]:
        """Return the generators whose output can depend on `path`."""
        return [name for name in self._predictions if self.filter_inputs(name, [path])]

    def filter_inputs(self, generator: str, paths: Iterable[str]) -> list[str]:
        """Return those of `paths` that `generator` reads at the base commit, or read in its last run on edits."""
        base_trace = self._get_trace(generator, Revision.BASE)
        edited_trace = self._get_trace(generator, Revision.EDITED)
        combined_trace = (base_trace or set()) | (edited_trace or set())
        return [
            path
            for path in paths
            if self._is_traced(path, combined_trace) or (base_trace is None and self._is_predicted(generator, path))
        ]

    def clear_cache(self) -> None:
        self._traces.clear()

    def _get_trace(self, generator: str, revision: Revision) -> set[str] | None:
        if (generator, revision) not in self._traces:
            stamp = read_stamp(self._tree.config, generator, revision)
            self._traces[generator, revision] = set(stamp["inputs"]) if stamp else None
        return self._traces[generator, revision]

    def _is_traced(self, path: str, trace: Collection[str]) -> bool:
        """Return whether a change of `path` is visible to a run that recorded `trace`."""
        if path in trace:
            return True
        entry = path
        while directory := posixpath.dirname(entry):
            if (f"{directory}/" in trace or entry in trace) and self._is_added_or_removed(entry):
                return True
            entry = directory
        return False

    def _is_added_or_removed(self, path: str) -> bool:
        tree = self._tree
        if path in tree.base_files or any(file.startswith(f"{path}/") for file in tree.base_files):
            return not (tree.config.root / path).exists()
        return True

    def _is_predicted(self, generator: str, path: str) -> bool:
        prediction = self._predictions[generator]
        matches_literal = f"/{path}".endswith(tuple(prediction["name_literals"]))
        return matches_literal or any(matches_pattern(path, pattern) for pattern in prediction["patterns"])

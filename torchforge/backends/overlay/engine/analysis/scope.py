"""What has to be compiled for the checkout's changes: edited sources, generated code and their dependents."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.affected_sources import AffectedSources
from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW, REMOVED, read_changes
from torchforge.backends.overlay.engine.analysis.header_impact import Impact
from torchforge.backends.overlay.engine.analysis.identifier_index import IdentifierIndex
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph, get_generator_node, is_code
from torchforge.backends.overlay.engine.analysis.preprocessor import CreateCommands, OverlayPreprocessor
from torchforge.backends.overlay.engine.baseline import Baseline
from torchforge.backends.overlay.engine.codegen.generators import CodeGenerator, run_generators
from torchforge.backends.overlay.engine.codegen.inputs import GeneratorInputs
from torchforge.backends.overlay.engine.headers import HeaderSearch
from torchforge.backends.overlay.engine.ninja_file import RunSteps
from torchforge.backends.overlay.engine.third_party import get_first_party_includes
from torchforge.backends.overlay.engine.tree import GeneratedFile, SourceTree
from torchforge.common.files import read_text_if_readable

GENERATED = "is generated from your edits"


class ResolvedScope(NamedTuple):
    impact: Impact
    headers_to_check: set[str]
    """Unedited headers that the edits affect. One includer of each has to be compiled."""


class BuildScope:
    def __init__(self, tree: SourceTree, baseline: Baseline) -> None:
        self._tree = tree
        self._generator_rules = baseline.cmake_model["generators"]
        predictions = baseline.predicted_inputs
        templates = {name: predictions[name]["files"] for name in torch_layout.CXX_GENERATORS if name in predictions}
        include_directories = get_first_party_includes(baseline.cmake_model)
        self.include_graph = IncludeGraph(tree, baseline.macros, include_directories, templates)
        self.include_graph.add_files(filter(is_code, tree.differences))
        self.header_search = HeaderSearch(tree, self.include_graph, baseline)
        self.generator_inputs = GeneratorInputs(tree, baseline)
        self.changes = read_changes(tree, baseline, self.include_graph)
        self.pending_generators: list[CodeGenerator] = []
        """The generators that have to run before the list of sources is complete."""
        self._visited_generators: set[str] = set()
        self.identifier_index = IdentifierIndex(tree, self.include_graph, self.header_search)

    def resolve_dependents(
        self,
        variables: Mapping[str, str],
        planned_sources: Collection[str],
        create_commands: CreateCommands,
        run_steps: RunSteps | None,
    ) -> ResolvedScope:
        """Run the generators that the edits require, and return the unedited sources that they affect.

        `variables` has the hidden variables that the overlay redefines, and `planned_sources` the sources of the
        build's previous plan. Without `run_steps`, only the generators' existing output is used.
        """
        tree = self._tree
        preprocessor = OverlayPreprocessor(tree, self.include_graph, self.header_search, create_commands, run_steps)
        unvisited = self._generator_rules.keys() - self._visited_generators
        names = {name for name in unvisited if self.generator_inputs.filter_inputs(name, tree.differences)}
        self._run_generators(names, run_steps)
        while True:
            affected = AffectedSources(
                tree, self.changes, variables, self.include_graph, self.identifier_index, preprocessor
            )
            candidates = affected.candidates
            sources = {*self.changes.sources, *planned_sources, *candidates.sources, *candidates.reasons}
            names = {
                name
                for name in self._generator_rules.keys() - self._visited_generators
                if name in candidates.generators or self._is_output_included(name, sources)
            }
            if not names:
                return ResolvedScope(affected.impact, candidates.headers_to_check)
            self._run_generators(names, run_steps)

    def _is_output_included(self, generator: str, sources: Collection[str]) -> bool:
        if generator not in torch_layout.CXX_GENERATORS:
            return False
        return not self.include_graph.get_unconditional_includers(get_generator_node(generator)).isdisjoint(sources)

    def _run_generators(self, names: Collection[str], run_steps: RunSteps | None) -> None:
        inputs = self.generator_inputs
        generators = [CodeGenerator(self._tree, inputs, name, self._generator_rules[name]) for name in sorted(names)]
        # The first run for the wheel's commit can show that an edited file is an input, which needs a second run.
        for _ in range(2):
            if run_steps and any(generator.get_pending_revisions() for generator in generators):
                run_generators(self._tree, inputs, generators, run_steps)
        self._visited_generators.update(names)
        for generator in generators:
            if generator.get_pending_revisions():
                self.pending_generators.append(generator)
            else:
                self._add_output(generator)

    def _add_output(self, generator: CodeGenerator) -> None:
        files = generator.collect_output()
        if torch_layout.INTERNED_STRINGS in files and not self._uses_new_symbols(files[torch_layout.INTERNED_STRINGS]):
            del files[torch_layout.INTERNED_STRINGS]
        self._tree.add_generated_files(files)
        for path, (base_file, current_file) in files.items():
            if base_file == current_file:
                continue
            state = EDITED
            if base_file is None:
                state = NEW
            elif current_file is None:
                state = REMOVED
            if path.endswith(torch_layout.HEADER_SUFFIXES):
                self.changes.headers[path] = state
            elif path.endswith(torch_layout.SOURCE_SUFFIXES):
                self.changes.sources[path] = GENERATED if state == EDITED else state
        self.include_graph.add_files(filter(is_code, (*files, *self._tree.differences)))

    def _uses_new_symbols(self, header: GeneratedFile) -> bool:
        """Return whether an edited file uses a JIT symbol constant that only the new version of `header` has.

        The JIT numbers `aten::` and `attr::` names alphabetically, so a new one changes the code of nearly every file.
        The wheel's numbers stay until an edit needs the constant. A lookup by string finds any name.
        """
        new_symbols = _read_jit_symbols(header.current) - _read_jit_symbols(header.base)
        texts = [self._tree.read_current_text(path) for path in self._tree.differences if is_code(path)]
        patterns = [rf"(?<![\"\w]){namespace}::{name}\b" for namespace, name in new_symbols]
        return any(re.search(pattern, text) for pattern in patterns for text in texts)


def _read_jit_symbols(header: Path | None) -> set[tuple[str, str]]:
    if header is None:
        return set()
    return set(re.findall(r"_\((\w+), (\w+)\)", read_text_if_readable(header)))

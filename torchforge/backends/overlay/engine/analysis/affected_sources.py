"""Finds the unedited sources that the edits affect: selects the candidates, then applies the proof rules to them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW, REMOVED, Changes
from torchforge.backends.overlay.engine.analysis.header_edit import HeaderEdit
from torchforge.backends.overlay.engine.analysis.header_impact import (
    CHECK_REASON,
    Impact,
    ImpactRequest,
    analyze_includers,
    format_origin,
)
from torchforge.backends.overlay.engine.analysis.identifier_index import IdentifierIndex
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph, get_generator_node
from torchforge.backends.overlay.engine.analysis.prefilter import PrefilterResult, select_suspect_files
from torchforge.backends.overlay.engine.analysis.preprocessor import OverlayPreprocessor
from torchforge.backends.overlay.engine.analysis.roles import is_source
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature

# Up to this many includers are all preprocessed, which takes no longer than the prefilter.
_MAX_UNFILTERED_SOURCES = 24
_MIN_SAMPLED_SOURCES = 200
_SAMPLE_SIZE = 16


class Candidates(NamedTuple):
    sources: set[str]
    """The sources to which the proof rules have to be applied."""
    reasons: dict[str, str]
    """The sources for which it is already known that no rule applies."""
    generators: set[str]
    """The generators whose output can be affected."""
    headers_to_check: set[str]
    """The affected headers that none of `sources` may include, and that have to be compiled once."""
    names: set[str]


class AffectedSources:
    """Holds for one state of the tree, so it is created again after a generator has run."""

    def __init__(
        self,
        tree: SourceTree,
        changes: Changes,
        variables: Mapping[str, str],
        include_graph: IncludeGraph,
        index: IdentifierIndex,
        preprocessor: OverlayPreprocessor,
    ) -> None:
        """`variables` has the hidden variables that the overlay redefines, each with the source that defines it."""
        self._tree = tree
        self._changes = changes
        self._variables = dict(variables)
        self._include_graph = include_graph
        self._index = index
        self._preprocessor = preprocessor
        self._changed_macros = sorted({name for macros in changes.macros.values() for name in macros})

    @cached_property
    def candidates(self) -> Candidates:
        if not (self._changes.headers or self._changed_macros or self._variables):
            return Candidates(set(), {}, set(), set(), set())
        fields = self._load_cached("candidates")
        if fields is None:
            fields = self._save_cached("candidates", self._select_candidates())
        return Candidates(*fields)

    @cached_property
    def impact(self) -> Impact:
        candidates = self.candidates
        impact = Impact({}, {}, set())
        if candidates.sources:
            fields = self._load_cached("impact")
            if fields is None:
                fields = self._save_cached("impact", self._analyze_candidates())
            impact = Impact(*fields)
        return Impact(impact.reasons | candidates.reasons, impact.affected_words, impact.names | candidates.names)

    def _select_candidates(self) -> Candidates:
        graph = self._include_graph
        roots = {*self._changes.headers, *self._find_variable_declarations(), *self._find_macro_users()}
        includers = graph.find_possible_includers(roots)
        sources = set(filter(self._needs_analysis, includers))
        generators = {name for name in torch_layout.CXX_GENERATORS if get_generator_node(name) in includers}
        selection = PrefilterResult()
        if len(sources) > _MAX_UNFILTERED_SOURCES and not (self._changed_macros or self._has_shadowing_header()):
            edits = {path: edit for path, edit in self._edits.items() if path in graph}
            selection = select_suspect_files(edits, self._variables, self._index, self._preprocessor)
        reasons = {
            source: f"includes {header}"
            for header in sorted(selection.affected_headers, reverse=True)
            for source in sources & graph.get_transitive_includers(header)
        }
        if selection.suspect_files is not None:
            sources &= graph.find_possible_includers(selection.suspect_files)
            if not (selection.suspect_files or selection.accounted_files or selection.affected_headers):
                generators = set()
        return Candidates(
            sources - reasons.keys(), reasons, generators, set(selection.accounted_files), set(selection.names)
        )

    def _has_shadowing_header(self) -> bool:
        """Return whether a new header can satisfy an `#include` or a `__has_include` that was in the base commit."""
        for path, state in self._changes.headers.items():
            naming_files = self._include_graph.find_naming_files(path) if state == NEW else ()
            file_name = posixpath.basename(path)
            if any(file_name in self._tree.read_base_text(file) for file in naming_files):
                return True
        return False

    def _needs_analysis(self, path: str) -> bool:
        generated_file = self._tree.generated_files.get(path)
        if generated_file:
            return all(generated_file) and path.endswith(torch_layout.SOURCE_SUFFIXES)
        return is_source(path) and path in self._tree.base_files and path not in self._changes.sources

    def _find_macro_users(self) -> set[str]:
        """Return the files that may use a macro whose definition in the CMake files has changed."""
        paths = set()
        for macro in self._changed_macros:
            users = self._index.find_files(macro)
            paths.update(self._tree.base_files if users is None else users)
        return paths

    def _find_variable_declarations(self) -> set[str]:
        """Return the files that declare one of the hidden variables, through which other sources can use it."""
        paths = set()
        for name, source in self._variables.items():
            extern_declaration = rf"\bextern\b[^;]*\b{name}\b"
            # A static member, an argument of a macro that declares it, or its name in another library's headers.
            other_declaration = rf"(?:\bstatic\b[^;{{}}]*|\b[A-Z0-9_]+\([^;]*|#\s*define \w+ )\b{name}\b"
            for path in self._index.find_spelling_files(name) - {source}:
                text = self._tree.read_base_text(path)
                is_included = source in self._include_graph.get_transitive_includers(path)
                if re.search(extern_declaration, text) or (is_included and re.search(other_declaration, text)):
                    paths.add(path)
        return paths

    @cached_property
    def _edits(self) -> dict[str, HeaderEdit]:
        edits = {}
        for path, state in self._changes.headers.items():
            base_text = self._tree.read_base_text(path) if state in (EDITED, REMOVED) else None
            text = self._tree.read_current_text(path) if state in (EDITED, NEW) else None
            edits[path] = HeaderEdit(path, base_text, text)
        return edits

    def _analyze_candidates(self) -> Impact:
        """Apply the proof rules, unless a sample shows that they would skip next to none of many candidates."""
        sources = self.candidates.sources
        if len(sources) >= _MIN_SAMPLED_SOURCES:
            compilable = sorted(filter(self._preprocessor.can_preprocess, sources - self._tree.generated_files.keys()))
            sample = set(compilable[:: max(1, len(compilable) // _SAMPLE_SIZE)][:_SAMPLE_SIZE])
            impact = analyze_includers(self._create_request(sample), self._preprocessor)
            reasons = [reason for reason in impact.reasons.values() if not reason.startswith(CHECK_REASON)]
            if sample and len(reasons) == len(sample):
                origin = format_origin(self._create_request(sample), ())
                return impact._replace(reasons=dict.fromkeys(sources, f"may be affected by an edit of {origin}"))
        return analyze_includers(self._create_request(sources), self._preprocessor)

    def _create_request(self, sources: set[str]) -> ImpactRequest:
        generated_files = self._tree.generated_files
        generated_sources = sources.intersection(generated_files)
        return ImpactRequest(
            edits=self._edits,
            sources=sources,
            generated_texts={path: self._tree.read_base_text(path) for path in generated_sources},
            regenerated_sources=[path for path in generated_sources if path in self._changes.sources],
            changed_macros=self._changed_macros,
            has_shadowing_header=self._has_shadowing_header(),
            variables=self._variables,
        )

    @cached_property
    def _cache_key(self) -> str:
        """The signatures are taken before any file is read, so an edit during the analysis makes the entry invalid."""
        tree = self._tree
        headers = [(path, get_file_signature(tree.get_location(path))) for path in sorted(self._changes.headers)]
        generated_sources = [
            (path, get_file_signature(tree.get_location(path)))
            for path in sorted(tree.generated_files)
            if path.endswith(torch_layout.SOURCE_SUFFIXES)
        ]
        edits = [headers, generated_sources, sorted(self._changes.sources), self._changes.macros, self._variables]
        return compute_json_digest([edits, dict(tree.config.variables), self._preprocessor.environment_key])

    def _load_cached(self, name: str) -> Any:
        return disk_cache.load_entry(self._get_cache_path(name), self._cache_key)

    def _save_cached(self, name: str, value: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._preprocessor.is_incomplete:
            disk_cache.save_entry(self._get_cache_path(name), self._cache_key, tuple(value))
        return value

    def _get_cache_path(self, name: str) -> str:
        """One build passes through several states, and each has its own file."""
        state = f"{len(self._tree.generated_files)}-{len(self._variables)}"
        return f"{self._tree.config.work_directory}/analysis/{name}-{state}"

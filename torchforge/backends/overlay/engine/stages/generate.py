"""Stage 2: runs the code generators, slices their output, and lists the units to compile."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW, REMOVED, USER_CHANGE_REASONS
from torchforge.backends.overlay.engine.analysis.header_impact import CHECK_REASON, Impact
from torchforge.backends.overlay.engine.analysis.scope import GENERATED
from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.codegen.slicing import Slice, slice_source
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit, LinkRequirements
from torchforge.backends.overlay.engine.compiler_commands import CommandFactory
from torchforge.backends.overlay.engine.link.library import get_local_symbols
from torchforge.backends.overlay.engine.ninja_file import RunSteps
from torchforge.backends.overlay.engine.stages.analyze import Analysis
from torchforge.backends.overlay.engine.syntax.outline import may_drop_definitions, split_tokens
from torchforge.common.errors import Finding, has_error
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature


def generate_plan(analysis: Analysis, run_steps: RunSteps | None) -> CompilePlan:
    """Return the first plan of a build. Without `run_steps`, only the generators' existing output is used."""
    return _create_plan(analysis, LinkRequirements(), {}, analysis.scope.changes.findings, run_steps)


def extend_plan(
    plan: CompilePlan, requirements: LinkRequirements, findings: Sequence[Finding], run_steps: RunSteps
) -> CompilePlan:
    """Return a plan that also satisfies `requirements`, and has `findings` added to those of `plan`."""
    merged_requirements = plan.requirements.merge_with(requirements)
    return _create_plan(plan.analysis, merged_requirements, plan.source_reasons, [*plan.findings, *findings], run_steps)


def _create_plan(
    analysis: Analysis,
    requirements: LinkRequirements,
    previous_sources: Mapping[str, str],
    previous_findings: Sequence[Finding],
    run_steps: RunSteps | None,
) -> CompilePlan:
    scope = analysis.scope
    if has_error(previous_findings):
        # The build is certain to fail, so the generators would only delay the error.
        run_steps = None
    empty_plan = CompilePlan(
        analysis=analysis,
        requirements=requirements,
        source_reasons={},
        slices={},
        units=(),
        omitted_cuda_sources=(),
        pending_generators=(),
        findings=tuple(previous_findings),
    )
    create_commands = CommandFactory(empty_plan).create_preprocessor_commands
    impact, headers_to_check = scope.resolve_dependents(
        requirements.hidden_variables, previous_sources, create_commands, run_steps
    )
    generated_files = analysis.context.tree.generated_files
    # Generated sources are selected when they are sliced.
    dependents = {path: reason for path, reason in impact.reasons.items() if path not in generated_files}
    selector = _SourceSelector(analysis, requirements, {**dependents, **scope.changes.sources, **previous_sources})
    selector.slice_generated_sources(impact)
    selector.add_header_check_sources(headers_to_check)
    plan = replace(
        empty_plan,
        source_reasons=selector.source_reasons,
        slices=selector.slices,
        pending_generators=tuple(scope.pending_generators),
        affected_names=frozenset(impact.names),
    )
    return _add_units(plan)


class _SourceSelector:
    """Completes the set of affected sources with those that `BuildScope` does not select."""

    def __init__(self, analysis: Analysis, requirements: LinkRequirements, source_reasons: dict[str, str]) -> None:
        self._analysis = analysis
        self._context = analysis.context
        self._tree = analysis.context.tree
        self._requirements = requirements
        self.source_reasons = source_reasons
        self.slices: dict[str, Slice] = {}

    def slice_generated_sources(self, impact: Impact) -> None:
        """Select the generated sources that the edits affect, each as a slice if that is possible."""
        for path, (base_file, current_file) in self._tree.generated_files.items():
            if not (base_file and current_file and path.endswith(torch_layout.SOURCE_SUFFIXES)):
                continue
            is_changed = base_file != current_file
            needs_full_compile = path in impact.reasons or path in self._requirements.unsliced_sources
            identifiers = impact.affected_words.get(path, set())
            if not (needs_full_compile or is_changed or identifiers):
                continue
            library = self._find_library(path)
            if library is None:
                self.source_reasons.pop(path, None)
                continue
            source_slice = None if needs_full_compile else self._load_slice(path, library, identifiers)
            if source_slice is not None:
                if not source_slice.text:
                    self.source_reasons.pop(path, None)
                    continue
                self.slices[path] = source_slice
            reason = GENERATED if is_changed else "is generated code that your edits affect"
            self.source_reasons.setdefault(path, reason)

    def add_header_check_sources(self, affected_headers: Collection[str]) -> None:
        """Select one includer of each edited or affected header that no source compiles, to report its errors."""
        for header in sorted({*affected_headers, *filter(self._has_edited_tokens, self._analysis.changed_headers)}):
            includers = self._analysis.scope.include_graph.get_transitive_includers(header)
            if not any(map(self._is_compilable, includers.intersection(self.source_reasons))):
                source = self._find_compilable_includer(header)
                if source:
                    self.source_reasons[source] = f"{CHECK_REASON} {header}"

    def _has_edited_tokens(self, header: str) -> bool:
        tree = self._tree
        if self._analysis.changed_headers[header] != EDITED or header in tree.generated_files:
            return False
        return split_tokens(tree.get_outline(header, in_base=True).text) != split_tokens(tree.get_outline(header).text)

    def _find_compilable_includer(self, header: str) -> str | None:
        """Prefer the source with the same stem as `header`, then its direct includers."""
        graph = self._analysis.scope.include_graph
        stem = header.rpartition(".")[0]
        direct_includers = graph.get_direct_includers(header)
        candidates = sorted(
            graph.get_transitive_includers(header) & self._context.baseline.built_sources,
            key=lambda path: (path.rpartition(".")[0] != stem, path not in direct_includers, path),
        )
        return next((path for path in candidates if self._is_compilable(path)), None)

    def _is_compilable(self, path: str) -> bool:
        library = self._find_library(path)
        if self.source_reasons.get(path) == NEW:
            return True
        if library is None or self._analysis.is_toolkit_missing(path, library):
            return False
        return not self._analysis.header_search.get_missing_headers(path)

    def _find_library(self, path: str) -> str | None:
        excluded_libraries = self._requirements.get_excluded_libraries(path)
        return self._analysis.library_selector.find_for_existing_source(path, excluded_libraries)

    def _load_slice(self, path: str, library: str, identifiers: set[str]) -> Slice | None:
        """Return the result of `slice_source`. It is cached on disk, because parsing one source takes a second."""
        tree = self._tree
        libraries = self._context.libraries
        base_file, current_file = tree.generated_files[path]

        def compute_fields() -> tuple[Any, ...]:
            file_name = posixpath.basename(path)
            local_symbols = {}
            # Only the Python bindings have tables that refer to the local functions of the wheel's object.
            if libraries.uses_python(library):
                local_symbols = get_local_symbols(libraries[library], file_name)
            base_outline = tree.get_outline(path, in_base=base_file != current_file)
            return tuple(
                slice_source(base_outline, tree.get_outline(path), identifiers, file_name, local_symbols) or ()
            )

        signatures = [get_file_signature(file or "") for file in (base_file, current_file)]
        key = compute_json_digest([*signatures, sorted(identifiers)])
        fields = get_or_compute(self._context.config, f"parts/{path}.stored", compute_fields, key)
        if not fields:
            return None
        return Slice(*fields)


def _add_units(plan: CompilePlan) -> CompilePlan:
    """Return `plan` with the units of each source that can be compiled, and with findings for the other sources."""
    analysis = plan.analysis
    units: list[CompileUnit] = []
    omitted_cuda_sources = []
    findings = list(plan.findings)
    for path, reason in sorted(plan.source_reasons.items()):
        is_user_change = reason in USER_CHANGE_REASONS and path not in plan.context.tree.generated_files
        libraries = plan.select_libraries(path)
        if not libraries and is_user_change and path not in analysis.changed_headers:
            cause = f"{path} is not part of this wheel, so the edit has no effect."
            fix = f"To build it, build from source: {plan.config.get_value('FORGE_SOURCE_BUILD')}"
            findings.append(Finding("not-in-wheel", "warning", cause, fix=fix))
        for library in libraries:
            unsupported_reason = plan.context.get_unsupported_reason(library)
            if unsupported_reason:
                findings.append(plan.create_refusal(path, unsupported_reason))
            elif not analysis.is_toolkit_missing(path, library):
                for unit in _create_units(plan, path, library):
                    units.append(replace(unit, is_additional_library=library != libraries[0]))
            elif path not in omitted_cuda_sources:
                omitted_cuda_sources.append(path)
    return replace(
        plan,
        units=tuple(units),
        omitted_cuda_sources=tuple(omitted_cuda_sources),
        findings=tuple(dict.fromkeys(findings)),
    )


def _create_units(plan: CompilePlan, path: str, library: str) -> list[CompileUnit]:
    units = [CompileUnit(path, library, variant) for variant in plan.context.get_initial_variants(path)]
    for variant in torch_layout.VARIANT_FLAGS:
        unit = CompileUnit(path, library, variant)
        if unit in plan.requirements.additional_units and unit not in units:
            units.append(unit)
    base_units = [replace(unit, is_base_version=True) for unit in units]
    if _can_remove_definitions(plan, path) or not plan.requirements.additional_units.isdisjoint(base_units):
        units += base_units
    return units


def _can_remove_definitions(plan: CompilePlan, path: str) -> bool:
    """Return whether the source `path` may have stopped defining a symbol that the wheel's code uses.

    Header edits do not count: if one changes the symbol of a definition, its callers are compiled too.
    """
    tree = plan.context.tree
    reason = plan.source_reasons[path]
    if reason == EDITED:
        return may_drop_definitions(tree.get_outline(path, in_base=True), tree.get_outline(path))
    return reason == REMOVED

"""Classifies the files that differ from the wheel's commit: sources to compile, headers to analyze, and refusals."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.build_files import read_build_edit
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph, get_external_node
from torchforge.backends.overlay.engine.analysis.roles import Role, get_role, is_source
from torchforge.backends.overlay.engine.baseline import Baseline
from torchforge.backends.overlay.engine.cmake_model.model import Definitions
from torchforge.backends.overlay.engine.syntax.outline import split_tokens, strip_comments
from torchforge.backends.overlay.engine.third_party import get_header_provider
from torchforge.backends.overlay.engine.tree import ADDED, DELETED, SourceTree
from torchforge.common.errors import Finding

# The reasons for compiling a source that are the user's direct doing. They are printed after its path.
EDITED = "edited"
NEW = "new"
REMOVED = "deleted"
_HAS_CUSTOM_FLAGS = "was named for flags of its own"
USER_CHANGE_REASONS = (EDITED, NEW, REMOVED, _HAS_CUSTOM_FLAGS)

SOURCE_BUILD_REASONS = {
    Role.THIRD_PARTY: "third-party code is compiled into the wheel",
    Role.FIXED_INPUT: "the wheel's build made files from it that forge cannot make again",
    Role.SEPARATE_PROGRAM: "it is built into a program of its own, outside torch's libraries",
}
"""By role, why an edit cannot be overlaid and needs a build from source."""

_REASONS_BY_STATUS = {ADDED: NEW, DELETED: REMOVED}
_C_COMMENT_SUFFIXES = (".h.in", ".proto", ".fbs", *torch_layout.SOURCE_SUFFIXES, *torch_layout.HEADER_SUFFIXES)
_MAX_LISTED_PATHS = 4
_MAX_EVIDENCE_LENGTH = 300


@dataclass
class Changes:
    sources: dict[str, str] = field(default_factory=dict)
    """By path, one of USER_CHANGE_REASONS, or the reason why an unchanged source is compiled."""
    headers: dict[str, str] = field(default_factory=dict)
    """By path, EDITED, NEW or REMOVED. Any file that a source includes counts as a header."""
    macros: Definitions = field(default_factory=dict)
    """The macros that edits of the CMake files changed. The value of one that is no longer defined is ""."""
    findings: list[Finding] = field(default_factory=list)


def read_changes(tree: SourceTree, baseline: Baseline, graph: IncludeGraph) -> Changes:
    """Classify `tree.differences`. Refusals are in the result's findings, and are not raised."""
    changes = Changes()
    for path in tree.differences:
        _add_changed_file(changes, tree, baseline, graph, path)
    changes.sources = dict.fromkeys(_find_sources_with_custom_flags(tree), _HAS_CUSTOM_FLAGS) | changes.sources
    if tree.differences:
        changes.findings += _check_generator_rules(tree, baseline)
    build_files = [path for path in tree.differences if get_role(path) == Role.BUILD_FILE]
    if build_files:
        _add_build_file_edits(changes, tree, baseline, build_files)
    changes.findings += _check_deleted_headers(changes.headers, graph)
    return changes


def find_submodule_users(graph: IncludeGraph, baseline: Baseline, path: str) -> set[str]:
    """Return the files that transitively include a header of the submodule `third_party/NAME` that contains `path`."""
    submodule = "/".join(path.split("/")[:2])
    includers: set[str] = set()
    for header_name in graph.get_external_names():
        if get_header_provider(baseline.cmake_model, header_name) == submodule:
            includers.update(graph.get_transitive_includers(get_external_node(header_name)))
    return includers


def format_path_list(names: list[str]) -> str:
    """Return the first few of `names`, one on each line, followed by the number of the others."""
    lines = names[:_MAX_LISTED_PATHS]
    if len(names) > _MAX_LISTED_PATHS:
        lines.append(f"and {len(names) - _MAX_LISTED_PATHS} more")
    return "\n".join(lines)


def _add_changed_file(changes: Changes, tree: SourceTree, baseline: Baseline, graph: IncludeGraph, path: str) -> None:
    role = get_role(path)
    reason = _REASONS_BY_STATUS.get(tree.differences[path], EDITED)
    is_included = path in graph and any(map(is_source, graph.get_transitive_includers(path) - {path}))
    if role == Role.SOURCE:
        changes.sources[path] = reason
    elif role == Role.HEADER_ONLY_SUBMODULE:
        sources = filter(is_source, find_submodule_users(graph, baseline, path))
        # A source that already has a reason keeps it.
        changes.sources = dict.fromkeys(sources, f"includes third_party/{path.split('/')[1]}") | changes.sources
    elif role in SOURCE_BUILD_REASONS and not _is_comment_only_edit(tree, path):
        remedy = ""
        if path.startswith("third_party/"):
            remedy = "If you did not mean to change it: `git submodule update --init --recursive`."
        changes.findings.append(tree.config.create_refusal(path, SOURCE_BUILD_REASONS[role], remedy=remedy))
    elif role == Role.OTHER_BACKEND and not is_included:
        cause = f"{path} is for a backend that the wheel does not have, so the edit has no effect."
        changes.findings.append(Finding("not-in-wheel", "warning", cause))
    if role == Role.HEADER or (is_included and role not in SOURCE_BUILD_REASONS):
        changes.headers[path] = reason


def _is_comment_only_edit(tree: SourceTree, path: str) -> bool:
    if not path.endswith(_C_COMMENT_SUFFIXES):
        return False
    base_tokens = split_tokens(strip_comments(tree.read_base_text(path)))
    return base_tokens == split_tokens(strip_comments(tree.read_current_text(path)))


def _find_sources_with_custom_flags(tree: SourceTree) -> list[str]:
    """Return the sources in FORGE_DEBUG_INFO and FORGE_OPTIMIZE, which are compiled even if they are unchanged."""
    paths = [*tree.config.get_list("FORGE_DEBUG_INFO"), *tree.config.get_list("FORGE_OPTIMIZE")]
    return [path for path in paths if is_source(path) and tree.get_location(path).exists()]


def _check_generator_rules(tree: SourceTree, baseline: Baseline) -> list[Finding]:
    """Return a refusal for each generator without a parsed CMake rule, since edits of its inputs would be missed."""
    reason = "forge cannot read this generator's command from the CMake files, so any edit may be one of its inputs"
    return [
        tree.config.create_refusal(generator.script, reason, remedy="Update forge.")
        for name, generator in torch_layout.GENERATORS.items()
        if generator.script in tree.base_files and name not in baseline.cmake_model["generators"]
    ]


def _add_build_file_edits(changes: Changes, tree: SourceTree, baseline: Baseline, build_files: list[str]) -> None:
    edit = read_build_edit(tree, build_files, baseline.cmake_options)
    changes.macros = edit.macros
    for path, command in edit.unsupported_commands.items():
        reason = "it changes how PyTorch is built, beyond its lists of sources and its macros"
        changes.findings.append(tree.config.create_refusal(path, reason, command[:_MAX_EVIDENCE_LENGTH]))
    unlisted_sources = [
        path
        for path in sorted(edit.removed_sources)
        if path in baseline.built_sources and tree.differences.get(path) != DELETED
    ]
    if unlisted_sources:
        reason = "it drops sources that still exist"
        remedy = "To remove them from the wheel too, delete these files."
        evidence = format_path_list(unlisted_sources)
        changes.findings.append(tree.config.create_refusal(build_files[0], reason, evidence, remedy))
    for path in edit.added_sources - baseline.built_sources:
        if is_source(path):
            changes.sources[path] = NEW


def _check_deleted_headers(headers: dict[str, str], graph: IncludeGraph) -> list[Finding]:
    """Return an error for each deleted header that is still included. The compiler would use the wheel's copy of it."""
    findings = []
    for header, reason in headers.items():
        if reason != REMOVED:
            continue
        includers = {path for path in graph.get_direct_includers(header) if header in graph.find_included_files(path)}
        if includers:
            cause = f"{header} was deleted or renamed, but other files still include it."
            evidence = format_path_list(sorted(includers))
            findings.append(Finding("header-deleted", "error", cause, evidence, "Change their #include."))
    return findings

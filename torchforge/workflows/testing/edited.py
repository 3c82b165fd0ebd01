"""Find the test functions that a change adds or edits, and those that use a helper or table entry that it edits."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.tools import git
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.changes import find_merge_base
from torchforge.workflows.testing.operators import OperatorTests
from torchforge.workflows.testing.outline import COMMENT, Definition, DefinitionKind, Outline
from torchforge.workflows.testing.plan import SelectedTest, TestPlan, format_name_list
from torchforge.workflows.testing.platforms import get_unavailable_platform
from torchforge.workflows.testing.references import ReferenceGraph
from torchforge.workflows.testing.signals import get_import_names
from torchforge.workflows.testing.suite import SuiteIndex, is_test_code, is_test_file, is_top_level_test

# A helper that more files use is part of the harness, and its users are most of the suite.
_MAX_IMPORTING_FILES = 20
_EMPTY_DECORATOR_LIST = re.compile(r"(?:skips|decorators)=[(\[][)\]],?")
# The key of a line in a table of expected failures or tolerances: `"test_add": ...` or `xfail("add"),`.
_TABLE_KEY = re.compile(r"""\s*(?:\w+\(|\()?["']([\w.]+)["']""")
_FILES_BY_ENTRY_CLASS = {"ModuleInfo": ["test/test_modules.py"], "OptimizerInfo": ["test/test_optim.py"]}
_EDITED_REASON = "you edited"


def plan_edited_tests(root: Path, change_set: ChangeSet, keyword: str | None) -> TestPlan:
    """Plan one run for each file that has edited tests. `keyword` is a `-k` expression that applies to all runs."""
    plan = TestPlan(root, findings=list(change_set.findings))
    EditedTestFinder(OperatorTests(SuiteIndex(root)), change_set).add_runs(plan, keyword)
    return plan


class EditedTestFinder:
    def __init__(self, operator_tests: OperatorTests, change_set: ChangeSet) -> None:
        self._operator_tests = operator_tests
        self._suite = operator_tests.suite
        self._root = self._suite.root
        self._change_set = change_set
        self._variants_by_test: dict[tuple[str, str], set[str]] = {}
        """By path and qualified name, the substrings of the variants to run. An empty set selects all variants."""
        self._causes_by_path: dict[str, list[str]] = {}
        self._selection_count = 0
        self._findings: list[Finding] = []

    def add_runs(self, plan: TestPlan, keyword: str | None) -> None:
        """Add the edited tests to `plan`, and a finding for each edit that cannot be attributed to tests."""
        for path in self._change_set.paths:
            if not path.endswith(".py") or not is_test_code(path) or not (self._root / path).is_file():
                continue
            outline = Outline.from_file(self._root, path)
            if not outline.has_syntax_error:
                self._select_for_file(outline)
            elif is_test_file(path):
                # pytest reports the error.
                plan.files[path] = "is not valid Python"
                plan.add_run([path], keyword)
            else:
                self._report_untested_edit(f"{path} is not valid Python, so the tests that use it are unknown.")
        for path, causes in sorted(self._causes_by_path.items(), key=lambda item: _EDITED_REASON not in item[1]):
            tests = [
                SelectedTest(path, name, tuple(sorted(variants)))
                for (test_path, name), variants in self._variants_by_test.items()
                if test_path == path
            ]
            entry_point = path if is_top_level_test(path) else self._suite.get_entry_point(path)
            plan.files.setdefault(entry_point, _describe_causes(causes))
            plan.add_function_run(entry_point, tests, keyword)
        plan.edited_files.update(plan.files)
        plan.findings += self._findings

    def _select_for_file(self, outline: Outline) -> None:
        base_text = git.run_command(self._root, "cat-file", "blob", f"{self._base_commit}:./{outline.path}").stdout
        base_outline = Outline(self._root, outline.path, base_text, version="base")
        added_definitions, removed_definitions = _compare_outlines(base_outline, outline)
        graph = ReferenceGraph(outline)
        base_names = {definition.qualified_name for definition in base_outline.definitions}
        added_names = {definition.qualified_name for definition in added_definitions}
        changed_definitions = [
            *added_definitions,
            # The lines of a removed definition refer to the base, so they are cleared.
            *(
                definition._replace(first_line=1, last_line=0)
                for definition in removed_definitions
                if definition.qualified_name not in added_names or definition.kind == DefinitionKind.ENTRY_DECORATOR
                if definition.kind in (DefinitionKind.HELPER, DefinitionKind.ENTRY_DECORATOR)
            ),
        ]
        tests = [definition for definition in added_definitions if definition.kind == DefinitionKind.TEST]
        self._select_tests(outline, tests, _EDITED_REASON)
        untested_names = []
        for definition in changed_definitions:
            is_new = definition.qualified_name not in base_names
            is_new_global = is_new and definition.kind in (DefinitionKind.HELPER, DefinitionKind.IMPORT)
            if is_new_global and not definition.scope and not definition.name.startswith(("setUp", "tearDown")):
                # Only changed code can refer to a new name.
                continue
            previous_count = self._selection_count
            self._select_for_definition(outline, base_outline, graph, definition)
            is_removed = definition.last_line == 0
            if self._selection_count == previous_count and not is_removed and not is_new and base_text:
                untested_names.append(definition.name or f"line {definition.first_line}")
        if untested_names:
            names = format_name_list(list(dict.fromkeys(untested_names)))
            self._report_untested_edit(f"No selected test is known to use {names} of {outline.path}.")

    def _select_for_definition(
        self, outline: Outline, base_outline: Outline, graph: ReferenceGraph, definition: Definition
    ) -> None:
        cause = definition.name or f"line {definition.first_line}"
        if definition.kind == DefinitionKind.STATEMENT and not definition.scope:
            # Such a statement typically instantiates the tests of the classes that it names.
            names = set(re.findall(r"\w+", outline.get_source(definition)))
            for header in outline.list_definitions(DefinitionKind.CLASS_HEADER):
                if header.name in names:
                    self._select_tests(outline, graph.find_class_tests(header.scope), cause)
            return
        variants: list[str] = []
        if definition.kind == DefinitionKind.HELPER and (keys := _find_changed_keys(base_outline, outline, definition)):
            tests = outline.list_definitions(DefinitionKind.TEST)
            if set(keys) <= {test.name for test in tests}:
                self._select_tests(outline, [test for test in tests if test.name in keys], cause)
                return
            if all(self._operator_tests.is_operator(_normalize_entry_name(key)) for key in keys):
                variants = [f"_{_normalize_entry_name(key)}_" for key in keys]
        dependents = graph.find_dependents([definition])
        is_edited_test = definition.kind == DefinitionKind.TEST
        self._select_tests(outline, dependents, _EDITED_REASON if is_edited_test else cause, variants)
        for dependent in sorted(dependents):
            if dependent.kind in (DefinitionKind.TABLE_ENTRY, DefinitionKind.ENTRY_DECORATOR):
                self._select_for_entry(dependent)
        exported_helpers = [dependent for dependent in dependents if dependent.kind == DefinitionKind.HELPER]
        if exported_helpers and not is_edited_test:
            self._select_in_importers(outline.path, set(map(graph.get_reference, exported_helpers)), cause)

    def _select_for_entry(self, entry: Definition) -> None:
        """Select the variants for the table entry `entry`, or only those that the `DecorateInfo` `entry` applies to."""
        name = _normalize_entry_name(entry.name)
        class_name, _, test_name = entry.detail.partition("::")
        if entry.kind == DefinitionKind.TABLE_ENTRY:
            class_name = ""
        if class_name:
            files = self._suite.files
            paths = [path for path, file in files.items() if f" {class_name.lower()} " in f" {file.test_names} "]
        else:
            paths = _FILES_BY_ENTRY_CLASS.get(entry.detail) or self._operator_tests.find_generating_files(name)
        for path in paths:
            if not get_unavailable_platform(path):
                outline = Outline.from_file(self._root, path)
                tests = [
                    test
                    for test in outline.list_definitions(DefinitionKind.TEST)
                    if class_name in ("", test.scope) and test_name in ("", test.name) and outline.is_table_test(test)
                ]
                self._select_tests(outline, tests, f"the entry of {entry.name}", [f"_{name}_"])

    def _select_in_importers(self, path: str, references: set[str], cause: str) -> None:
        """Select the tests that use one of `references` in the test files that import the module `path`."""
        importers = self._suite.find_importing_files(get_import_names(path))
        names = {reference.lstrip(".") for reference in references}
        paths = [test for test in sorted(importers - {path}) if self._suite.has_identifier(test, names)]
        if len(paths) > _MAX_IMPORTING_FILES:
            self._report_untested_edit(f"{len(paths)} test files use {cause} of {path}, which is too many to run.")
            return
        for importer in paths:
            outline = Outline.from_file(self._root, importer)
            graph = ReferenceGraph(outline)
            # An imported name may also be written as an attribute of its module.
            spellings = references | {f".{name}" for name in names}
            users = [user for reference in spellings for user in graph.find_users(reference)]
            self._select_tests(outline, graph.find_dependents(users), cause)

    def _select_tests(
        self, outline: Outline, definitions: Iterable[Definition], cause: str, variants: Sequence[str] = ()
    ) -> None:
        """Select the tests among `definitions`. `variants` restricts those that are generated from a table."""
        for test in sorted(definitions, key=lambda definition: definition.first_line):
            if test.kind != DefinitionKind.TEST:
                continue
            self._selection_count += 1
            key = (outline.path, test.qualified_name)
            previous_variants = self._variants_by_test.get(key)
            if previous_variants == set():
                continue
            is_restricted = bool(variants) and outline.is_table_test(test)
            self._variants_by_test[key] = {*(previous_variants or ()), *variants} if is_restricted else set()
            self._causes_by_path.setdefault(outline.path, []).append(cause)

    def _report_untested_edit(self, cause: str) -> None:
        self._findings.append(Finding("change-not-tested", "warning", cause, fix="Select tests by path or with -k."))

    @cached_property
    def _base_commit(self) -> str:
        return find_merge_base(self._root, self._change_set.base_revision or "HEAD")


def _compare_outlines(base: Outline, current: Outline) -> tuple[list[Definition], list[Definition]]:
    """Return the definitions that only `current` has in that form, and those that only `base` has."""
    base_contents = _index_contents(base)
    current_contents = _index_contents(current)
    return (
        [definition for content, definition in current_contents.items() if content not in base_contents],
        [definition for content, definition in base_contents.items() if content not in current_contents],
    )


def _index_contents(outline: Outline) -> dict[tuple[str, str], Definition]:
    """Return the definitions by qualified name and content. A definition that only moved keeps its key."""
    decorator_lines = {
        line_number
        for decorator in outline.list_definitions(DefinitionKind.ENTRY_DECORATOR)
        for line_number in range(decorator.first_line, decorator.last_line + 1)
    }
    contents = {}
    for definition in outline.definitions:
        content = outline.get_source(definition)
        if definition.kind == DefinitionKind.IMPORT:
            content = definition.detail
        elif definition.kind == DefinitionKind.TABLE_ENTRY:
            # Each `DecorateInfo` is compared by itself, because it affects only the tests that it names.
            line_numbers = range(definition.first_line + 1, definition.last_line + 1)
            lines = [outline.lines[number - 1] for number in line_numbers if number not in decorator_lines]
            content = COMMENT.sub("", "\n".join([outline.lines[definition.first_line - 1], *lines]))
            content = _EMPTY_DECORATOR_LIST.sub("", "".join(content.split()))
        contents[definition.qualified_name, content] = definition
    return contents


def _find_changed_keys(base: Outline, current: Outline, table: Definition) -> list[str]:
    """Return the key of each changed line of the variable `table`, or no keys if a changed line has none."""
    base_lines = {
        line
        for definition in base.definitions
        if definition.qualified_name == table.qualified_name
        for line in COMMENT.sub("", base.get_source(definition)).split("\n")
    }
    changed_lines = base_lines.symmetric_difference(COMMENT.sub("", current.get_source(table)).split("\n"))
    matches = [_TABLE_KEY.match(line) for line in changed_lines if line.strip()]
    if not all(matches):
        return []
    return sorted({match[1] for match in matches if match})


def _normalize_entry_name(name: str) -> str:
    """Return `name` as it appears in the lower-case name of a generated test."""
    return name.replace(".", "_").lower()


def _describe_causes(causes: list[str]) -> str:
    indirect_causes = [cause for cause in dict.fromkeys(causes) if cause != _EDITED_REASON]
    reasons = ["you edited it"] if _EDITED_REASON in causes else []
    if indirect_causes:
        reasons.append(f"uses {format_name_list(indirect_causes)}")
    return "; ".join(reasons)

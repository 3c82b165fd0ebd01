"""Plans the tests that the user selected by path or with -k."""

import os
from collections.abc import Sequence
from pathlib import Path

from torchforge.backends.factory import get_backend_class
from torchforge.common.errors import ForgeError
from torchforge.workflows.testing.expression import parse_expression
from torchforge.workflows.testing.operators import DERIVATIVE_TESTS, OperatorTests
from torchforge.workflows.testing.plan import TestPlan
from torchforge.workflows.testing.platforms import get_platforms, get_unavailable_platform
from torchforge.workflows.testing.selection import FileSelector
from torchforge.workflows.testing.suite import SuiteIndex

_MAX_EVIDENCE_LINES = 5


def plan_tests_by_name(
    root: Path, keyword: str | None, paths: Sequence[str], base_directory: Path, *, all_matches: bool
) -> TestPlan:
    """Plan the tests in `paths` that match the -k expression `keyword`. Without `paths`, find the matching files.

    `paths` are files, directories or node ids, relative to `base_directory`, `root` or its `test` directory.
    """
    expression = parse_expression(keyword) if keyword else None
    test_paths = [_resolve_test_path(root, base_directory, path) for path in paths]
    plan = TestPlan(root, dict.fromkeys((path.partition("::")[0] for path in test_paths), ""))
    index_root = get_backend_class(root).get_test_index_root(root)
    if not keyword or not expression or index_root is None:
        plan.add_run(test_paths, keyword)
        return plan

    suite = SuiteIndex(index_root)
    operator_tests = OperatorTests(suite)
    selector = FileSelector(suite, operator_tests)
    required_terms = selector.get_required_operators(expression)
    if not test_paths:
        selection = selector.select_files(expression, all_matches=all_matches)
        terms_by_generator = {
            path: term for term in required_terms for path in operator_tests.find_generating_files(term)
        }
        _add_matching_files(plan, list(selection.files), terms_by_generator, keyword)
        _add_omitted_files(plan, list(selection.other_matches))
        test_paths = list(plan.files)
        if not test_paths:
            raise _create_no_match_error(plan, keyword)
    plan.add_run(test_paths, keyword, required_terms)
    return plan


def _add_matching_files(plan: TestPlan, paths: Sequence[str], terms_by_generator: dict[str, str], keyword: str) -> None:
    """Add `paths` to `plan`, except those for a platform that this machine lacks and `keyword` does not mention.

    `terms_by_generator` maps each file that generates operator tests to the term of `keyword` that selects it.
    """
    requested_platforms = get_platforms(keyword.replace(" ", "_"))
    # Handwritten tests are few and fast, so they run before generated ones.
    for path in sorted(paths, key=lambda path: path in terms_by_generator):
        missing_platform = get_unavailable_platform(path)
        if missing_platform and missing_platform not in requested_platforms:
            plan.excluded_files[path] = f"for {missing_platform}"
        elif path in terms_by_generator:
            plan.files[path] = f"generates tests of {terms_by_generator[path]}"
        else:
            plan.files[path] = "has such names"


def _add_omitted_files(plan: TestPlan, paths: Sequence[str]) -> None:
    """Record in `plan` why each of `paths`, which may contain matching tests, does not run."""
    for path in sorted(paths, key=lambda path: path not in DERIVATIVE_TESTS):
        missing_platform = get_unavailable_platform(path)
        if missing_platform:
            plan.excluded_files[path] = f"for {missing_platform}"
        elif path in DERIVATIVE_TESTS:
            plan.excluded_files[path] = "has slow tests of derivatives; --all-matches runs it"
        else:
            plan.excluded_files[path] = "may match too; --all-matches runs it"


def _create_no_match_error(plan: TestPlan, keyword: str) -> ForgeError:
    cause = f"No test file, class or function under test/ matches -k {keyword!r}"
    if plan.excluded_files:
        cause += " here"
    omitted_files = [f"{path}: {reason}" for path, reason in plan.excluded_files.items()]
    return ForgeError(
        "no-test-matches",
        f"{cause}.",
        evidence="\n".join(omitted_files[:_MAX_EVIDENCE_LINES]),
        fix="Check the spelling. For a name that is generated at run time, pass its file: `forge test FILE -k ...`.",
    )


def _resolve_test_path(root: Path, base_directory: Path, argument: str) -> str:
    """Return the path or node id `argument` relative to `root`."""
    path, separator, node_name = argument.partition("::")
    for directory in (base_directory, root, root / "test"):
        if os.path.exists(directory / path):
            return os.path.relpath(os.path.realpath(directory / path), root) + separator + node_name
    cause = f"There is no test file or directory {path}."
    raise ForgeError("no-test-matches", cause, fix="Check the path, or select by name with -k.")

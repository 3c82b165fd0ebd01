"""Check that the third-party directories that the enabled features need exist and are at the recorded commits."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
lazy import tomllib

from torchforge.common.errors import Finding, Severity
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.diagnose.catalog import create_finding, format_evidence
from torchforge.diagnose.checks.features import satisfies_conditions
from torchforge.resolve.plan import Plan
from torchforge.tools.git_submodules import (
    find_revision_mismatches,
    is_empty_checkout,
    is_repository,
    iter_declared_submodules,
)

# A path in a CMake comment or regular expression is not a path that the build uses.
_COMMENT_OR_PATTERN = re.compile(r'(?m)^[ \t]*#.*|MATCHES\s+"[^"]*"')
_THIRD_PARTY_REFERENCE = re.compile(r"(?:third_party|THIRD_PARTY_ROOT\})/([\w-]+)")
_NCCL_SOURCE_PATTERNS = (
    "third_party/nccl/Makefile",
    "third_party/nccl/*/Makefile",
    ".ci/docker/ci_commit_pins/nccl*.txt",
)


@dataclass(frozen=True)
class SubmoduleUsage:
    """Paths of declared submodules, by how a build depends on them."""

    required: list[str]
    unknown: list[str]
    """Top-level submodules for which `submodules.toml` has no conditions."""
    checked_by_cmake: list[str]
    """The build compiles nothing from these, but the checkout's CMake fails if one is empty."""
    nested: list[str]
    """Submodules of used submodules, which are mostly for their tests and documentation."""

    @property
    def to_fetch(self) -> tuple[str, ...]:
        return (*self.required, *self.unknown, *self.checked_by_cmake, *self.nested)


def classify_submodules(plan: Plan) -> SubmoduleUsage:
    """Classify the submodules in `.gitmodules`. `submodules.toml` only states when a build does not need one."""
    conditions = read_conditions()
    declared_paths = list(iter_declared_submodules(plan.checkout.root))
    pre_build_steps = read_text_if_readable(plan.checkout.root / "cmake/PreBuildSteps.cmake")
    has_cmake_check = ".gitmodules" in pre_build_steps and not plan.settings.is_enabled("USE_SYSTEM_LIBS")
    usage = SubmoduleUsage(required=[], unknown=[], checked_by_cmake=[], nested=[])
    used_paths: set[str] = set()
    for path in declared_paths:
        parents = [parent for parent in declared_paths if path.startswith(f"{parent}/")]
        is_checked_by_cmake = has_cmake_check and (not parents or path in pre_build_steps)
        # A nested copy of a library, such as fbgemm's composable_kernel, has the conditions of the top-level copy.
        top_level_conditions = conditions.get(f"third_party/{posixpath.basename(path)}", [])
        is_used = (
            path.startswith("third_party/")
            and used_paths.issuperset(parents)
            and satisfies_conditions(plan, conditions.get(path, top_level_conditions))
        )
        if not is_used:
            if is_checked_by_cmake:
                usage.checked_by_cmake.append(path)
            continue
        used_paths.add(path)
        if path in conditions or is_checked_by_cmake:
            usage.required.append(path)
        elif not parents:
            usage.unknown.append(path)
        elif len(parents) == 1:
            usage.nested.append(path)
    return usage


def read_conditions() -> dict[str, list[str]]:
    """Return the conditions in `submodules.toml` by submodule path."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["needed"]
    return {f"third_party/{name}": conditions for name, conditions in table.items()}


def check_submodules(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    root = plan.checkout.root
    empty_directories = [path for path in _find_required_directories(plan) if is_empty_checkout(root / path)]
    if empty_directories:
        yield create_finding("submodules-missing/archive", format_evidence(empty_directories), need="needs")
    if plan.selection.uses_bundled_nccl and not _has_nccl_source_or_pin(root):
        yield create_finding("bundled-nccl-source-missing", "Searched third_party/nccl and .ci/docker/ci_commit_pins.")
    usage = classify_submodules(plan)
    yield from _check_populated(root, [*usage.required, *usage.checked_by_cmake], "error", "needs")
    yield from _check_commits(root, usage.required, "error", "needs")
    yield from _check_populated(root, usage.unknown, "warning", "may need")
    yield from _check_commits(root, usage.unknown, "warning", "may need")


def _check_populated(root: Path, paths: list[str], severity: Severity, need: str) -> Iterator[Finding]:
    """Report the empty submodules among `paths`. `need` is the message's verb."""
    empty_paths = [path for path in paths if is_empty_checkout(root / path)]
    if not empty_paths:
        return
    template_name = "submodules-missing" if is_repository(root) else "submodules-missing/archive"
    evidence = format_evidence(empty_paths)
    yield create_finding(template_name, evidence, severity=severity, root=shlex.quote(str(root)), need=need)


def _check_commits(root: Path, paths: list[str], severity: Severity, need: str) -> Iterator[Finding]:
    """Report the submodules among `paths` that are not at the recorded commits. `need` is the message's verb."""
    outdated_lines = []
    ahead_lines = []
    for mismatch in find_revision_mismatches(root, [path for path in paths if not is_empty_checkout(root / path)]):
        line = f"{mismatch.path} is at {mismatch.actual_commit[:10]}, not {mismatch.recorded_commit[:10]}"
        if mismatch.is_ahead:
            ahead_lines.append(line)
        else:
            outdated_lines.append(line)
    quoted_root = shlex.quote(str(root))
    if outdated_lines:
        evidence = format_evidence(outdated_lines)
        yield create_finding("submodules-out-of-date", evidence, severity=severity, root=quoted_root, need=need)
    if ahead_lines:
        yield create_finding("submodules-out-of-date/ahead", format_evidence(ahead_lines), root=quoted_root)


def _find_required_directories(plan: Plan) -> list[str]:
    """Return the third-party directories that the build needs, in a source archive that has no `.gitmodules`."""
    root = plan.checkout.root
    if (root / ".gitmodules").exists():
        return []
    conditions = read_conditions()
    referenced_paths = _find_referenced_directories(plan)

    def is_used(path: str) -> bool:
        if (root / path).is_dir():
            return True
        top_level_path = "/".join(path.split("/")[:2])
        is_cloned_on_demand = (root / f"{top_level_path}_pin.txt").exists() or top_level_path == "third_party/nccl"
        # The location of a directory inside another library changes between that library's releases.
        is_nested = top_level_path != path and top_level_path in conditions
        return top_level_path in referenced_paths and not is_cloned_on_demand and not is_nested

    return [path for path in conditions if is_used(path) and satisfies_conditions(plan, conditions[path])]


def _find_referenced_directories(plan: Plan) -> set[str]:
    """Return the `third_party/NAME` paths that the checkout's CMake files refer to."""
    files = [file for file in plan.checkout.input_files if file.suffix == ".cmake" or file.name == "CMakeLists.txt"]
    cmake_text = _COMMENT_OR_PATTERN.sub("", "\n".join(map(read_text_if_readable, files)))
    return {f"third_party/{name}" for name in _THIRD_PARTY_REFERENCE.findall(cmake_text)}


def _has_nccl_source_or_pin(root: Path) -> bool:
    if any(glob_sorted(root, pattern) for pattern in _NCCL_SOURCE_PATTERNS):
        return True
    return "third_party/nccl" in read_text_if_readable(root / ".gitmodules")

"""Detect the conflicts of an unfinished merge, rebase or `git stash pop`."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding, Severity
from torchforge.common.files import read_text_if_readable
from torchforge.diagnose.catalog import create_finding, format_evidence
from torchforge.resolve.plan import Plan
from torchforge.tools import git

_BUILD_INPUT_SUFFIXES = ("c", "cc", "cpp", "h", "hpp", "cu", "cuh", "py", "in", "yaml", "cmake", "bzl", "toml", "txt")
_CONFLICT_BLOCK = re.compile(r"^<{7} .*?^={7}$.*?^>{7} ", re.MULTILINE | re.DOTALL)
_UNBUILT_PATH = re.compile(
    r"(tests?|docs|benchmarks|examples|scripts|android|ios|\.\w+)/|.*/(mps|metal|xpu|hip|tests?)/"
)


def check_merge_conflicts(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Search file contents as well as git's index, because conflict markers can be staged or committed.

    Outside a git checkout both git commands fail without output, so nothing is reported.
    """
    root = plan.checkout.root
    quoted_root = shlex.quote(str(root))
    marker_lines = _find_conflict_markers(root)
    if marker_lines:
        severity: Severity = "warning"
        if any(_is_build_input(path, plan) for path in marker_lines):
            severity = "error"
        locations = [f"{path}:{line_number}" for path, line_number in marker_lines.items()]
        yield create_finding("merge-unfinished", format_evidence(locations), severity=severity, root=quoted_root)
    unmerged_paths = [path for path in _list_unmerged_paths(root) if path not in marker_lines]
    if unmerged_paths:
        yield create_finding("merge-unfinished/index", format_evidence(unmerged_paths), root=quoted_root)


def _find_conflict_markers(root: Path) -> dict[str, int]:
    """Return the line number of the first conflict block in each tracked file that has one."""
    pathspecs = [f"*.{suffix}" for suffix in _BUILD_INPUT_SUFFIXES]
    # These options override the user's git configuration, which could change the output.
    options = ("--no-recurse-submodules", "--no-full-name", "--no-color")
    result = git.run_command(root, "grep", *options, "-lzF", "-e", "<" * 7 + " ", "--", *pathspecs)
    marker_lines = {}
    for path in filter(None, result.stdout.split("\0")):
        text = read_text_if_readable(root / path)
        conflict = _CONFLICT_BLOCK.search(text)
        if conflict:
            marker_lines[path] = text.count("\n", 0, conflict.start()) + 1
    return marker_lines


def _list_unmerged_paths(root: Path) -> list[str]:
    index_entries = git.run_command(root, "ls-files", "--unmerged", "-z").stdout
    return list(dict.fromkeys(re.findall(r"\t([^\0]+)\0", index_entries)))


def _is_build_input(path: str, plan: Plan) -> bool:
    if _UNBUILT_PATH.match(path):
        return False
    return plan.selection.toolkit is not None or not path.endswith((".cu", ".cuh"))

"""Describe the range and the result of a bisection."""

from collections.abc import Sequence
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.units import format_count
from torchforge.reporter import CommandOutput
from torchforge.runtime.files import read_bytes_or_empty
from torchforge.tools import git
from torchforge.workflows.bisect.journal import BisectStep
from torchforge.workflows.bisect.search import MAX_CONSECUTIVE_SKIPS, BisectSearch, Verdict
from torchforge.workflows.worktrees.revisions import get_commit_subject, run_isolated_git

_MAX_LINES_SHOWN = 12


def format_range_summary(commits: Sequence[str]) -> str:
    commit_count = format_count(len(commits) - 1, "commit")
    step_count = format_count(BisectSearch(commits, {}).remaining_step_count, "step")
    return f"Bisecting {commit_count}, in about {step_count}."


def create_range_document(commits: Sequence[str]) -> dict[str, object]:
    """Return the `--json` fields that describe the range `commits`."""
    return {"good": commits[0], "bad": commits[-1], "commits": len(commits) - 1}


def create_endpoint_error(step: BisectStep) -> ForgeError:
    """Return the error for a `step` that found the GOOD commit to be bad, or the BAD commit to be good."""
    problem = "fails on the good end"
    if step.verdict == Verdict.GOOD:
        problem = "passes on the bad end"
    log_path = None
    log_lines = []
    if step.log_path:
        log_path = Path(step.log_path)
        log_lines = read_bytes_or_empty(log_path).decode(errors="replace").splitlines()
    error = ForgeError(
        "bisect-ends-wrong",
        f"The command {problem}, {step.commit[:10]}, so it cannot distinguish good commits from bad ones.",
        evidence="\n".join(log_lines[-_MAX_LINES_SHOWN:]),
        fix="The command must exit with status 0 on a good commit only. It runs in another checkout, which has only "
        "those uncommitted files that its arguments name.",
    )
    error.log = log_path
    return error


def describe_result(root: Path, search: BisectSearch, steps: list[BisectStep]) -> CommandOutput:
    """Report the first bad commit, or the remaining suspects if skipped commits hide it."""
    suspects = list(search.suspects)
    findings = _check_endpoints_tested(search)
    lines = [""]
    first_bad_commit = None
    if len(suspects) == 1:
        first_bad_commit = suspects[0]
        lines += ["The first bad commit is:", *_format_commit(root, first_bad_commit)]
        findings += _check_merge_commit(root, first_bad_commit)
    else:
        findings.insert(0, _create_inconclusive_finding(root, search, steps))
    document = create_range_document(search.commits) | {
        "first_bad": first_bad_commit,
        "suspects": suspects,
        "steps": [step.to_json() for step in steps],
        "findings": [finding.to_json() for finding in findings],
    }
    return CommandOutput(document, [*lines, *findings])


def _check_endpoints_tested(search: BisectSearch) -> list[Finding]:
    """Warn about each end of the final range that was skipped, since nothing confirms its verdict."""
    findings = []
    for index, assumed_verdict in ((search.good_index, Verdict.GOOD), (search.bad_index, Verdict.BAD)):
        commit = search.commits[index]
        if search.verdicts.get(commit) == Verdict.SKIP:
            cause = f"{commit[:10]} could not be tested, and is assumed to be {assumed_verdict}."
            findings.append(Finding("bisect-end-untested", "warning", cause))
    return findings


def _format_commit(root: Path, commit: str) -> list[str]:
    options = ("--no-show-signature", "--no-color", "--stat", "--format=%h %s%n%an, %as")
    lines = run_isolated_git(root, "show", *options, commit).splitlines()
    return [f"  {line}".rstrip() for line in lines[:_MAX_LINES_SHOWN]]


def _check_merge_commit(root: Path, commit: str) -> list[Finding]:
    if not git.resolve_commit(root, f"{commit}^2"):
        return []
    fix = f"To search the merged commits, run: forge bisect {commit[:10]}^ {commit[:10]}^2 -- CMD"
    return [Finding("bisect-merge", "note", f"{commit[:10]} is a merge commit.", fix=fix)]


def _create_inconclusive_finding(root: Path, search: BisectSearch, steps: list[BisectStep]) -> Finding:
    reasons = {step.commit: step.reason for step in steps}
    evidence_lines = [
        f"{commit[:10]} {get_commit_subject(root, commit)}: {reasons.get(commit, 'not tested')}"
        for commit in search.suspects[-_MAX_LINES_SHOWN:]
    ]
    cause = f"Skipped commits make the result inconclusive: the first bad commit is one of {len(search.suspects)}."
    fix = "Review those commits. If the overlay refused to build them, a source preset can build them."
    if search.select_next_commit():
        fix += f"\nThe bisection stopped after {MAX_CONSECUTIVE_SKIPS} consecutive skips. Run it again to continue."
    return Finding("bisect-open", "error", cause, "\n".join(evidence_lines), fix)

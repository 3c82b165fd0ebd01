"""Run a bisection: test the nightly wheels, then the two endpoints, then the remaining commits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import Finding, ForgeError, UsageError
from torchforge.common.units import format_count, format_duration
from torchforge.reporter import CommandOutput
from torchforge.tools import git
from torchforge.workflows.bisect.command import BisectCommand
from torchforge.workflows.bisect.journal import BisectJournal, BisectStep
from torchforge.workflows.bisect.nightlies import NightlyEnvironments
from torchforge.workflows.bisect.report import (
    create_endpoint_error,
    create_range_document,
    describe_result,
    format_range_summary,
)
from torchforge.workflows.bisect.search import MAX_CONSECUTIVE_SKIPS, BisectSearch, Verdict
from torchforge.workflows.bisect.step_runner import BisectStepRunner
from torchforge.workflows.worktrees.revisions import get_commit_subject, require_commit, run_isolated_git
from torchforge.workflows.worktrees.secondary_checkout import lock_work_directory


@dataclass(frozen=True)
class BisectRequest:
    good_revision: str
    bad_revision: str
    command: Sequence[str]
    cwd: Path
    use_nightlies: bool
    nightly_index_url: str
    """Empty for the default index."""
    trust_endpoints: bool
    """Whether to skip testing the two revisions."""
    restart: bool
    """Whether to discard the steps of an interrupted run."""


def preview_bisection(backend: CMakeBackend, request: BisectRequest) -> CommandOutput:
    commits = _list_commit_range(backend, request)
    return CommandOutput(create_range_document(commits), [format_range_summary(commits)])


def run_bisection(backend: CMakeBackend, request: BisectRequest) -> CommandOutput:
    """Find the first bad commit. Each commit is built in a separate checkout, with the settings of `backend`."""
    reporter = backend.reporter
    commits = _list_commit_range(backend, request)
    command = BisectCommand(backend.root, request.cwd, request.command)
    reporter.log_info(format_range_summary(commits))
    if command.uncommitted_files:
        reporter.log_info(f"Every step uses the working tree's version of {', '.join(command.uncommitted_files)}.")
    with lock_work_directory(backend, "bisect") as work_directory:
        inputs = [commits[0], commits[-1], command.compute_fingerprint(), backend.state.request.to_json()]
        journal = BisectJournal(work_directory, inputs)
        if request.restart:
            journal.steps.clear()
        if journal.steps:
            reporter.log_info(f"Resuming after {format_count(len(journal.steps), 'step')}; --restart starts over.")
        nightlies = NightlyEnvironments(backend, work_directory / "nightlies")
        if request.use_nightlies and backend.configuration.package == "torch":
            nightlies.find_nightlies(commits, request.nightly_index_url)
        step_runner = BisectStepRunner(backend, work_directory, command, nightlies)
        session = _BisectSession(backend, commits, journal, nightlies, step_runner)
        session.test_nightlies()
        if not request.trust_endpoints:
            session.verify_endpoints()
        session.test_remaining_commits()
        nightlies.prune_environments(())
        if session.search.select_next_commit() is None:
            journal.delete_file()
    return describe_result(backend.root, session.search, journal.steps)


class _BisectSession:
    def __init__(
        self,
        backend: CMakeBackend,
        commits: list[str],
        journal: BisectJournal,
        nightlies: NightlyEnvironments,
        step_runner: BisectStepRunner,
    ) -> None:
        self._root = backend.root
        self._reporter = backend.reporter
        self._commits = commits
        self._journal = journal
        self._nightlies = nightlies
        self._step_runner = step_runner

    @property
    def search(self) -> BisectSearch:
        """The current state of the search. A commit whose nightly was skipped is untested: it can still be built."""
        verdicts = {step.commit: step.verdict for step in self._journal.steps if not _is_skipped_nightly(step)}
        return BisectSearch(self._commits, verdicts)

    def test_nightlies(self) -> None:
        """Narrow the range by a binary search over the commits that have a nightly wheel."""
        while commits := self._list_untested_nightly_commits():
            commit = commits[len(commits) // 2]
            self._run_step(commit, [commit], f"the nightly {self._nightlies.versions_by_commit[commit]}")

    def verify_endpoints(self) -> None:
        """Test each endpoint that still bounds the range. Raise ForgeError if its verdict is not the expected one.

        Without this, a command that always or never fails would blame the commit next to an endpoint.
        """
        for index, expected_verdict in ((len(self._commits) - 1, Verdict.BAD), (0, Verdict.GOOD)):
            search = self.search
            commit = self._commits[index]
            if index in (search.good_index, search.bad_index) and commit not in search.verdicts:
                self._run_step(commit, self._list_build_bases(), f"the {expected_verdict} end", expected_verdict)

    def test_remaining_commits(self) -> None:
        consecutive_skips = 0
        while consecutive_skips < MAX_CONSECUTIVE_SKIPS:
            commit = self.search.select_next_commit()
            if commit is None:
                return
            step = self._run_step(commit, self._list_build_bases(), get_commit_subject(self._root, commit))
            if step.verdict == Verdict.SKIP:
                consecutive_skips += 1
            else:
                consecutive_skips = 0

    def _list_untested_nightly_commits(self) -> list[str]:
        untested_commits = self._nightlies.versions_by_commit.keys() - {step.commit for step in self._journal.steps}
        return [commit for commit in self.search.suspects[:-1] if commit in untested_commits]

    def _list_build_bases(self) -> list[str | None]:
        """Return the ways to build a suspect, in order of preference.

        They are the commits of the nearest usable nightlies before and after the range, then None for the user's
        preset. A commit that the overlay refuses to build on the earlier nightly may still build on the later one.
        """
        search = self.search
        skipped_commits = {step.commit for step in self._journal.steps if _is_skipped_nightly(step)}
        usable_commits = self._nightlies.versions_by_commit.keys() - skipped_commits
        earlier_commits = self._commits[search.good_index :: -1]
        later_commits = self._commits[search.bad_index :]
        bases: list[str | None] = []
        for commits in (earlier_commits, later_commits):
            nearest_commit = next((commit for commit in commits if commit in usable_commits), None)
            if nearest_commit:
                bases.append(nearest_commit)
        return [*bases, None]

    def _run_step(
        self, commit: str, bases: list[str | None], description: str, expected_verdict: Verdict | None = None
    ) -> BisectStep:
        """Test `commit` and record the step. `expected_verdict` is given for an endpoint."""
        steps = self._journal.steps
        estimate = self._format_estimate(is_endpoint=expected_verdict is not None)
        self._reporter.log_info(f"Step {len(steps) + 1}: {commit[:10]}, {description} ({estimate})")
        # If the bad endpoint fails on import, then the import failure is the regression to look for.
        import_failure_is_bad = expected_verdict == Verdict.BAD or any(
            step.verdict == Verdict.BAD and not step.is_importable for step in steps
        )
        step = self._step_runner.test_commit(commit, bases, import_failure_is_bad=import_failure_is_bad)
        self._reporter.log_info(f"  {step.verdict}, in {format_duration(step.seconds)}. {step.reason}".rstrip())
        if expected_verdict and step.verdict not in (expected_verdict, Verdict.SKIP):
            raise create_endpoint_error(step)
        self._journal.add_step(step)
        self._nightlies.prune_environments([base for base in self._list_build_bases() if base])
        return step

    def _format_estimate(self, *, is_endpoint: bool) -> str:
        """Describe the remaining work. The step that tests an endpoint adds to it, as it does not halve the range."""
        search = self.search
        step_count = max(search.remaining_step_count + int(is_endpoint), 1)
        remaining = format_count(step_count, "step")
        durations = [step.seconds for step in self._journal.steps if step.verdict != Verdict.SKIP]
        if durations:
            remaining += f", {format_duration(math.ceil(step_count * median(durations)))}"
        return f"{format_count(len(search.suspects), 'suspect')}; about {remaining} left"


def _is_skipped_nightly(step: BisectStep) -> bool:
    return step.is_nightly and step.verdict == Verdict.SKIP


def _list_commit_range(backend: CMakeBackend, request: BisectRequest) -> list[str]:
    """Return the first-parent history of the bad revision, oldest first, from where the good revision joins it.

    If the revisions are on two release branches, the range starts at a commit of main.
    """
    root = backend.root
    good_commit = require_commit(root, request.good_revision)
    bad_commit = require_commit(root, request.bad_revision)
    later_commits = run_isolated_git(
        root, "rev-list", "--first-parent", "--reverse", bad_commit, f"^{good_commit}", "--"
    ).split()
    if not later_commits:
        cause = f"{request.bad_revision} has no commit that {request.good_revision} lacks."
        raise UsageError("usage", cause, fix="Pass the older, good commit first. To find a fix, negate the command.")
    start_commit = git.resolve_commit(root, f"{later_commits[0]}^")
    if not start_commit:
        cause = f"{request.good_revision} and {request.bad_revision} have no common ancestor in {root}."
        raise ForgeError("unknown-revision", cause, fix="If the clone is shallow, run `git fetch --unshallow`.")
    if start_commit != good_commit:
        cause = f"{request.good_revision} is on another branch, so the good end is the fork point, {start_commit[:10]}."
        backend.reporter.report_findings([Finding("bisect-from-fork", "note", cause)])
    return [start_commit, *later_commits]

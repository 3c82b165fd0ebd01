"""Run one step of a bisection: build a commit in the bisection's checkout, and run the command there."""

import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.interface import Backend
from torchforge.common.errors import ForgeError
from torchforge.project.child_process import BISECT_SKIP_STATUS
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.files import read_bytes_or_empty, write_atomically
from torchforge.tools import process
from torchforge.workflows.bisect.command import BisectCommand
from torchforge.workflows.bisect.journal import BisectStep
from torchforge.workflows.bisect.nightlies import NightlyEnvironments
from torchforge.workflows.bisect.search import Verdict
from torchforge.workflows.worktrees.secondary_checkout import SecondaryCheckout, create_matching_request

# These errors would stop the build of every commit, so skipping the commit would only hide them.
_FATAL_FINDING_KINDS = ("disk-full", "out-of-memory", "git-failed", "installer-missing", "python-not-found")
_IMPORT_TIMEOUT_SECONDS = 600
_MAX_REASON_LENGTH = 300


class _CommitBuild(NamedTuple):
    description: str
    """The name of the preset, or the version of the nightly wheel."""
    configuration: Configuration
    environment: dict[str, str]


class BisectStepRunner:
    def __init__(
        self, primary_backend: Backend, work_directory: Path, command: BisectCommand, nightlies: NightlyEnvironments
    ) -> None:
        self._primary_backend = primary_backend
        self._command = command
        self._nightlies = nightlies
        self._checkout = SecondaryCheckout(primary_backend, work_directory / "tree")
        self._log_directory = work_directory / "logs"

    def test_commit(self, commit: str, bases: Sequence[str | None], *, import_failure_is_bad: bool) -> BisectStep:
        """Build `commit` on the first of `bases` that works, and run the command.

        A base is a commit whose nightly wheel is overlaid, or None for the user's preset. The commit is skipped if
        no base builds it, or if its package cannot be imported and `import_failure_is_bad` is false.
        """
        start_time = time.monotonic()
        log_path = self._log_directory / f"{commit[:10]}.log"
        step = BisectStep(
            commit=commit,
            verdict=Verdict.SKIP,
            reason="",
            built_with="",
            exit_status=None,
            is_importable=True,
            is_nightly=list(bases) == [commit],
            seconds=0.0,
            log_path=str(log_path),
        )
        build_errors = []
        for base in bases:
            try:
                build = self._build_commit(commit, base)
            except ForgeError as error:
                if error.findings[0].kind in _FATAL_FINDING_KINDS:
                    raise
                build_errors.append(error)
                _write_build_failure_log(log_path, error)
                continue
            exit_status = self._run_command(build, log_path)
            step = replace(step, built_with=build.description, exit_status=exit_status)
            step = self._assign_verdict(step, build, exit_status, import_failure_is_bad)
            break
        else:
            step = replace(step, reason=self._summarize_build_error(build_errors[0]))
        return replace(step, seconds=round(time.monotonic() - start_time, 1))

    def _build_commit(self, commit: str, base: str | None) -> _CommitBuild:
        request = (
            self._nightlies.create_overlay_request(base) if base else create_matching_request(self._primary_backend, {})
        )
        self._checkout.check_out_commit(commit)
        backend = self._checkout.configure_build(request)
        environment = backend.build_without_installing()
        description = backend.configuration.preset
        if base:
            description = f"torch {self._nightlies.versions_by_commit[base]}"
        return _CommitBuild(description, backend.configuration, environment)

    def _summarize_build_error(self, error: ForgeError) -> str:
        finding = error.findings[0]
        summary = " ".join([finding.cause, *finding.evidence.splitlines()[:1]])
        return summary.replace(f"{self._checkout.root}/", "")[:_MAX_REASON_LENGTH]

    def _run_command(self, build: _CommitBuild, log_path: Path) -> int:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            log_path.open("w", encoding="utf-8") as log_file,
            self._primary_backend.reporter.start_activity("Running the command") as activity,
        ):

            def log_line(line: str) -> None:
                log_file.write(f"{line}\n")
                activity.log_verbose(line)

            python = build.configuration.python.path
            return self._command.run_in_checkout(self._checkout.root, python, build.environment, log_line)

    def _assign_verdict(
        self, step: BisectStep, build: _CommitBuild, exit_status: int, import_failure_is_bad: bool
    ) -> BisectStep:
        """Return `step` with the verdict and reason that follow from the command's `exit_status`."""
        if exit_status == 0:
            return replace(step, verdict=Verdict.GOOD)
        if exit_status == BISECT_SKIP_STATUS:
            return replace(step, verdict=Verdict.SKIP, reason=f"The command exits {exit_status}.")
        if not self._can_import_package(build):
            verdict = Verdict.BAD if import_failure_is_bad else Verdict.SKIP
            reason = f"`import {build.configuration.package}` fails."
            return replace(step, verdict=verdict, is_importable=False, reason=reason)
        reason = f"The command exits {exit_status}."
        if exit_status < 0:
            reason = f"The command ends with signal {-exit_status} ({signal.strsignal(-exit_status)})."
        return replace(step, verdict=Verdict.BAD, reason=reason)

    def _can_import_package(self, build: _CommitBuild) -> bool:
        return process.run_captured(
            [build.configuration.python.path, "-c", f"import {build.configuration.package}"],
            cwd=self._checkout.root,
            env=build.environment,
            timeout=_IMPORT_TIMEOUT_SECONDS,
        ).ok


def _write_build_failure_log(log_path: Path, error: ForgeError) -> None:
    findings_text = "".join(f"{finding.cause}\n{finding.evidence}\n" for finding in error.findings)
    content = findings_text.encode(errors="replace")
    if error.log:
        content += read_bytes_or_empty(error.log)
    write_atomically(log_path, content)

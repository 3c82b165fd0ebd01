"""Completes each toolkit into a selection, and creates the plan from the best one."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchforge.checkout.architectures import ArchitectureSyntax
from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding, has_error, sort_by_severity
from torchforge.common.libraries import CUDA_LIBRARY_NAMES
from torchforge.common.versions import format_version
from torchforge.discovery.cuda_releases import get_min_driver, load_cuda_releases
from torchforge.discovery.machine import Machine
from torchforge.resolve.constraints import ADD_TO_TOOLKIT_FIX_PREFIX, PIP_FIX_PREFIX
from torchforge.resolve.environment import check_build_environment
from torchforge.resolve.explicit_paths import add_explicit_path_evidence, create_empty_path_error
from torchforge.resolve.plan import Plan, RejectedCandidate, Selection
from torchforge.resolve.selection import SelectionAttempt, attempt_selection
from torchforge.resolve.targets import select_targets
from torchforge.settings.architectures import expand_names
from torchforge.settings.model import Settings

_COMPILER_KINDS = frozenset({"compiler-not-found", "compiler-too-old", "host-compiler-too-new"})
_KINDS_FIXED_BY_SETUP = _COMPILER_KINDS | {
    "build-requirements-missing",
    "ccache-missing",
    "cuda-not-found",
    "lapack-not-found",
    "library-not-found",
    "optional-library-off",
    "run-time-requirements-missing",
}


class _AttemptScore(NamedTuple):
    """The criteria for comparing attempts, in descending importance."""

    has_usable_toolkit: bool
    has_no_errors: bool = False
    is_supported_by_driver: bool = False
    has_native_code: bool = False
    library_count: int = 0


def resolve_plan(checkout: Checkout, settings: Settings, machine: Machine) -> Plan:
    """Return the best plan. If there is no valid one, its findings contain the errors."""
    settings = expand_architecture_names(settings, checkout.architecture_syntax)
    findings = list(settings.findings)
    cuda_disabled_reason = _get_cuda_disabled_reason(checkout, settings, machine, findings)
    if cuda_disabled_reason:
        attempt = attempt_selection(checkout, settings, machine, toolkit=None)
    else:
        attempt = _select_cuda_build(checkout, settings, machine)
    selection = attempt.selection
    if selection.toolkit is None:
        selection = _disable_cuda_dependencies(selection, checkout, cuda_disabled_reason or "none is compatible")
    findings += attempt.findings
    findings += _check_requested_libraries(checkout, settings, is_cuda_disabled=bool(cuda_disabled_reason))
    findings += check_build_environment(checkout, settings, machine)
    return Plan(
        checkout=checkout,
        settings=settings,
        machine=machine,
        selection=selection,
        jobs=settings.jobs or _get_default_job_count(machine),
        rejected_candidates=attempt.rejected_candidates,
        findings=tuple(sort_by_severity(_add_setup_fix(finding, settings) for finding in findings)),
    )


def expand_architecture_names(settings: Settings, syntax: ArchitectureSyntax) -> Settings:
    """Return `settings` with names such as `Hopper` replaced by the compute capabilities that `syntax` defines."""
    if settings.architectures is None:
        return settings
    return replace(settings, architectures=expand_names(settings.architectures, syntax.names))


def _get_cuda_disabled_reason(checkout: Checkout, settings: Settings, machine: Machine, findings: list[Finding]) -> str:
    """Return why the build omits CUDA, and append the related finding to `findings`.

    Return "" if the build requires CUDA. A missing toolkit is then an error, never a fallback to the CPU.
    """
    setting = settings.dependencies["cuda"]
    if setting.switch == "off":
        return f"switched off by {setting.switch_origin}"
    if "cuda" not in checkout.dependencies:
        if setting.switch:
            cause = f"{setting.switch_origin} asks for CUDA, but this checkout has no USE_CUDA option."
            findings.append(Finding("conflicting-settings", "error", cause, fix="Use `--preset cpu`."))
        return "this checkout has no CUDA code"
    if settings.architectures or machine.gpus.gpus:
        return ""

    probe_error = machine.gpus.problem
    examples = f"`--preset {settings.preset.base}-sm90` for an H100, for example, or TORCH_CUDA_ARCH_LIST"
    if setting.switch or setting.is_from_flag:
        cause = "No GPU is visible, so forge cannot determine which architecture to build for."
        findings.append(Finding("architecture-needed", "error", cause, probe_error, f"Specify one: {examples}."))
        return ""
    findings.append(
        Finding(
            "no-gpu",
            "warning" if probe_error else "note",
            "No GPU is visible, so this build is for the CPU alone.",
            probe_error,
            f"To build CUDA anyway, specify an architecture: {examples}.",
        )
    )
    return "no GPU is visible"


def _select_cuda_build(checkout: Checkout, settings: Settings, machine: Machine) -> SelectionAttempt:
    """Return the attempt with the best toolkit. If none is usable, return one without a toolkit and with the errors."""
    attempts = [attempt_selection(checkout, settings, machine, toolkit) for toolkit in machine.toolkits]
    # Among equal scores `max` returns the first, which is from the location with the highest priority.
    best = max(attempts, key=lambda attempt: _score_attempt(attempt, machine), default=None)
    rejected_toolkits = tuple(
        RejectedCandidate("cuda", toolkit.root, toolkit.origin, _get_rejection_reason(attempt))
        for toolkit, attempt in zip(machine.toolkits, attempts, strict=True)
        if attempt is not best or attempt.selection.toolkit is None
    )
    if best is None or best.selection.toolkit is None:
        errors = _explain_missing_toolkit(attempts, settings, machine)
        best = attempt_selection(checkout, settings, machine, toolkit=None)
        best = replace(best, findings=(*errors, *best.findings))
    return replace(best, rejected_candidates=rejected_toolkits + best.rejected_candidates)


def _score_attempt(attempt: SelectionAttempt, machine: Machine) -> _AttemptScore:
    toolkit = attempt.selection.toolkit
    if toolkit is None:
        return _AttemptScore(has_usable_toolkit=False)
    driver_version = machine.gpus.driver
    return _AttemptScore(
        has_usable_toolkit=True,
        has_no_errors=not has_error(attempt.findings),
        is_supported_by_driver=not driver_version or driver_version >= get_min_driver(toolkit.version),
        has_native_code=all(finding.kind != "toolkit-too-old-for-gpu" for finding in attempt.findings),
        library_count=len(attempt.selection.libraries),
    )


def _get_rejection_reason(attempt: SelectionAttempt) -> str:
    causes = " ".join(error.cause for error in attempt.errors)
    return causes or "It is compatible, but another has a higher priority or more compatible libraries."


def _explain_missing_toolkit(
    attempts: Sequence[SelectionAttempt], settings: Settings, machine: Machine
) -> Sequence[Finding]:
    """Return the errors for a CUDA build in which none of `attempts` has a usable toolkit."""
    setting = settings.dependencies["cuda"]
    if setting.has_explicit_path:
        # Only the explicit path was searched, so there is at most one attempt.
        if not attempts or not attempts[0].errors:
            return [create_empty_path_error("cuda", setting)]
        first_error, *other_errors = attempts[0].errors
        return [add_explicit_path_evidence(first_error, setting), *other_errors]

    target_errors = _check_targets_of_preset_toolkit(settings, machine)
    if target_errors:
        return target_errors

    required = f"CUDA {format_version(settings.preset.cuda_version)}".strip()
    fix = _find_pip_fix(attempts) or (
        f"Install {required} and specify it with `--cuda DIR` or CUDA_HOME, or build with `--preset cpu`."
    )
    evidence = "\n".join(_get_rejection_reason(attempt) for attempt in attempts)
    return [Finding("cuda-not-found", "error", f"No usable {required} toolkit was found.", evidence, fix)]


def _find_pip_fix(attempts: Sequence[SelectionAttempt]) -> str | None:
    """Return the pip command that would repair one of the rejected toolkits, if there is one."""
    for attempt in attempts:
        for finding in attempt.findings:
            if finding.fix.startswith(PIP_FIX_PREFIX):
                return finding.fix
    return None


def _check_targets_of_preset_toolkit(settings: Settings, machine: Machine) -> tuple[Finding, ...]:
    """Return the errors that the preset's CUDA version would give for the architectures once it is installed."""
    release = load_cuda_releases().get(settings.preset.cuda_version)
    if release is None:
        return ()
    findings = select_targets(settings.architectures, machine.gpus.gpus, release).findings
    return settings.drop_skipped_findings(finding for finding in findings if finding.severity == "error")


def _disable_cuda_dependencies(selection: Selection, checkout: Checkout, cuda_reason: str) -> Selection:
    reasons = {"cuda": cuda_reason} | dict.fromkeys(CUDA_LIBRARY_NAMES, "needs CUDA")
    applicable_reasons = {name: reason for name, reason in reasons.items() if name in checkout.dependencies}
    return replace(selection, disabled_reasons={**applicable_reasons, **selection.disabled_reasons})


def _check_requested_libraries(checkout: Checkout, settings: Settings, *, is_cuda_disabled: bool) -> Iterator[Finding]:
    """Yield a finding for each requested library that this build cannot use."""
    for name, setting in settings.dependencies.items():
        is_requested = setting.switch != "off" and (setting.switch or setting.is_from_flag)
        if name == "cuda" or not is_requested:
            continue
        if name not in checkout.dependencies:
            reason = "this checkout does not use it"
        elif is_cuda_disabled and name in CUDA_LIBRARY_NAMES:
            reason = "it needs CUDA, which is off"
        else:
            continue
        yield Finding(
            "conflicting-settings",
            # A variable in the shell may be intended for something else, but a flag is intended for this build.
            "error" if setting.is_from_flag else "warning",
            f"{setting.switch_origin or setting.origin} asks for {name}, but {reason}.",
            fix="Remove the setting.",
        )


def _get_default_job_count(machine: Machine) -> int:
    if machine.farm and machine.farm.is_usable:
        return machine.host.get_job_count(machine.farm.cores)
    return machine.host.default_jobs


def _add_setup_fix(finding: Finding, settings: Settings) -> Finding:
    """Return `finding` with the `forge setup` command appended to its fix, if that command resolves it."""
    if finding.kind not in _KINDS_FIXED_BY_SETUP:
        return finding
    # `forge setup` neither replaces a compiler that the user specified nor modifies an installed toolkit.
    if finding.kind in _COMPILER_KINDS and settings.compilers:
        return finding
    if finding.fix.startswith(ADD_TO_TOOLKIT_FIX_PREFIX):
        return finding
    command = ["forge", "setup", "--preset", settings.preset.name]
    if settings.python:
        command += ["--python", settings.python.value]
    return replace(finding, fix=f"{finding.fix}\nOr let forge install it: {shlex.join(command)}")

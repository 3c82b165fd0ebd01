"""Execute a sync plan: install the wheel, rebase the branch, and configure."""

import os
from dataclasses import replace

from torchforge.backends.state import ConfigureRequest, load_state
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.redaction import redact_secrets
from torchforge.discovery.python import inspect_python
from torchforge.project.project import Project
from torchforge.reporter import CommandOutput
from torchforge.tools import git
from torchforge.tools.git_upstream import find_fork_point, resolve_main_commit
from torchforge.workflows.nightlies.commits import get_installed_commit
from torchforge.workflows.sync import branch, rebase
from torchforge.workflows.sync.planning import BASE_VARIABLE, SyncPlan
from torchforge.workflows.sync.record import BEFORE_SYNC_REF, SyncRecord, load_record, require_record, save_record
from torchforge.workflows.sync.snapshot import load_snapshot, restore_index_flags
from torchforge.workflows.sync.submodules import recover_pending_checkout, update_submodules

_NEXT_STEP_AFTER_CONFLICT = (
    "Then run `forge sync --continue`, with the same --preset and --python. `forge sync --undo` reverts the sync."
)


def execute_sync(project: Project, plan: SyncPlan, request: ConfigureRequest) -> CommandOutput:
    """Install the wheel of `plan`, rebase the branch onto its commit, and configure with `request`.

    The wheel is installed first: a failed download then leaves the branch unchanged, and only the wheel records which
    commit it was built from.
    """
    root = project.root
    reporter = project.reporter
    plan = _refresh_plan(plan)
    recover_pending_checkout(root)
    last_record = load_record(root)
    if last_record:
        last_record = rebase.recover_pending_rebase(root, last_record, reporter)
    if not plan.needs_install and not plan.needs_rebase:
        if last_record and not last_record.is_finished and last_record.branch == plan.branch:
            return finish_sync(project, request)
        return configure_for_wheel(project, request)
    record = _create_record(plan, last_record)
    save_record(root, record)
    if plan.needs_install:
        reporter.log_info(f"Installing torch {plan.nightly.version}.")
        plan.index.install_torch(plan.nightly.version, reporter)
        plan = _refresh_plan(plan)
    commit = get_installed_commit(root, plan.index.python) or plan.commit
    if commit != plan.commit:
        cause = f"Upstream has several nightly commits for that day. Using {commit[:10]}, which the wheel records."
        reporter.report_findings([Finding("nightly-recut", "note", cause)])
        plan = replace(plan, commit=commit)
    if plan.needs_rebase:
        pending = rebase.prepare_rebase(root, plan.fork_point, commit, BEFORE_SYNC_REF, reporter)
        record = replace(record, previous_head=pending.head, stash=pending.stash, onto=commit, pending_rebase=pending)
        rebase.run_rebase(root, record, reporter, _NEXT_STEP_AFTER_CONFLICT)
        reporter.log_info(f"Rebased {record.branch or 'HEAD'} onto {commit[:10]}.")
    output = finish_sync(project, request)
    output.document["commit"] = commit
    return output


def finish_sync(project: Project, request: ConfigureRequest) -> CommandOutput:
    """Update the submodules and configure, after forge or the user has finished the rebase."""
    root = project.root
    rebase.require_no_interrupted_rebase(root)
    branch.require_no_operation_in_progress(root)
    record = require_record(root)
    if branch.get_current_branch(root) != record.branch:
        raise _create_outdated_plan_error(f"HEAD is no longer {_describe_head(record.branch)}")
    record = rebase.recover_pending_rebase(root, record, project.reporter)
    if record.stash and not record.is_finished and not record.rebased_head:
        # The user finished the rebase with git.
        restore_index_flags(root, load_snapshot(root, record.previous_head, record.stash).flags)
    update_submodules(root, [record.previous_head], project.reporter)
    save_record(root, replace(record, is_finished=True))
    return configure_for_wheel(project, request)


def configure_for_wheel(project: Project, request: ConfigureRequest) -> CommandOutput:
    """Configure `project` with `request`, which must select a wheel preset."""
    planned_build = project.plan_build(request)
    plan = planned_build.plan
    # If the plan has an error, configuring raises it together with the other findings.
    if not has_error(plan.findings):
        project.reporter.report_findings(plan.findings)
    backend, configure_findings = project.apply_plan(planned_build)
    configure_findings += backend.finish_configure()
    wheel = backend.get_configured_wheel()
    assert wheel
    document = {
        "preset": plan.name,
        "findings": [finding.to_json() for finding in (*plan.findings, *configure_findings)],
    }
    return CommandOutput(document, [*configure_findings, f"Configured {plan.name} over torch {wheel.version}."])


def _refresh_plan(plan: SyncPlan) -> SyncPlan:
    """Return `plan` with the current fork point and packages. Raise ForgeError if it no longer applies.

    The user or another forge may have changed the checkout during the confirmation, the wait for the lock or the
    download. New commits and edits on the same branch are rebased with the others.
    """
    root = plan.root
    rebase.require_no_interrupted_rebase(root)
    branch.require_no_operation_in_progress(root)
    # A detached HEAD has no name, so only its commit identifies it.
    is_same_commit = git.resolve_commit(root, "HEAD") == plan.head
    fork_point = find_fork_point(root, plan.remote)
    is_synced = bool(fork_point) and resolve_main_commit(root, fork_point) == plan.commit
    if branch.get_current_branch(root) != plan.branch or not (plan.branch or is_same_commit or is_synced):
        raise _create_outdated_plan_error(f"HEAD is no longer {_describe_head(plan.branch)}")
    if fork_point != plan.fork_point and not is_synced:
        raise _create_outdated_plan_error(f"{plan.branch or 'HEAD'} no longer starts at {plan.fork_point[:10]}")
    python = inspect_python(str(plan.index.python.executable), "the sync", os.environ)
    return replace(plan, index=replace(plan.index, python=python), fork_point=fork_point)


def _describe_head(branch_name: str) -> str:
    return f"on the branch {branch_name}" if branch_name else "detached at the same commit"


def _create_outdated_plan_error(change: str) -> ForgeError:
    cause = f"The checkout changed after the sync was planned: {change}. No branch was moved since then."
    fix = "Check out the branch to sync, and run the command again. `forge sync --undo` restores a replaced wheel."
    return ForgeError("sync-plan-outdated", cause, fix=fix)


def _create_record(plan: SyncPlan, last_record: SyncRecord | None) -> SyncRecord:
    """Return the record that `--undo` needs until the rebase starts."""
    root = plan.root
    state = load_state(root, ignore_corrupt=True)
    previous_base = ""
    if state:
        previous_base = state.request.flags.variables.get(BASE_VARIABLE, "")
    index_url = plan.index.url if _can_store_index_url(plan) else ""
    record = SyncRecord(
        python_executable=str(plan.index.python.executable),
        previous_version=plan.installed_version,
        previous_base=previous_base,
        index_url=index_url,
        branch=plan.branch,
        previous_head=git.resolve_commit(root, "HEAD"),
        remote=plan.remote,
        fork_point=plan.fork_point,
        stash="",
    )
    if last_record and _is_retry(record, last_record):
        # The first attempt may already have replaced the wheel that `--undo` must restore.
        return replace(record, previous_version=last_record.previous_version, previous_base=last_record.previous_base)
    return record


def _can_store_index_url(plan: SyncPlan) -> bool:
    """Return whether `plan` has a custom index URL that contains no credentials."""
    return plan.index.has_custom_url and redact_secrets(plan.index.url) == plan.index.url


def _is_retry(record: SyncRecord, last_record: SyncRecord) -> bool:
    return (
        not last_record.is_finished
        and last_record.python_executable == record.python_executable
        and last_record.previous_head == record.previous_head
    )

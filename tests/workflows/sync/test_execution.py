"""Rebasing the branch in a sync, and undoing that. test_daily_workflow.py covers the wheel and the configure step."""

import json
import os
import signal
import sys
from dataclasses import replace

import pytest
from silent_reporter import SilentReporter
from support import create_pytorch_skeleton, run_command, write_file, write_script
from sync_driver import capture_user_state, create_plan, execute_plan, undo_sync
from upstream import GitRepository, LocalIndex

from torchforge.common.errors import ForgeError
from torchforge.project.project import Project
from torchforge.tools import process
from torchforge.tools.git_upstream import find_fork_point
from torchforge.workflows.sync import execution, git_process, undo
from torchforge.workflows.sync.record import load_record, save_record
from torchforge.workflows.sync.undo import SyncUndo

pytestmark = pytest.mark.usefixtures("_stub_wheel")

TEN_LINES = "".join(f"line {number}\n" for number in range(10))
# Further samples of a fault that another test covers run only together with the long random test.
LONG_RUN_ONLY = pytest.mark.skipif("FORGE_TEST_SYNC_RUNS" not in os.environ, reason="needs FORGE_TEST_SYNC_RUNS")


@pytest.fixture(autouse=True)
def _fast_process_start(monkeypatch):
    """Omit the hook that ends git when forge is killed, because it makes each command fork the whole test process."""
    monkeypatch.setattr(process, "_create_parent_death_hook", lambda: None)


@pytest.fixture
def upstream(tmp_path):
    files = dict.fromkeys(["committed", "staged", "unrelated", "other"], "original\n") | {"long": TEN_LINES}
    return GitRepository.from_files(create_pytorch_skeleton(tmp_path / "upstream"), files)


@pytest.fixture
def clone(upstream, tmp_path):
    """A clone on the branch `work`, with one commit, one staged change and one untracked file."""
    repository = GitRepository.from_clone(upstream, tmp_path / "clone", python=tmp_path / "env/bin/python")
    repository.run_git("switch", "-q", "-c", "work")
    repository.commit_files({"committed": "user\n"})
    repository.write_files({"staged": "user\n", "untracked": "user\n"})
    repository.run_git("add", "staged")
    return repository


@pytest.fixture
def plan_with_change(upstream, clone):
    """A function that commits the given files in `upstream`, and plans a sync of `clone` to that commit."""

    def plan_sync(files, on_install=None):
        commit = upstream.commit_files(files)
        clone.run_git("fetch", "-q", "--no-recurse-submodules")
        return create_plan(clone.root, commit, on_install)

    return plan_sync


@pytest.fixture
def sync_with_change(plan_with_change):
    return lambda files: execute_plan(plan_with_change(files))


@pytest.fixture
def library(upstream, clone, sync_with_change, tmp_path):
    """The upstream repository of the submodule `third_party/library`, which `clone` has checked out."""
    repository = GitRepository.from_files(tmp_path / "library", {"version": "1", "code.h": "original\n"})
    upstream.run_git("submodule", "-q", "add", repository.root, "third_party/library")
    sync_with_change({})
    clone.run_git("submodule", "-q", "update", "--init")
    return repository


def expect_error(kind):
    return pytest.raises(ForgeError, check=lambda error: error.findings[0].kind == kind)


def read_file(clone, path):
    return (clone.root / path).read_text()


def assert_undo_restores(clone, initial_state):
    undo_sync(clone.root)
    assert capture_user_state(clone.root) == initial_state
    assert ".forge" not in clone.run_git("status", "--porcelain")
    with pytest.raises(ForgeError, match="no record"):
        undo_sync(clone.root)


def test_undo_reverts_successful_sync(clone, sync_with_change):
    initial_state = capture_user_state(clone.root)
    sync_with_change({"unrelated": "upstream\n"})
    assert (clone.root / "unrelated").read_text() == "upstream\n"
    assert_undo_restores(clone, initial_state)


@pytest.mark.parametrize(
    ("conflicting_file", "expected_kind"),
    [("committed", "rebase-conflict"), ("staged", "rebase-conflict"), ("untracked", "untracked-collision")],
)
def test_undo_reverts_failed_sync(clone, sync_with_change, conflicting_file, expected_kind):
    initial_state = capture_user_state(clone.root)
    with pytest.raises(ForgeError) as error:
        sync_with_change({conflicting_file: "upstream\n"})
    assert error.value.findings[0].kind == expected_kind
    assert_undo_restores(clone, initial_state)


def test_undo_saves_partially_resolved_conflict(clone, sync_with_change):
    with pytest.raises(ForgeError):
        sync_with_change({"committed": "upstream\n"})
    clone.write_files({"committed": "partially resolved\n"})
    undo_sync(clone.root)
    assert clone.run_git("show", "refs/forge/before-undo:committed") == "partially resolved\n"


def test_continue_requires_finished_rebase(clone, sync_with_change):
    with pytest.raises(ForgeError):
        sync_with_change({"committed": "upstream\n"})
    with pytest.raises(ForgeError, match="rebase is in progress"):
        execution.finish_sync(Project(clone.root, SilentReporter()), None)


def test_undo_keeps_commits_made_after_resolved_conflict(clone, sync_with_change):
    original_head = clone.resolve_revision("HEAD")
    with pytest.raises(ForgeError):
        sync_with_change({"committed": "upstream\n"})
    clone.write_files({"committed": "resolved\n"})
    clone.run_git("add", "committed")
    clone.run_git("-c", "core.editor=true", "rebase", "--continue")
    clone.commit_all()
    undo_sync(clone.root)
    assert clone.resolve_revision("HEAD~") == original_head
    assert clone.run_git("show", "HEAD:staged") == "user\n"


def test_undo_keeps_amended_commit(clone, sync_with_change):
    original_fork_point = find_fork_point(clone.root)
    sync_with_change({"unrelated": "upstream\n"})
    clone.run_git("commit", "-qa", "--amend", "-m", "amended")
    undo_sync(clone.root)
    assert clone.run_git("log", "-1", "--format=%P %s") == f"{original_fork_point} amended\n"


def test_undo_requires_synced_branch(clone, sync_with_change):
    sync_with_change({"unrelated": "upstream\n"})
    clone.commit_all()
    clone.run_git("switch", "-q", "main")
    with pytest.raises(ForgeError, match="main") as error:
        undo_sync(clone.root)
    assert error.value.findings[0].kind == "cannot-undo"
    clone.run_git("switch", "-q", "work")
    undo_sync(clone.root)
    assert (clone.root / "unrelated").read_text() == "original\n"


def test_undo_keeps_commits_rewritten_by_later_rebase(clone, sync_with_change):
    sync_with_change({"unrelated": "upstream\n"})
    clone.commit_all()
    clone.run_git("rebase", "-q", "--force-rebase", "--signoff", "HEAD~2")
    undo_sync(clone.root)
    assert clone.run_git("show", "HEAD:staged") == "user\n"
    assert clone.run_git("show", "HEAD:unrelated") == "original\n"


def test_submodules_follow_sync_and_undo(upstream, clone, library, sync_with_change):
    library.commit_files({"version": "2"})
    upstream.run_git("submodule", "-q", "update", "--remote")

    version_file = clone.root / "third_party/library/version"
    sync_with_change({})
    assert version_file.read_text() == "2"
    undo_sync(clone.root)
    assert version_file.read_text() == "1"


@pytest.mark.parametrize(
    ("options", "expected_kind"),
    [(["--preset", "cpu"], "not-a-wheel-preset"), (["--remote", "missing"], "no-upstream"), ([], "not-on-main")],
)
def test_unsupported_sync_changes_nothing(upstream, clone, tmp_path, options, expected_kind):
    upstream.create_nightly_commit("2025-01-01")
    if expected_kind == "not-on-main":
        clone.run_git("tag", "v2.6.0")
    initial_state = capture_user_state(clone.root)
    environment = LocalIndex(tmp_path / "index").environment
    assert expected_kind in clone.expect_failure("sync", "--yes", "--python", sys.executable, *options, **environment)
    assert capture_user_state(clone.root) == initial_state


def test_undo_keeps_edits_in_recursed_submodule(clone, library, sync_with_change):
    clone.run_git("config", "submodule.recurse", "true")
    clone.write_files({"third_party/library/code.h": "user\n"})
    initial_state = capture_user_state(clone.root)
    with expect_error("rebase-conflict"):
        sync_with_change({"staged": "upstream\n"})
    assert_undo_restores(clone, initial_state)


@pytest.mark.parametrize("is_undone", [True, pytest.param(False, marks=LONG_RUN_ONLY)])
def test_killed_submodule_checkout_leaves_no_partial_state(upstream, clone, library, sync_with_change, is_undone):
    library.commit_files({"added": "upstream\n", "edited": "upstream\n", "version": "2"})
    upstream.run_git("submodule", "-q", "update", "--remote")
    submodule = GitRepository(clone.root / "third_party/library")
    submodule.write_files({"code.h": "user\n"})
    # git has removed `version` and written the other files when it runs this filter.
    attributes = write_file(clone.root / ".git/modules/third_party/library/info/attributes", "version filter=kill")
    submodule.run_git("config", "filter.kill.smudge", f"rm {attributes}; kill -KILL $PPID")
    with pytest.MonkeyPatch.context() as patch, expect_error("git-locked"):
        patch.setattr(git_process, "_LOCK_TIMEOUT_SECONDS", 0)
        sync_with_change({})
    assert not (submodule.root / "version").exists()
    (attributes.parents[1] / "index.lock").unlink()

    if is_undone:
        submodule.write_files({"edited": "user\n"})
        undo_sync(clone.root)
    else:
        execution.finish_sync(Project(clone.root, SilentReporter()), None)
    assert read_file(submodule, "version") == ("1" if is_undone else "2")
    expected_status = [" M code.h", "?? edited"] if is_undone else [" M code.h"]
    assert run_command("git", "status", "--porcelain", cwd=submodule.root).stdout.splitlines() == expected_status


@LONG_RUN_ONLY
def test_repeated_undo_moves_submodule_of_unfinished_sync(upstream, clone, library, sync_with_change):
    library.commit_files({"version": "2"})
    upstream.run_git("submodule", "-q", "update", "--remote")
    sync_with_change({})
    save_record(clone.root, replace(load_record(clone.root), is_finished=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(undo, "update_submodules", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            undo_sync(clone.root)
    undo_sync(clone.root)
    assert read_file(clone, "third_party/library/version") == "1"


def test_undo_keeps_edit_saved_just_before_autostash(clone, sync_with_change, monkeypatch):
    def save_edit(command):
        if " rebase --merge " in command:
            clone.write_files({"other": "saved late\n"})

    monkeypatch.setattr(process, "command_observers", [save_edit])
    with expect_error("rebase-conflict"):
        sync_with_change({"committed": "upstream\n"})
    undo_sync(clone.root)
    assert read_file(clone, "other") == "saved late\n"


def test_submodule_update_keeps_ignored_file(upstream, clone, library, plan_with_change):
    clone.write_files({"third_party/library/notes": "user\n", ".git/modules/third_party/library/info/exclude": "notes"})
    library.commit_files({"notes": "upstream\n"})
    upstream.run_git("submodule", "-q", "update", "--remote")
    reporter = execute_plan(plan_with_change({}))
    assert read_file(clone, "third_party/library/notes") == "user\n"
    assert [finding.kind for finding in reporter.findings] == ["submodules-behind"]


@pytest.mark.parametrize("conflicting_file", [pytest.param("committed", marks=LONG_RUN_ONLY), "staged"])
def test_undo_keeps_edits_made_after_conflict(clone, sync_with_change, conflicting_file):
    with expect_error("rebase-conflict"):
        sync_with_change({conflicting_file: "upstream\n", "long": TEN_LINES.replace("line 0", "upstream")})
    clone.replace_text("long", "line 9", "later")
    clone.write_files({"other": "later\n", conflicting_file: "partially resolved\n"})
    reporter = undo_sync(clone.root)
    assert read_file(clone, "long") == TEN_LINES.replace("line 9", "later")
    assert read_file(clone, "other") == "later\n"
    assert read_file(clone, conflicting_file) == "user\n"
    assert [finding.evidence for finding in reporter.findings] == [conflicting_file]


@pytest.mark.parametrize("has_conflict", [False, pytest.param(True, marks=LONG_RUN_ONLY)])
def test_undo_restores_commits_of_detached_head(clone, sync_with_change, monkeypatch, has_conflict):
    clone.run_git("switch", "-q", "--detach")
    original_head = clone.resolve_revision("HEAD")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2030-01-01T00:00:00Z")
    if has_conflict:
        with expect_error("rebase-conflict"):
            sync_with_change({"committed": "upstream\n"})
        clone.write_files({"committed": "resolved\n"})
        clone.run_git("add", "committed")
        clone.run_git("-c", "core.editor=true", "rebase", "--continue")
    else:
        sync_with_change({"unrelated": "upstream\n"})
    clone.commit_all()
    undo_sync(clone.root)
    assert clone.resolve_revision("HEAD~") == original_head


def test_branch_switch_during_download_moves_no_branch(clone, plan_with_change):
    plan = plan_with_change({"unrelated": "upstream\n"}, lambda: clone.run_git("switch", "-q", "-c", "other"))
    with expect_error("sync-plan-outdated"):
        execute_plan(plan)
    assert clone.resolve_revision("other") == clone.resolve_revision("work") == plan.head


def test_work_during_download_is_rebased_and_restored(clone, plan_with_change):
    states = []

    def commit_and_edit():
        clone.commit_all()
        clone.write_files({"other": "during the download\n"})
        states.append(capture_user_state(clone.root))

    with expect_error("rebase-conflict"):
        execute_plan(plan_with_change({"other": "upstream\n"}, commit_and_edit))
    assert_undo_restores(clone, states[0])


def test_second_sync_with_same_plan_changes_nothing(clone, plan_with_change):
    initial_state = capture_user_state(clone.root)
    plan = plan_with_change({"unrelated": "upstream\n"})
    execute_plan(plan)
    synced_state = capture_user_state(clone.root)
    execute_plan(plan)
    assert capture_user_state(clone.root) == synced_state
    assert_undo_restores(clone, initial_state)


@LONG_RUN_ONLY
def test_plan_is_rejected_after_other_sync(plan_with_change, sync_with_change):
    plan = plan_with_change({"unrelated": "first\n"})
    sync_with_change({"unrelated": "second\n"})
    with expect_error("sync-plan-outdated"):
        execute_plan(plan)


@LONG_RUN_ONLY
def test_undo_plan_is_rejected_after_new_commit(clone, sync_with_change):
    sync_with_change({"unrelated": "upstream\n"})
    undo = SyncUndo(Project(clone.root, SilentReporter()), None)
    clone.commit_all()
    with expect_error("sync-plan-outdated"):
        undo.apply_changes()


@pytest.mark.parametrize(
    ("merged_files", "merge_edits"),
    [
        ({"unrelated": "merged\n"}, {"other": "added in the merge\n"}),
        pytest.param({"committed": "merged\n"}, {"committed": "resolved\n"}, marks=LONG_RUN_ONLY),
        pytest.param({"unrelated": "merged\n"}, {"unrelated": "original\n"}, marks=LONG_RUN_ONLY),
    ],
)
def test_sync_keeps_changes_of_merge_commit(upstream, clone, sync_with_change, merged_files, merge_edits):
    clone.commit_all()
    upstream.commit_files(merged_files)
    clone.run_git("fetch", "-q")
    clone.run_git("merge", "-q", "--no-commit", "--strategy-option=ours", "origin/main")
    clone.commit_files(merge_edits)
    initial_state = capture_user_state(clone.root)
    sync_with_change({"long": "upstream\n"})
    assert clone.run_git("diff", "--name-only", initial_state.head, "HEAD") == "long\n"
    assert clone.run_git("rev-list", "--merges", "HEAD") == ""
    assert int(clone.run_git("rev-list", "--count", "origin/main..HEAD")) >= 2
    assert_undo_restores(clone, initial_state)


@pytest.mark.parametrize(
    ("ignored_path", "upstream_path"),
    [
        ("notes", "notes"),
        pytest.param("notes/today", "notes", marks=LONG_RUN_ONLY),
        pytest.param("notes", "notes/today", marks=LONG_RUN_ONLY),
    ],
)
def test_sync_does_not_overwrite_ignored_file(clone, sync_with_change, ignored_path, upstream_path):
    clone.write_files({ignored_path: "user\n", ".git/info/exclude": "notes\n"})
    initial_state = capture_user_state(clone.root)
    with expect_error("untracked-collision") as error:
        sync_with_change({upstream_path: "upstream\n"})
    assert error.value.findings[0].evidence == ignored_path
    assert capture_user_state(clone.root) == initial_state


@LONG_RUN_ONLY
def test_undo_does_not_overwrite_ignored_file(upstream, clone, sync_with_change):
    (upstream.root / "unrelated").unlink()
    sync_with_change({})
    clone.write_files({"unrelated": "user\n", ".git/info/exclude": "unrelated\n"})
    with expect_error("untracked-collision"):
        undo_sync(clone.root)
    assert read_file(clone, "unrelated") == "user\n"


@pytest.mark.parametrize(
    ("path", "git_arguments"),
    [
        ("new", ["add", "--intent-to-add"]),
        pytest.param("other", ["update-index", "--assume-unchanged"], marks=LONG_RUN_ONLY),
        pytest.param("other", ["update-index", "--skip-worktree"], marks=LONG_RUN_ONLY),
        pytest.param("other", ["rm", "-q", "--cached"], marks=LONG_RUN_ONLY),
        pytest.param("staged", ["status", "--"], marks=LONG_RUN_ONLY),
    ],
)
def test_sync_keeps_index_state(clone, sync_with_change, path, git_arguments):
    clone.write_files({path: "unstaged\n"})
    clone.run_git(*git_arguments, path)
    initial_state = capture_user_state(clone.root)
    initial_status = clone.run_git("status", "--porcelain")
    sync_with_change({"unrelated": "upstream\n"})
    assert read_file(clone, path) == "unstaged\n"
    assert clone.run_git("status", "--porcelain") == initial_status
    assert_undo_restores(clone, initial_state)


@LONG_RUN_ONLY
def test_rejecting_hook_leaves_edits_in_working_tree(clone, sync_with_change):
    write_script(clone.root / ".git/hooks/pre-rebase", "exit 1")
    initial_state = capture_user_state(clone.root)
    with expect_error("rebase-failed"):
        sync_with_change({"unrelated": "upstream\n"})
    assert capture_user_state(clone.root) == initial_state


def test_interrupt_after_autostash_leaves_edits_in_working_tree(clone, sync_with_change):
    write_script(clone.root / ".git/hooks/pre-rebase", f"kill -INT {os.getpid()}; exec sleep 60")
    initial_state = capture_user_state(clone.root)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sync_with_change({"unrelated": "upstream\n"})
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert capture_user_state(clone.root) == initial_state


def test_lock_file_is_reported_and_kept(clone, sync_with_change, monkeypatch):
    monkeypatch.setattr(git_process, "_LOCK_TIMEOUT_SECONDS", 0)
    lock_file = write_file(clone.root / ".git/index.lock")
    with expect_error("git-locked") as error:
        sync_with_change({"unrelated": "upstream\n"})
    assert error.value.findings[0].evidence == str(lock_file)
    assert lock_file.exists()


@pytest.mark.parametrize(
    "outcome",
    [
        "finished",
        pytest.param("commit conflict", marks=LONG_RUN_ONLY),
        pytest.param("stash conflict", marks=LONG_RUN_ONLY),
        "interrupted",
    ],
)
def test_undo_reverts_sync_of_format_1(upstream, clone, outcome):
    fork_point = find_fork_point(clone.root)
    changed_path = {"commit conflict": "committed", "stash conflict": "staged"}.get(outcome, "unrelated")
    onto = upstream.commit_files({changed_path: "upstream\n"})
    clone.run_git("fetch", "-q")
    initial_state = capture_user_state(clone.root)
    record = {
        "format": 1,
        "python": sys.executable,
        "version": "",
        "base": "",
        "index": "",
        "branch": "work",
        "head": initial_state.head,
        "remote": "origin",
        "fork": fork_point,
        "stash": clone.run_git("stash", "create").strip(),
        "onto": onto,
        "is_finished": outcome == "finished",
    }
    clone.write_files({".forge/sync.json": json.dumps(record), ".forge/.gitignore": "*\n"})
    if outcome == "interrupted":
        write_script(clone.root / ".git/hooks/pre-rebase", "kill -KILL $PPID")
    run_command("git", "rebase", "--autostash", "--onto", onto, fork_point, cwd=clone.root, check=False)
    undo_sync(clone.root)
    state = capture_user_state(clone.root)
    assert (state.head, state.branch, state.files) == (initial_state.head, "work", initial_state.files)


@LONG_RUN_ONLY
def test_undo_restores_skip_worktree_file_after_conflict(clone, sync_with_change):
    clone.write_files({"long": TEN_LINES.replace("line 9", "user")})
    clone.run_git("update-index", "--skip-worktree", "long")
    initial_state = capture_user_state(clone.root)
    with expect_error("rebase-conflict"):
        sync_with_change({"staged": "upstream\n", "long": TEN_LINES.replace("line 0", "upstream")})
    assert_undo_restores(clone, initial_state)

"""Give a clone random work of every kind, then run sync and undo with kills at random points.

FORGE_TEST_SYNC_RUNS sets the number of runs, and FORGE_TEST_SEED the seed of the first one. A kill happens before a
git command, or inside one: hooks and a smudge filter count git's ref updates, index writes and file writes.
"""

import json
import os
import random
import re
import shutil
import signal
import traceback
from collections import Counter
from pathlib import Path

import pytest
from silent_reporter import SilentReporter
from support import create_pytorch_skeleton, run_command, write_file, write_script
from sync_driver import capture_user_state, create_plan, execute_plan, read_working_files, undo_sync
from upstream import GitRepository

from torchforge.common.errors import ForgeError
from torchforge.runtime.locks import acquire_lock
from torchforge.tools import process
from torchforge.workflows.sync import git_process

RUN_COUNT = int(os.environ.get("FORGE_TEST_SYNC_RUNS", "2"))
FIRST_SEED = int(os.environ.get("FORGE_TEST_SEED", "0"))
TRACKED_PATHS = ["a.py", "b.py", "c.py", "dir/d.py", "dir/e f.py", "dir/g.py"]
LINE_COUNT = 12
HOOK_NAMES = ("pre-rebase", "post-checkout", "post-index-change", "reference-transaction", "post-commit")
WORKING_TREE_COMMAND = re.compile(r" rebase --merge | read-tree -m | checkout --quiet ")
GIT_DIRECTORIES = (".git", ".git/modules/library")
EXPECTED_ERROR_KINDS = ("rebase-conflict", "unfinished-merge", "untracked-collision")
# The signal for forge, and the command that a hook adds to kill git's process group too.
KILL_MODES = [("INT", ""), ("KILL", ""), ("KILL", "kill -KILL 0")]


class LogFileReporter(SilentReporter):
    """Appends what forge prints to a file, which survives a kill."""

    def __init__(self, log_file):
        super().__init__()
        self._log_file = log_file

    def log_info(self, text):
        with self._log_file.open("a") as file:
            file.write(json.dumps({"kind": "", "text": text}) + "\n")

    def report_findings(self, findings):
        with self._log_file.open("a") as file:
            file.writelines(json.dumps(finding.to_json()) + "\n" for finding in findings)


class Scenario:
    def __init__(self, template, directory, seed):
        self._random = random.Random(seed)
        self._directory = directory
        self._log_file = write_file(directory / "log")
        self._tokens = []
        self._upstream_commits = self._random.choice(template.upstream_commits)
        shutil.copytree(template.root, directory / "clone", symlinks=True)
        self.clone = GitRepository(directory / "clone")
        self.clone.run_git("update-ref", "refs/remotes/origin/main", self._upstream_commits[-1])
        self.events = Counter()

    def run(self):
        root = self.clone.root
        self._create_work()
        initial_state = capture_user_state(root)
        plan = create_plan(root, self._upstream_commits[-1])
        self._run_forge(lambda reporter: execute_plan(plan, reporter), kill_probability=0.7)
        edited_paths = set()
        for kill_probability in (0.6, 0.2, 0, 0):
            if not (root / ".forge/sync.json").exists():
                break
            if kill_probability and self._random.random() < 0.3:
                edited_paths.add(self._edit_file())
            self._run_forge(lambda reporter: undo_sync(root, reporter), kill_probability)
        self._assert_tokens_reachable()
        if (root / ".forge/sync.json").exists():
            # Only a later edit that conflicts with the old commit may stop the undo.
            assert edited_paths, self._log_file.read_text()
            assert self.clone.run_git("ls-files", "--unmerged"), self._log_file.read_text()
            self.events["undo stopped at a conflict"] += 1
            return
        state = capture_user_state(root)
        assert (state.head, state.branch, state.is_rebasing) == (initial_state.head, initial_state.branch, False)
        changed_paths = {path for path, _ in state.files.items() ^ initial_state.files.items()}
        assert changed_paths <= edited_paths, self._log_file.read_text()

    def _create_work(self):
        clone = self.clone
        choose = self._random.choice
        if choose([True, False, False]):
            clone.run_git("switch", "-q", "--detach")
        for _ in range(choose([0, 1, 2])):
            self._edit_file()
            clone.run_git("commit", "-qam", "user")
        if choose([True, False, False]):
            clone.run_git("merge", "-q", "--no-commit", "--no-ff", "-Xours", self._upstream_commits[0])
            self._edit_file()
            clone.run_git("commit", "-qam", "merge")
        for _ in range(choose([0, 1, 2])):
            clone.run_git("add", self._edit_file())
        for _ in range(choose([0, 1, 2])):
            self._edit_file()
        if choose([True, False, False]):
            clone.run_git("update-index", choose(["--assume-unchanged", "--skip-worktree"]), self._edit_file())
        for path in ("untracked.py", "cache.ignored", "library/code.h", "library/new.h", "added.py", "intended.py"):
            clone.write_files({path: self._create_token() + "\n"})
        clone.run_git("add", "added.py")
        if choose([True, False]):
            clone.run_git("add", "--intent-to-add", "intended.py")
        if self._random.random() < 0.15:
            clone.write_files({choose(["upstream.py", "upstream.ignored"]): self._create_token() + "\n"})

    def _create_token(self):
        self._tokens.append(f"token-{len(self._tokens)}-end")
        return self._tokens[-1]

    def _edit_file(self):
        """Append a new token to a random line of a tracked file, and return its path."""
        path = self._random.choice([path for path in TRACKED_PATHS if (self.clone.root / path).exists()])
        lines = (self.clone.root / path).read_text().split("\n")
        lines[self._random.randrange(len(lines))] += f" {self._create_token()}"
        self.clone.write_files({path: "\n".join(lines)})
        return path

    def _run_forge(self, action, kill_probability):
        """Call `action` with a reporter in a child process. Then check that nothing is lost, and remove git's locks."""
        kill_point = None
        if self._random.random() < kill_probability:
            is_inside_git = self._random.random() < 0.6
            kill_point = (
                is_inside_git,
                self._random.randrange(24 if is_inside_git else 60),
                self._random.choice(KILL_MODES),
            )
        child_pid = os.fork()
        if not child_pid:
            try:
                os._exit(self._run_child(action, kill_point))
            finally:
                traceback.print_exc()
                os._exit(1)
        exit_status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_status in (0, signal.SIGINT, -signal.SIGKILL), self._log_file.read_text()
        self.events[{0: "not killed", signal.SIGINT: "SIGINT", -signal.SIGKILL: "SIGKILL"}[exit_status]] += 1
        # The git processes of a killed forge hold the lock until they exit.
        with acquire_lock(self._directory / "lock"):
            for git_directory in GIT_DIRECTORIES:
                shutil.rmtree(self.clone.root / git_directory / "hooks", ignore_errors=True)
                (self.clone.root / git_directory / "info/attributes").unlink(missing_ok=True)
            for file in self.clone.root.glob(".git/**/*.lock"):
                file.unlink()
        self._assert_tokens_reachable()

    def _run_child(self, action, kill_point):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reporter = LogFileReporter(self._log_file)
        if not (kill_point and kill_point[0]):
            # No git command can outlive this process, and without the hook, starting one costs a third of the time.
            process._create_parent_death_hook = lambda: None
        if kill_point:
            self._schedule_kill(*kill_point)
        try:
            with acquire_lock(self._directory / "lock"):
                action(reporter)
        except ForgeError as error:
            reporter.report_findings(error.findings)
            if error.findings[0].kind not in EXPECTED_ERROR_KINDS:
                raise
        except KeyboardInterrupt:
            return signal.SIGINT
        return 0

    def _schedule_kill(self, is_inside_git, step_count, kill_mode):
        signal_name, kill_git_command = kill_mode
        steps = iter(range(step_count))
        # The rebase comes first, so it would otherwise get every kill.
        is_in_submodule = self._random.random() < 0.25

        def observe_command(command):
            if is_inside_git and WORKING_TREE_COMMAND.search(command) and is_in_submodule == (" checkout " in command):
                process.command_observers.clear()
                # Restoring the files takes one step for each file.
                count = step_count if "rebase" in command.split() else step_count % 3
                self._install_hooks(count, f"kill -{signal_name} {os.getpid()}; {kill_git_command}")
            elif not is_inside_git and next(steps, None) is None:
                process.command_observers.clear()
                signal.raise_signal(getattr(signal, f"SIG{signal_name}"))

        process.command_observers.append(observe_command)

    def _install_hooks(self, step_count, kill_command):
        """Make git run `kill_command` at its step number `step_count`."""
        counter_file = write_file(self._directory / "counter", f"{step_count}\n")
        body = (
            f'read count < "{counter_file}"; echo $((count - 1)) > "{counter_file}"\n'
            f'if [ "$count" = 0 ]; then {kill_command}\nsleep 0.05; fi'
        )
        for git_directory in GIT_DIRECTORIES:
            for name in (*HOOK_NAMES, "smudge"):
                write_script(self.clone.root / git_directory / "hooks" / name, body)
            write_file(self.clone.root / git_directory / "info/attributes", "*.py filter=kill\n")

    def _assert_tokens_reachable(self):
        """Assert that each token is in the working tree, or in a commit that forge printed."""
        content = b"".join(read_working_files(self.clone.root).values()).decode()
        missing_tokens = [token for token in self._tokens if token not in content]
        if not missing_tokens:
            return
        log = self._log_file.read_text()
        commits = re.findall(r"Saved [^(]*\((\w+)\)", log)
        assert commits, f"{missing_tokens} are missing, and forge printed no commit"
        content = run_command("git", "grep", "-h", "token-", *commits, cwd=self.clone.root, check=False).stdout
        assert [token for token in missing_tokens if token not in content] == [], log


def create_template(directory):
    """Return a clone that has fetched several alternative pairs of upstream commits, in `upstream_commits`."""
    library = GitRepository.from_files(directory / "library", {"version.py": "1", "code.h": "original\n"})
    text = "".join(f"line {number}\n" for number in range(LINE_COUNT))
    upstream = GitRepository.from_files(
        create_pytorch_skeleton(directory / "upstream"), dict.fromkeys(TRACKED_PATHS, text)
    )
    upstream.run_git("submodule", "-q", "add", library.root, "library")
    base = upstream.commit_files({})
    library.commit_files({"version.py": "2", "added.py": "new\n"})
    clone = GitRepository.from_clone(upstream, directory / "clone", "--recurse-submodules", "--template=")
    clone.run_git("config", "submodule.recurse", "true")
    clone.run_git("config", "maintenance.auto", "false")
    clone.run_git("config", "filter.kill.smudge", ".git/hooks/smudge; cat")
    clone.run_git("-C", "library", "config", "filter.kill.smudge", "../.git/hooks/smudge; cat")
    clone.write_files({".git/info/exclude": "*.ignored\n"})
    clone.upstream_commits = []
    for number in range(3):
        upstream.run_git("switch", "-q", "-c", f"alternative-{number}", base)
        upstream.run_git("submodule", "-q", "update")
        first_commit = upstream.commit_files({TRACKED_PATHS[number]: text.replace("line 2", "upstream")})
        if number:
            upstream.run_git("submodule", "-q", "update", "--remote")
        changed_files = dict.fromkeys(TRACKED_PATHS[3 : 4 + number], text.replace("line 8", "upstream"))
        second_commit = upstream.commit_files(changed_files | {"upstream.py": "new\n", "upstream.ignored": "new\n"})
        clone.upstream_commits.append((first_commit, second_commit))
    clone.run_git("fetch", "-q", "--no-recurse-submodules")
    return clone


@pytest.mark.usefixtures("_stub_wheel")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_no_work_is_lost_by_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(git_process, "_LOCK_TIMEOUT_SECONDS", 0)
    # A killed forge cannot remove its temporary files.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    template = create_template(tmp_path)
    events = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + RUN_COUNT):
        directory = Path(tmp_path, f"seed-{seed}")
        scenario = Scenario(template, directory, seed)
        try:
            scenario.run()
        except AssertionError as error:
            error.add_note(f"Reproduce with FORGE_TEST_SEED={seed} FORGE_TEST_SYNC_RUNS=1")
            raise
        events += scenario.events
        shutil.rmtree(directory)
    print(f"{RUN_COUNT} runs: {dict(events)}")

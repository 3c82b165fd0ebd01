"""Sync, build, test and undo with real git, pip and compilers, on a small torch and a local index of its nightlies.

The steps form one test because each depends on the checkout, wheel and build that the previous one leaves.
"""

import platform

import mini_torch
import pytest
from support import create_venv, run_command
from upstream import GitRepository, LocalIndex, read_torch_files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="the overlay needs x86-64")]

GREETING_MODULE = "torch/nn/__init__.py"
FIRST_VERSION = "2.6.0.dev20241001+cpu"
SECOND_VERSION = "2.6.0.dev20241002+cpu"
REPRODUCTION_COMMAND = "python test/test_scale.py"
SCALE_TEST = f"""import torch

def test_scale():
    message = "To execute this test, run the following from the base repo dir:\\n    {REPRODUCTION_COMMAND}"
    if torch.call("scale", 1) != 2:
        raise AssertionError(message)

if __name__ == "__main__":
    test_scale()
"""


class NightlyPublisher:
    """A small upstream repository of torch, with the index of its nightly wheels."""

    def __init__(self, directory):
        self.repository = GitRepository(mini_torch.create_checkout(directory / "upstream").root)
        self.repository.run_git("tag", "-d", "v2.6.0")
        self.index = LocalIndex(directory / "index")
        objects = mini_torch.build_objects(self.repository.root, directory)
        python = mini_torch.install_wheel(directory / "wheel", self.repository.root, objects)
        self._wheel_files = read_torch_files(python)

    def publish_nightly(self, day, version, changed_files):
        """Commit `changed_files`, publish the result as the nightly of `day`, and return the commit of main."""
        commit = self.repository.commit_files(changed_files)
        files = self._wheel_files | {GREETING_MODULE: (self.repository.root / GREETING_MODULE).read_bytes()}
        self.index.publish_wheel(version, self.repository.create_nightly_commit(day), files)
        return commit


def create_user_branch(upstream, directory):
    clone = GitRepository.from_clone(upstream, directory / "my clone", python=create_venv(directory / "env"))
    clone.run_git("config", "user.name", "test")
    clone.run_git("config", "user.email", "test@example.invalid")
    clone.run_git("switch", "-q", "-c", "work")
    clone.replace_text(GREETING_MODULE, "hello", "user")
    clone.commit_all()
    return clone


def get_installed_version(clone):
    return run_command(clone.python, "-c", "import torch; print(torch.version.__version__)", cwd="/").stdout.strip()


def check_sync_without_rebase_attributes_changes_to_upstream(clone, index):
    document = clone.run_forge_json("sync", "--no-rebase", "--variant", "cpu", "--yes", **index.environment)
    assert document["rebases"] is False
    assert document["upstream_commits"] == 1
    assert document["upstream_cost"] == {"headers": 1}
    stderr = clone.expect_failure("build")
    assert "not yours" in stderr
    assert "forge sync" in stderr
    assert "Revert" not in stderr


def check_sync_rebases_after_confirmation(clone, index, nightly_commit):
    assert "not-confirmed" in clone.expect_failure("sync", **index.environment)
    assert "1 upstream commit before" in clone.run_forge("sync", "--yes", **index.environment).stdout
    assert clone.resolve_revision("HEAD~") == nightly_commit


def check_test_failure_reproduces_in_shell(clone):
    clone.replace_text(mini_torch.KERNEL, "x * factor()", "x * factor() + 1")
    assert f"\n  forge run {REPRODUCTION_COMMAND}\n" in clone.expect_failure("test", "--changed")
    result = clone.run_forge("shell", "-c", f"{REPRODUCTION_COMMAND} 2>&1", check=False, SHELL="bash")
    assert "AssertionError" in result.stdout
    clone.replace_text(mini_torch.KERNEL, "x * factor() + 1", "factor() * x")
    clone.run_forge("shell", "-c", REPRODUCTION_COMMAND, SHELL="bash")


def check_undo_reverts_conflicting_sync(clone, index):
    original_head = clone.resolve_revision("HEAD")
    assert get_installed_version(clone) == FIRST_VERSION
    assert f"| {GREETING_MODULE}" in clone.expect_failure("sync", "--yes", **index.environment)
    assert "rebase in progress" in clone.run_git("status")
    assert get_installed_version(clone) == SECOND_VERSION

    stdout = clone.run_forge("sync", "--undo", "--yes", **index.environment).stdout
    assert f"Configured wheel over torch {FIRST_VERSION}" in stdout
    assert clone.resolve_revision("HEAD") == original_head
    assert get_installed_version(clone) == FIRST_VERSION
    assert clone.run_git("status", "--porcelain") == f" M {mini_torch.KERNEL}\n"


def test_branch_follows_nightlies_through_sync_and_undo(tmp_path):
    publisher = NightlyPublisher(tmp_path)
    nightly_commit = publisher.publish_nightly("2024-10-01", FIRST_VERSION, {"test/test_scale.py": SCALE_TEST})
    # The user's branch starts one commit after the nightly, and the overlay cannot build that commit.
    publisher.repository.commit_files({"third_party/fmt/include/fmt.h": "#error newer\n"})
    clone = create_user_branch(publisher.repository, tmp_path)

    check_sync_without_rebase_attributes_changes_to_upstream(clone, publisher.index)
    check_sync_rebases_after_confirmation(clone, publisher.index, nightly_commit)
    check_test_failure_reproduces_in_shell(clone)
    publisher.publish_nightly("2024-10-02", SECOND_VERSION, {GREETING_MODULE: "greeting = 'upstream'\n"})
    check_undo_reverts_conflicting_sync(clone, publisher.index)

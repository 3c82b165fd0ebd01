import os
import shutil

from support import write_file
from upstream import GitRepository

from torchforge.workflows.bisect.command import BisectCommand


def test_command_copies_only_uncommitted_source_files(tmp_path):
    repository = GitRepository.from_files(tmp_path / "user", {"unchanged": "user", "modified": "committed"})
    repository.write_files({"modified": "uncommitted", "untracked": "uncommitted"})
    shutil.copy(shutil.which("true"), repository.root / "compiled")
    write_file(tmp_path / "external", "external")
    checkout = tmp_path / "checkout"
    for name in ("unchanged", "modified", "compiled"):
        write_file(checkout / name, "checkout")
    expected_contents = {
        str(repository.root / "unchanged"): "checkout",
        "modified": "uncommitted",
        "./untracked": "uncommitted",
        "../external": "external",
        "compiled": "checkout",
    }

    command = BisectCommand(repository.root, repository.root, ["grep", "-h", "", *expected_contents])
    output_lines = []
    assert command.run_in_checkout(checkout, None, os.environ, output_lines.append) == 0
    assert output_lines == list(expected_contents.values())

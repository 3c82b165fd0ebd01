"""With FORGE_NCCL_TAG, CMake clones NCCL into the directory where `setup.py` would."""

import pytest
from support import ExampleProject, write_file

pytestmark = pytest.mark.slow
NCCL_TAG = "v2.26.2-1"


@pytest.fixture
def git_variables(tmp_path):
    """Variables that redirect NCCL's URL to a local repository, and forbid every other protocol."""
    repository = ExampleProject(write_file(tmp_path / "nccl/Makefile", "all:\n").parent, None)
    repository.run_git("init", "-q")
    repository.commit_all()
    repository.run_git("tag", NCCL_TAG)
    return {
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_CONFIG_COUNT": 1,
        "GIT_CONFIG_KEY_0": f"url.{repository.root.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/NVIDIA/nccl.git",
    }


def test_configure_clones_pinned_tag_after_failing_on_unknown_tag(example, git_variables):
    assert "v9" in example.expect_failure("configure", "-D", "FORGE_NCCL_TAG=v9", **git_variables)
    example.run_forge("configure", "-D", f"FORGE_NCCL_TAG={NCCL_TAG}", **git_variables)
    assert (example.root / "third_party/nccl/Makefile").read_text() == "all:\n"

"""After any sequence of actions on a checkout, an incremental build behaves like a clean build of the same sources.

FORGE_TEST_MOVES sets the number of actions, and FORGE_TEST_SEED selects another sequence.
"""

import json
import os
import sys

import pytest
from random_edits import RandomEditSequence
from services import count_compiles_by_worker
from support import REPOSITORY, run_command

pytestmark = pytest.mark.slow
ACTION_COUNT = int(os.environ.get("FORGE_TEST_MOVES", "21"))
SEED = int(os.environ.get("FORGE_TEST_SEED", "0"))


@pytest.mark.parametrize("overlays", [(), ("tinytorch-scikit-build",)], ids=["setup.py", "scikit-build-core"])
def test_incremental_builds_match_clean_builds(tmp_path, overlays):
    script = REPOSITORY / "tests/helpers/random_edits.py"
    command = [sys.executable, script, tmp_path, SEED + len(overlays), ACTION_COUNT, *overlays]
    can_mount = run_command("unshare", "-rm", "true", check=False).returncode == 0
    if can_mount:
        command = ["unshare", "-rm", *command]
    environment = os.environ | {"FORGE_TEST_MOUNTS": os.readlink("/proc/self/ns/mnt")}
    action_counts = json.loads(run_command(*command, env=environment).stdout)
    print(action_counts)
    assert action_counts["kill_build"] > 0
    assert not can_mount or action_counts["build_on_full_disk"] > 0


def test_distributed_incremental_builds_match_clean_builds(example, tmp_path, farm, runtime_directory, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    RandomEditSequence(example, tmp_path, SEED + 2, farm.flags).run_actions(ACTION_COUNT // 4)
    assert len(count_compiles_by_worker(runtime_directory)) == 2

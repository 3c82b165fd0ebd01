"""The sccache executable and the job count that a build on a farm uses."""

import os
import shutil

import pytest
from support import write_script

from torchforge.discovery.host import Host
from torchforge.discovery.tools import find_sccache


@pytest.fixture
def installed_sccache():
    tool = find_sccache(os.environ)
    if tool is None:
        pytest.skip("needs sccache")
    return tool.path


@pytest.mark.slow
def test_sccache_on_path_is_preferred(installed_sccache, tmp_path):
    user_sccache = write_script(tmp_path / "sccache", "")
    shutil.copy(installed_sccache, user_sccache)
    assert find_sccache({"PATH": str(tmp_path)}).path == user_sccache


@pytest.mark.slow
def test_sccache_without_distributed_support_is_skipped(installed_sccache, tmp_path):
    failure = "echo 'sccache: error: Toolchain packaging not compiled in, please rebuild' >&2; exit 2"
    write_script(tmp_path / "sccache", f'[ "$1" = --version ] && exec echo sccache 0.16.0\n{failure}')
    assert find_sccache({"PATH": f"{tmp_path}:{installed_sccache.parent}"}).path == installed_sccache


@pytest.mark.parametrize(
    ("local_cores", "memory_gib", "farm_cores", "expected_jobs"),
    [(8, 32, 0, 8), (8, 32, 64, 72), (2, 64, 1000, 50), (16, 8, 1000, 36)],
)
def test_job_count_grows_with_farm_up_to_local_capacity(local_cores, memory_gib, farm_cores, expected_jobs):
    assert Host("x86_64", frozenset(), local_cores, memory_gib * 2**30).get_job_count(farm_cores) == expected_jobs

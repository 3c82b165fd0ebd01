import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest
from doctor_fixture import get_kinds_and_severities
from support import write_file

from torchforge.diagnose.checks.resources import check_resources

GIB = 2**30


@pytest.fixture
def plan(doctor):
    doctor.declare_options("USE_FLASH_ATTENTION")
    return doctor.create_plan()


def check_with_resources(plan, memory_gib=64, swap_gib=0, jobs=1, free_disk_gib=100):
    host = replace(plan.machine.host, memory=memory_gib * GIB, swap=swap_gib * GIB)
    plan = replace(plan, machine=replace(plan.machine, host=host), jobs=jobs)
    disk_usage = shutil.disk_usage("/")._replace(free=free_disk_gib * GIB)
    with mock.patch("shutil.disk_usage", return_value=disk_usage):
        return get_kinds_and_severities(check_resources(plan, os.environ))


def test_memory_shortage_is_error_only_if_one_job_does_not_fit(plan):
    assert check_with_resources(plan, jobs=32) == []
    assert check_with_resources(plan, memory_gib=1, swap_gib=8) == []
    assert check_with_resources(plan, memory_gib=1)[0] == ("out-of-memory", "error")
    assert check_with_resources(plan, memory_gib=16, jobs=32) == [("out-of-memory", "warning")]
    # This is enough for an ordinary job, but not for a flash-attention kernel.
    assert check_with_resources(plan, memory_gib=4) == [("out-of-memory", "warning")]


def test_full_build_needs_more_disk_than_incremental_build(plan):
    assert check_with_resources(plan, free_disk_gib=1) == [("disk-full", "error")]
    assert check_with_resources(plan, free_disk_gib=6) == [("disk-full", "warning")]
    write_file(plan.build_dir / ".ninja_log")
    assert check_with_resources(plan, free_disk_gib=6) == []


def test_estimates_apply_only_to_pytorch(plan):
    plan = replace(plan, checkout=replace(plan.checkout, package="tinytorch"))
    assert check_with_resources(plan, memory_gib=1, free_disk_gib=1) == []

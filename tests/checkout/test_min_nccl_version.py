"""The minimum NCCL version is read from the tree's headers."""

import pytest
from fake_machine import get_finding_kinds
from hypothesis import given
from hypothesis import strategies as st
from recent_tree import create_machine_with_recent_tree, install_fake_toolkit
from support import create_fake_library

from torchforge.checkout.version_constraints import parse_min_nccl
from torchforge.discovery.lockfile import LockedPackage, Toolchain
from torchforge.provision.solving import solve_needs
from torchforge.provision.toolchain_requirements import get_package_alternatives, get_toolchain_requirements


@pytest.fixture
def machine(tmp_path):
    return create_machine_with_recent_tree(tmp_path)


def test_nccl_below_minimum_of_tree_is_rejected(machine, tmp_path):
    install_fake_toolkit(machine)
    old_root = create_fake_library(tmp_path / "usr", "nccl", "2.22.3", "13.0")
    plan = machine.create_plan("cu132-sm90", roots={"nccl": old_root})
    assert get_finding_kinds(plan) == ["nccl-too-old"]
    assert "needs 2.23 or newer" in plan.findings[0].cause
    assert "nccl" not in machine.create_plan("cu132-sm90").selection.libraries
    sufficient_root = create_fake_library(tmp_path / "site/nvidia/nccl", "nccl", "2.23.0", "13.0")
    assert machine.create_plan("cu132-sm90").selection.libraries["nccl"].root == sufficient_root


def test_setup_requests_minimum_nccl_of_tree(machine):
    plan = machine.create_plan("cu132-sm90")
    assert get_package_alternatives(plan, get_toolchain_requirements(plan, (13, 2)), "nccl") == [["nccl >=2.23"]]


@pytest.mark.parametrize(("version", "expected_kinds"), [("2.21.5.1", ["nccl-too-old"]), ("2.23.4.1", [])])
def test_setup_keeps_locked_nccl_and_warns_if_too_old(machine, version, expected_kinds):
    plan = machine.create_plan("cu132-sm90")
    needs = get_toolchain_requirements(plan, (13, 2))
    locked = Toolchain(needs.parts, (LockedPackage("nccl", version, "0", "linux-64", "nccl.conda", 1, ""),))
    toolchain, findings = solve_needs(plan, needs, locked, solve=None)
    assert toolchain == locked
    assert [finding.kind for finding in findings] == expected_kinds


@given(st.integers(0, 99), st.integers(0, 9), st.sampled_from(["", " ", "\n    "]))
def test_min_nccl_comes_from_assertions_only(minor, patch, space):
    feature_test = "#if NCCL_VERSION_CODE >= NCCL_VERSION(3, 0, 0)\n#endif\n"
    version_code_assertion = (
        f'static_assert({space}NCCL_VERSION_CODE >= NCCL_VERSION(2,{space}{minor}, {patch}), "old");\n'
    )
    component_assertion = (
        f'static_assert({space}(NCCL_MAJOR == 2 && NCCL_MINOR >= {minor}) || (NCCL_MAJOR > 2), "old");\n'
    )
    assert parse_min_nccl(feature_test) == ()
    assert parse_min_nccl(feature_test + component_assertion) == (2, minor)
    assert parse_min_nccl(version_code_assertion + feature_test) == ((2, minor, patch) if patch else (2, minor))

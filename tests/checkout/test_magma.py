"""MAGMA is selected only if a CUDA build of the tree calls it."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recent_tree import LINALG_SOURCE, create_machine_with_recent_tree, install_fake_toolkit
from support import create_fake_library, write_file

from torchforge.checkout.magma import MagmaUsage, find_call_conditions
from torchforge.presets.cmake_inputs import create_source_inputs
from torchforge.provision.toolchain_requirements import get_toolchain_requirements


@pytest.fixture
def machine(tmp_path):
    return create_machine_with_recent_tree(tmp_path)


def has_magma_warning(plan):
    return any("MAGMA" in finding.cause for finding in plan.findings)


def test_uncalled_magma_is_off_without_warning(machine):
    install_fake_toolkit(machine)
    plan = machine.create_plan("cu132-sm90")
    assert not has_magma_warning(plan)
    assert plan.selection.disabled_reasons["magma"] == "no CUDA operator calls it"
    assert create_source_inputs(plan).variables["USE_MAGMA"] == "OFF"


def test_uncalled_magma_is_selected_only_on_request(machine, tmp_path):
    install_fake_toolkit(machine)
    root = create_fake_library(tmp_path / "usr", "magma", "2.9.0", "13.2")
    assert "magma" not in machine.create_plan("cu132-sm90").selection.libraries
    assert machine.create_plan("cu132-sm90", roots={"magma": root}).selection.libraries["magma"].root == root


def test_magma_is_needed_with_old_cusolver(machine):
    install_fake_toolkit(machine, "12.6.85", (11, 7, 1))
    assert has_magma_warning(machine.create_plan("cu126-sm90"))


def test_magma_is_needed_by_tree_that_calls_it(machine):
    install_fake_toolkit(machine)
    write_file(machine.root / LINALG_SOURCE, "#if AT_MAGMA_ENABLED()\nvoid solve() { magma_dgesv(a); }\n#endif\n")
    plan = machine.create_plan("cu132-sm90")
    assert has_magma_warning(plan)
    assert "magma" in get_toolchain_requirements(plan, (13, 2)).parts


@pytest.mark.parametrize(("cuda", "expected"), [((12, 6), True), ((12, 8), False), ((13, 5), False), ((19, 0), False)])
def test_setup_installs_magma_only_where_it_is_called(machine, cuda, expected):
    assert ("magma" in get_toolchain_requirements(machine.create_plan("auto-sm90"), cuda).parts) == expected


CONDITIONS = st.sampled_from(["defined(USE_ROCM)", "!defined USE_ROCM", "CUSOLVER_VERSION >= 11702", "USE_ROCM || 0"])


def create_conditional(parts):
    opening, if_body, condition, elif_body, else_body = parts
    return f"{opening}\n{if_body}\n#elif {condition}\n{elif_body}\n#else\n{else_body}\n#endif"


OPENINGS = CONDITIONS.map("#if {}".format) | st.sampled_from(["#ifdef USE_ROCM", "#ifndef USE_ROCM"])
SOURCES = st.recursive(
    st.sampled_from(["", "/* magma_dgesv(a);\n#endif */", "magma_dgesv(a);"]),
    lambda inner: st.tuples(OPENINGS, inner, CONDITIONS, inner, inner).map(create_conditional),
    max_leaves=9,
)


@settings(max_examples=40)
@given(SOURCES, st.sampled_from([1, 2]))
def test_magma_conditions_agree_with_the_c_preprocessor(source, patch):
    command = ["cc", "-E", "-P", f"-DCUSOLVER_VERSION=1170{patch}", "-"]
    preprocessed = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    usage = MagmaUsage(frozenset(find_call_conditions(source)))
    assert usage.is_called((11, 7, patch)) == ("magma_dgesv" in preprocessed)

from dataclasses import replace

import pytest
from fake_machine import get_finding_text
from support import create_pytorch_skeleton, write_file

from torchforge.checkout.tree import read_checkout
from torchforge.common.errors import ForgeError
from torchforge.resolve.environment import check_build_environment

UNSUPPORTED_PATH_TEXT = [*';"\\[]*?<>|^`:,\t\n\udcff', "${x}", "$(x)"]
SUPPORTED_PATH_TEXT = " !#$%&'()+=@{}~é"


def count_python_path_errors(plan, prefix):
    python = replace(plan.machine.python, executable=prefix / "bin/python")
    findings = check_build_environment(plan.checkout, plan.settings, replace(plan.machine, python=python))
    return [finding.kind for finding in findings].count("unusable-path")


def test_rejects_unsupported_characters_in_checkout_and_python_paths(machine):
    plan = machine.create_plan("cpu")
    for text in UNSUPPORTED_PATH_TEXT:
        directory = machine.directory / f"a{text}b"
        with pytest.raises(ForgeError) as raised:
            read_checkout(create_pytorch_skeleton(directory))
        assert raised.value.findings[0].kind == "unusable-path"
        assert count_python_path_errors(plan, directory) == 1


def test_accepts_other_punctuation_in_checkout_and_python_paths(machine):
    directory = machine.directory / SUPPORTED_PATH_TEXT
    assert read_checkout(create_pytorch_skeleton(directory)).package == "torch"
    assert count_python_path_errors(machine.create_plan("cpu"), directory) == 0


def test_missing_requirements_have_install_command(machine):
    write_file(machine.root / "pyproject.toml", '[build-system]\nrequires = ["cmake", "absent-one", "pytest"]\n')
    write_file(machine.root / "setup.py", "install_requires = ['absent-two>=2', 'old; python_version < \"3\"']\n")
    findings = {finding.kind: finding for finding in machine.create_plan("cpu").findings}
    assert findings["build-requirements-missing"].severity == "error"
    assert findings["build-requirements-missing"].fix.splitlines()[0].endswith(" install absent-one")
    assert findings["run-time-requirements-missing"].fix.splitlines()[0].endswith(" install 'absent-two>=2'")


def test_missing_ccache_warning_states_minimum_version(machine):
    plan = machine.create_plan("cpu")
    without_ccache = replace(plan.machine, tools=replace(plan.machine.tools, ccache=None))
    causes = {
        finding.kind: finding.cause for finding in check_build_environment(plan.checkout, plan.settings, without_ccache)
    }
    assert "ccache 4.7 or newer" in causes["ccache-missing"]


def test_suggests_correction_for_misspelled_option(machine):
    assert "'USE_CUDNN'" in get_finding_text(machine.create_plan("cpu", USE_CUDDN=0), "unknown-option")

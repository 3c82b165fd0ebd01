"""`forge compat`, with forge's tables and with a small clone that states its requirements as PyTorch does."""

import json
import re

import pytest
from doctor_fixture import run_forge_in_process
from support import ExampleProject, create_pytorch_skeleton, write_file

from torchforge.checkout.releases import load_releases
from torchforge.common.versions import format_version

COMPATIBILITY_MATRIX = """\
| PyTorch version | Python | C++ | Stable CUDA | Experimental CUDA |
| --- | --- | --- | --- | --- |
| 7.1 | >=3.20, <=(3.22, 3.22t experimental) | C++23 | CUDA 13.2 (CUDNN 9.1.0) | CUDA 13.4 (NCCL 2.3) |
"""


def write_release_files(root, version, min_gcc, wheel_cuda):
    cmake = "set(CMAKE_CXX_STANDARD\n  26\n  CACHE STRING standard)\nmessage(${Python_EXECUTABLE})\n"
    cmake += f"if(CMAKE_COMPILER_IS_GNUCXX AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS {min_gcc})\n"
    create_pytorch_skeleton(root, version, f'{cmake}  message(FATAL_ERROR "old")\nendif()\n')
    build_matrix = f'CUDA_ARCHES = ["{wheel_cuda}"]  # not "1.0"\n'
    write_file(root / ".github/scripts/generate_binary_build_matrix.py", build_matrix)
    write_file(root / "README.md", "- [NVIDIA cuDNN](https://example.invalid) v9.0 or above\n")
    write_file(root / "RELEASE.md", COMPATIBILITY_MATRIX)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Version 7.3.0a0, with tags for 7.2 and a row for 7.1 in RELEASE.md."""
    root = tmp_path_factory.mktemp("clone")
    project = ExampleProject(root, None)
    project.run_git("init", "-q")
    write_file(root / "pyproject.toml", '[project]\nclassifiers = ["Programming Language :: Python :: 3.30"]\n')
    for tag, min_gcc in (("v7.2.0", "11.1"), ("v7.2.1", "11.2"), ("v7.2.2-rc1", "11.3")):
        write_release_files(root, "7.2.0a0", min_gcc, "13.4")
        project.commit_all()
        project.run_git("tag", tag)
    write_release_files(root, "7.3.0a0", "12.1", "13.5")
    project.commit_all()
    return project


def run_compat(directory, *arguments):
    return run_forge_in_process("-C", directory, "compat", *arguments)


def get_description(directory, *arguments):
    result = run_compat(directory, "--json", *arguments)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


def test_describes_each_release_in_table(tmp_path):
    for version in map(format_version, load_releases("torch")):
        assert get_description(tmp_path, version)["version"] == version
    description = get_description(tmp_path, "2.16")
    assert description["wheel_cuda"] == ["13.2", "13.4", "13.5"]
    assert description["toolkits"]["13.2"]["unsupported_architectures"] == ["10.1", "10.7"]


def test_reports_max_versions_of_old_release(tmp_path):
    description = get_description(tmp_path, "v2.2.1+cu121")
    assert description["torchvision"] == "0.17"
    assert description["newest"] == {"cuda": "12.3", "cudnn": "8", "numpy": "1"}
    first_toolkit, *_, last_toolkit = description["toolkits"]
    assert (first_toolkit, last_toolkit) == ("11.0", "12.3")
    assert re.search(r"NumPy +up to 1\.x", run_compat(tmp_path, "2.2").stdout)


def test_lists_all_releases_outside_checkout(tmp_path):
    assert re.search(r"^  1\.8 .*^  2\.15 ", run_compat(tmp_path).stdout, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("version", ["latest", "0.4", "1.99", "9.0"])
def test_invalid_or_unknown_version_is_usage_error(tmp_path, version):
    assert run_compat(tmp_path, version).status == 2


def test_checkout_limits_take_precedence_over_table(tmp_path):
    assert get_description(create_pytorch_skeleton(tmp_path))["oldest"]["cudnn"] == "8.1.0"


def test_reads_checkout_newer_than_table(clone):
    description = get_description(clone.root)
    expected = {
        "version": "7.3",
        "source": "this checkout",
        "newest_python": "3.30",
        "cxx": "26",
        "wheel_cuda": ["13.5"],
        "torchvision": "",
    }
    assert {name: description[name] for name in expected} == expected
    assert (description["oldest"]["gcc"], description["oldest"]["cudnn"]) == ("12.1", "9.0")
    assert get_description(clone.root, "7.3") == description
    assert run_compat(clone.root).stdout.startswith("PyTorch 7.3, from this checkout\n")


def test_reads_tagged_release_from_last_final_tag(clone):
    description = get_description(clone.root, "7.2")
    assert (description["version"], description["source"]) == ("7.2", "the tag v7.2.1")
    assert (description["oldest"]["gcc"], description["wheel_cuda"]) == ("11.2", ["13.4"])
    assert clone.run_git("status", "--porcelain") == ""


def test_reads_untagged_release_from_compatibility_matrix(clone):
    description = get_description(clone.root, "7.1")
    assert description["source"] == "RELEASE.md"
    assert (description["oldest"], description["newest_python"]) == ({"python": "3.20"}, "3.22")
    assert (description["cxx"], description["wheel_cuda"]) == ("23", ["13.2", "13.4"])
    assert get_description(clone.root, "--all")["releases"][-1] == description


def test_error_for_later_release_names_required_tag(clone):
    result = run_compat(clone.root, "7.4")
    assert (result.status, result.stdout) == (2, "")
    assert "has the tag v7.4.0" in result.stderr

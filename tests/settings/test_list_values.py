"""TOML arrays as values in the `[variables]` table of `forge.toml`."""

import shlex

import pytest
from support import write_file

from torchforge.common.errors import ForgeError
from torchforge.settings.config_file import read_config


def test_joins_list_with_separator_of_its_variable(tmp_path):
    text = """[variables]
        CXXFLAGS = ["-O2 -g", "-I/my dir", "-isystem /x", '-DNAME="a"']
        CMAKE_CUDA_FLAGS_RELEASE = ["-O1", "-lineinfo"]
        CPATH = ["/a", "/b"]
        CXX = ["ccache", "g++"]
        GENERIC_BLAS_LIBRARIES = ["a", "b"]
    """
    variables = dict(read_config(write_file(tmp_path / "forge.toml", text), "forge.toml").variables)
    assert shlex.split(variables.pop("CXXFLAGS")) == ["-O2", "-g", "-I/my dir", "-isystem", "/x", '-DNAME="a"']
    assert list(variables.values()) == ["-O1 -lineinfo", "/a:/b", "ccache g++", "a;b"]


def test_rejects_list_for_boolean_option(tmp_path):
    with pytest.raises(ForgeError, match="USE_CUDA"):
        read_config(write_file(tmp_path / "forge.toml", "[variables]\nUSE_CUDA = [1, 0]"), "forge.toml")

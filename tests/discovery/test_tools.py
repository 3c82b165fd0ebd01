import os

import pytest
from support import write_script

from torchforge.common.errors import ForgeError
from torchforge.discovery.tools import find_tools


def test_unsupported_ccache_does_not_shadow_supported_ccache(tmp_path):
    unsupported = write_script(tmp_path / "first/ccache", "echo ccache version 4.6.3")
    supported = write_script(tmp_path / "second/ccache", "echo ccache version 4.7")
    search_path = os.pathsep.join([str(unsupported.parent), str(supported.parent), os.defpath])
    assert find_tools({"PATH": search_path}).ccache.path == supported


def test_ignores_ccache_below_minimum_version(tmp_path):
    write_script(tmp_path / "ccache", "echo ccache version 4.6.3")
    assert find_tools({"PATH": str(tmp_path)}).ccache is None


def test_rejects_explicit_cmake_below_minimum_version(tmp_path):
    cmake = write_script(tmp_path / "cmake", "echo cmake version 3.23.9")
    with pytest.raises(ForgeError, match=r"cmake 3\.24 or newer"):
        find_tools({"FORGE_CMAKE": str(cmake)})


def test_accepts_explicit_cmake_at_minimum_version(tmp_path):
    cmake = write_script(tmp_path / "cmake", "echo cmake version 3.24.0")
    assert find_tools({"FORGE_CMAKE": str(cmake)}).cmake.path == cmake

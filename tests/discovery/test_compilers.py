import os

from support import write_script

from torchforge.discovery.compilers import find_compilers, inspect_explicit_compiler


def test_skips_directory_of_ccache_symlinks(tmp_path):
    (tmp_path / "c++").symlink_to(write_script(tmp_path / "real/ccache", "exit 1"))
    assert find_compilers({"PATH": f"{tmp_path}:{os.defpath}"}, [])[0].cxx.parent != tmp_path


def test_explicit_c_compiler_selects_its_cxx_sibling():
    assert inspect_explicit_compiler(None, "gcc", "CC", os.environ).cxx.name == "g++"


def test_missing_explicit_compiler_has_no_fallback():
    assert inspect_explicit_compiler("no-such-compiler", None, "CXX", os.environ) is None

import pytest
from support import write_file

from torchforge.runtime.incremental.cmake_cache import finish_configure, is_cache_from_preset


@pytest.fixture
def build_dir(tmp_path):
    write_file(tmp_path / "CMakeCache.txt", "USE_CUDA:BOOL=OFF\n")
    finish_configure(str(tmp_path), is_preset_cache=True)
    return tmp_path


def test_ignores_entry_that_findpython_adds_on_second_run(build_dir):
    write_file(build_dir / "CMakeCache.txt", "USE_CUDA:BOOL=OFF\n_Python_Interpreter_REASON_FAILURE:INTERNAL=\n")
    assert is_cache_from_preset(str(build_dir))


def test_detects_manually_changed_variable(build_dir):
    write_file(build_dir / "CMakeCache.txt", "USE_CUDA:BOOL=ON\n")
    assert not is_cache_from_preset(str(build_dir))

"""Checkouts share objects with debug information, and each object names the paths of its own checkout."""

import re
import shutil

import pytest
from compiling import CACHE_HIT, WITHOUT_PCH, LauncherProject
from support import run_command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("compiler", "debug_flag"), [("g++", "-g1"), ("g++", "-gdwarf-4"), ("clang++", "-g")])
def test_shared_object_names_sources_of_current_checkout(tmp_path, compiler, debug_flag):
    program = "#include <inner.h>\nint main() { return inner(); }\n"
    for name, preset, expected_mode in (("first", "one", WITHOUT_PCH), ("the second", "another", CACHE_HIT)):
        project = LauncherProject(tmp_path / name, tmp_path / "cache", compiler, preset=preset)
        project.write_header("inner.h", "int inner() { return 3; }\n")
        assert project.run_program(program, debug_flag) == (3, expected_mode)
        executable = project.build_dir / "a.out"
        if shutil.which("gdb"):
            assert "return 3" in run_command("gdb", "-batch", "-nx", "-ex", "list inner.h:1,1", executable).stdout
        content_without_padding = re.sub(rb"/+", b"/", executable.read_bytes())
        assert bytes(project.root / "include") in content_without_padding
        assert bytes(project.build_dir) in content_without_padding
        assert b"/forge-" not in (project.build_dir / "a.o").read_bytes().replace(bytes(tmp_path), b"")
        # Placeholders cannot be replaced in compressed debug information, so such an object is not shared.
        assert project.run_program(program, debug_flag, "-gz", new_source=False) == (3, WITHOUT_PCH)
        shutil.rmtree(project.root)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("debug_flag", "second_mode"), [("-Xcompiler=-fPIC,-g1", CACHE_HIT), ("-lineinfo", WITHOUT_PCH)]
)
def test_cuda_object_is_shared_unless_device_code_has_debug_information(
    tmp_path, real_toolkit, monkeypatch, debug_flag, second_mode
):
    monkeypatch.setenv("PATH", str(real_toolkit[0] / "bin"), prepend=":")
    flags = ["-gencode", "arch=compute_90,code=sm_90", debug_flag]
    for name, expected_mode in (("first", WITHOUT_PCH), ("second", second_mode)):
        project = LauncherProject(tmp_path / name, tmp_path / "cache", "nvcc")
        project.compile_source("__global__ void f() {}", *flags, suffix="cu")
        assert project.compile_mode == expected_mode
        # The paths in device code are compressed.
        assert debug_flag == "-lineinfo" or bytes(project.root) in (project.build_dir / "a.o").read_bytes()

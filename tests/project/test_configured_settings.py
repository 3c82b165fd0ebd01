"""Settings are recorded by `forge configure`, and reach later builds."""

import os
import shutil
from pathlib import Path

import pytest
from support import run_command, write_file, write_script

pytestmark = pytest.mark.slow
ADD_KERNEL = "aten/src/ATen/native/cpu/AddKernel.cpp"


def has_bounds_checks(project):
    code = "from tinytorch import *; Tensor([1]) + Tensor([])"
    return run_command(project.python, "-c", code, check=False).returncode != 0


def test_option_overridden_by_cmake_fails_until_check_is_skipped(example):
    override = 'set(USE_BOUNDS_CHECKS OFF CACHE BOOL "" FORCE)'
    example.replace_text("CMakeLists.txt", "enable_testing()", f"{override}\nenable_testing()")
    stderr = example.expect_failure("configure", "--preset", "cpu", USE_BOUNDS_CHECKS=1)
    assert "USE_BOUNDS_CHECKS was to be 'ON'" in stderr
    assert "plan-not-met" in example.expect_failure("build")
    assert run_command("cmake", example.root / "build/cpu", check=False).returncode == 1
    example.run_forge("configure", "--skip-check", "plan-not-met", USE_BOUNDS_CHECKS=1)


def test_build_follows_each_change_of_a_recorded_setting(example):
    example.run_forge("configure", "--preset", "cpu", USE_BOUNDS_CHECKS=0)
    example.run_forge("build")
    assert not has_bounds_checks(example)

    assert "USE_BOUNDS_CHECKS changed" in example.run_forge("build", USE_BOUNDS_CHECKS=1).stdout
    assert has_bounds_checks(example)
    assert "did not go into the build" in example.run_forge("run", "true", USE_BOUNDS_CHECKS=0).stderr
    assert "settings-dropped" in example.run_forge("configure").stderr

    write_file(example.root / "forge.toml", "[variables]\nUSE_BOUNDS_CHECKS = false\n")
    example.run_forge("build")
    assert not has_bounds_checks(example)

    run_command("cmake", "-DUSE_BOUNDS_CHECKS=ON", example.root / "build/cpu")
    example.run_forge("build")
    assert not has_bounds_checks(example)


def test_recorded_flags_and_search_paths_reach_compiler_in_later_shell(example, tmp_path):
    example.replace_text(ADD_KERNEL, "+ right[i];", "+ right[i] + BIAS * SCALE;")
    example.replace_text(ADD_KERNEL, "static void", "#include <bias.h>\nstatic void")
    headers = {bias: write_file(tmp_path / f"include{bias}/bias.h", f"#define BIAS {bias}\n") for bias in (1, 2)}
    for bias, header in headers.items():
        example.run_forge("configure", "--preset", "cpu", CFLAGS="-DSCALE=10", CPATH=header.parent)
        example.run_forge("build")
        assert example.evaluate_expression("_C.add([0], [0], False)") == [10 * bias]


def test_ineffective_settings_are_reported(example):
    result = example.run_forge("configure", "--preset", "cpu-tests", "-D", "USE_BOUNDS_CHECKS=flase", BUILD_TEST=0)
    assert "overrules the preset" in result.stderr
    assert "'flase'" in result.stderr
    assert "-D USE_BOUNDS_CHECKS" in example.run_forge("build", USE_BOUNDS_CHECKS=0).stderr


def test_unsupported_ccache_is_not_used(example, tmp_path):
    ccache = write_script(tmp_path / "bin/ccache", "echo ccache version 3.1")
    document = example.run_forge_json("configure", "--dry-run", PATH=f"{ccache.parent}:{os.environ['PATH']}")
    assert str(ccache.parent) not in document["cache_variables"]["CMAKE_CXX_COMPILER_LAUNCHER"]


def test_build_without_usable_ccache_succeeds_and_suggests_installing_it(example, tmp_path):
    bin_directory = write_script(tmp_path / "bin/ccache", "echo ccache version 3.1").parent
    for program in Path(shutil.which("c++")).parent.iterdir():
        if program.name != "ccache":
            (bin_directory / program.name).symlink_to(program)
    assert "apt install ccache" in example.run_forge("build", PATH=bin_directory).stderr
    assert example.evaluate_expression("_C.add([1], [2], False)") == [3]

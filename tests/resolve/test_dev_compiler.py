from dataclasses import replace

import pytest
from fake_machine import get_finding_text
from support import create_fake_toolkit, write_file, write_script

from torchforge.presets.cmake_inputs import create_source_inputs
from torchforge.resolve.dev import apply_dev_settings
from torchforge.resolve.dev_compiler import get_clang_package_specs, should_install_clang


def create_fake_clang(machine, major, has_openmp=True):
    """Add a stub of Clang `major` to the PATH of `machine`."""
    prefix = machine.directory / f"llvm{major}"
    (machine.directory / "bin").mkdir(exist_ok=True)
    for name in ("clang++", "clang"):
        program = write_script(prefix / "bin" / name, f'echo "#define __clang_major__ {major}"')
        (machine.directory / f"bin/{name}-{major}").symlink_to(program)
    if has_openmp:
        write_file(prefix / "lib/libomp.so")


def replace_compilers(plan, compilers):
    return replace(plan, machine=replace(plan.machine, compilers=tuple(compilers)))


def replace_checkout_version(plan, version):
    return replace(plan, checkout=replace(plan.checkout, version_text=version))


def assert_keeps_gcc(plan, expected_reason):
    dev_plan = apply_dev_settings(plan)
    assert dev_plan.selection.compiler.family == "gcc"
    assert expected_reason in get_finding_text(dev_plan, "dev-compiler")


def test_uses_latest_complete_clang_with_gcc_libraries_for_cxx_only(machine):
    create_fake_toolkit(machine.usr_local / "cuda")
    for major in (14, 97, 98):
        create_fake_clang(machine, major)
    create_fake_clang(machine, 99, has_openmp=False)
    plan = apply_dev_settings(machine.create_plan("cu121-sm90-dev", CXXFLAGS="-DUSER_FLAG"))
    assert str(plan.selection.compiler) == "clang 98.0.0"
    assert plan.selection.cuda_host_compiler.family == "gcc"
    assert "clang 98.0.0 was chosen" in get_finding_text(plan, "dev-compiler")
    assert not should_install_clang(plan)
    inputs = create_source_inputs(plan)
    assert "--gcc-install-dir=/" in inputs.environment["CFLAGS"]
    assert inputs.environment["CXXFLAGS"] == f"{inputs.environment['CFLAGS']} -DUSER_FLAG"
    assert inputs.variables["OpenMP_libomp_LIBRARY"] == str(machine.directory / "llvm98/lib/libomp.so")


def test_preset_without_dev_suffix_keeps_gcc(machine):
    create_fake_clang(machine, 98)
    assert apply_dev_settings(machine.create_plan("cpu")).selection.compiler.family == "gcc"


def test_suggests_setup_when_clang_is_missing(machine):
    plan = machine.create_plan("cpu-dev")
    plan = replace_compilers(plan, [compiler for compiler in plan.machine.compilers if compiler.family == "gcc"])
    assert_keeps_gcc(plan, "forge setup --preset cpu-dev")
    assert should_install_clang(plan)


@pytest.mark.parametrize(
    ("preset", "variables", "expected_reason"),
    [
        ("cpu-dev", {"CXX": "g++"}, "CXX specifies it"),
        ("cpu-dev", {"CMAKE_CXX_FLAGS": "-w"}, "CMAKE_CXX_FLAGS"),
        ("cpu-dev-asan", {}, "sanitizer"),
    ],
)
def test_keeps_gcc_when_settings_exclude_clang(machine, preset, variables, expected_reason):
    create_fake_clang(machine, 98)
    plan = machine.create_plan(preset, **variables)
    assert_keeps_gcc(plan, expected_reason)
    assert not should_install_clang(plan)


def test_keeps_gcc_for_bundled_nccl(machine):
    create_fake_clang(machine, 98)
    plan = machine.create_plan("cpu-dev")
    plan = replace(plan, selection=replace(plan.selection, uses_bundled_nccl=True))
    assert_keeps_gcc(plan, "NCCL")
    assert not should_install_clang(plan)


@pytest.mark.parametrize(("version", "expected_major", "expects_setup"), [("2.6.0", 20, False), ("2.14.0a0", 23, True)])
def test_suggests_faster_clang_only_for_tested_checkouts(machine, version, expected_major, expects_setup):
    create_fake_clang(machine, 22)
    plan = replace_checkout_version(machine.create_plan("cpu-dev"), version)
    plan = replace_compilers(plan, [compiler for compiler in plan.machine.compilers if compiler.version[0] <= 22])
    assert get_clang_package_specs(plan)[0].startswith(f"clangxx {expected_major}.")
    assert should_install_clang(plan) == expects_setup
    assert ("forge setup" in get_finding_text(apply_dev_settings(plan), "dev-compiler")) == expects_setup


@pytest.fixture
def setup_clang_plan(machine):
    """A -dev plan whose only candidate is a Clang 20 from `forge setup`."""
    create_fake_clang(machine, 20)
    plan = machine.create_plan("cpu-dev")
    clang = next(compiler for compiler in plan.machine.compilers if compiler.version == (20, 0, 0))
    return replace_compilers(plan, [replace(clang, origin="forge setup")])


def test_does_not_upgrade_clang_from_setup(setup_clang_plan):
    assert not should_install_clang(replace_checkout_version(setup_clang_plan, "2.14.0"))


@pytest.mark.parametrize(("version", "expected_major"), [("2.6.0", 20), ("2.14.0", 23)])
def test_faster_clang_from_setup_is_used_only_for_tested_checkouts(setup_clang_plan, version, expected_major):
    (clang,) = setup_clang_plan.machine.compilers
    plan = replace_compilers(setup_clang_plan, [clang, replace(clang, version=(23, 1, 0))])
    assert apply_dev_settings(replace_checkout_version(plan, version)).selection.compiler.version[0] == expected_major

import os
import platform
from dataclasses import replace

import pytest
from doctor_fixture import get_kinds_and_severities
from support import create_shared_library, write_file, write_script

from torchforge.diagnose.checks.compilers import check_host_compiler, check_python_headers
from torchforge.diagnose.checks.try_compile import PROBES_DIRECTORY
from torchforge.presets.cmake_inputs import create_source_inputs

CPU_PRESET = ("--preset", "cpu")
# Identifies itself as Clang 19 and, like it, changes a template's mangled name unless it gets -fclang-abi-compat=17.
FAKE_CLANG_SCRIPT = """\
case "$*" in *abi-compat=17*) ;; *) rename=-Dconst_data_ptr=const_data_ptr_new;; esac
for argument; do shift; [ "$argument" = -fclang-abi-compat=17 ] || set -- "$@" "$argument"; done
exec {gcc} -D__clang_major__=19 $rename "$@"
"""


def compile_kernel_with_gcc(doctor):
    """Make the fake nvcc produce an object that calls the functions of `tensor.h`, compiled with $NVCC_ABI_FLAGS."""
    source = '#include "tensor.h"\nvoid f(Tensor& t) { t.const_data_ptr<float>(); t.print(nullptr); }\n'
    source_file = write_file(doctor.directory / "caller.cpp", source)
    command = f"g++ $NVCC_ABI_FLAGS -fPIC -I {PROBES_DIRECTORY} -c {source_file} -o kernel.o"
    doctor.wrap_nvcc(f'case "$*" in *kernel.cu*) exec {command};; esac')


def replace_python(plan, **fields):
    return replace(plan, machine=replace(plan.machine, python=replace(plan.machine.python, **fields)))


def test_reports_unknown_compiler_flag(doctor):
    finding = doctor.expect_single_finding("compiler-flag-unknown", "error", *CPU_PRESET, CXXFLAGS="-fno-such-thing")
    assert "-fno-such-thing" in finding["evidence"]


def test_probes_compile_with_werror(doctor):
    assert doctor.has_no_findings(*CPU_PRESET, CXXFLAGS="-Wall -Wextra -Wmissing-declarations -Werror")


def test_caches_only_successful_probe_until_compiler_changes(doctor):
    call_log = doctor.directory / "calls"
    compiler = write_script(doctor.directory / "bin/g++", f'echo "$@" >> {call_log}; exec g++ "$@"')
    variables = {"CXX": compiler, "CC": "gcc", "LDFLAGS": f"-L{doctor.directory} -lextra"}
    assert "-lextra" in doctor.expect_single_finding("compiler-broken", "error", *CPU_PRESET, **variables)["evidence"]
    create_shared_library(doctor.directory / "libextra.so")
    assert doctor.has_no_findings(*CPU_PRESET, **variables)
    call_log.write_text("")
    assert doctor.has_no_findings(*CPU_PRESET, **variables)
    assert call_log.read_text() == ""
    write_script(compiler, 'case "$*" in *atomics*) exit 1;; esac; exec g++ "$@"')
    doctor.expect_single_finding("compiler-broken", "error", *CPU_PRESET, **variables)


@pytest.mark.parametrize("name", ["SHARED_LINKER_FLAGS", "MODULE_LINKER_FLAGS", "EXE_LINKER_FLAGS_RELEASE"])
def test_probes_use_linker_flags_from_cmake_options(doctor, name):
    [finding] = doctor.get_findings(*CPU_PRESET, "-D", f"CMAKE_{name}=-lnosuch")
    assert finding["severity"] == "error"
    assert "nosuch" in finding["evidence"]


def test_reports_abi_mismatch_between_nvcc_and_cxx_compiler(doctor):
    compile_kernel_with_gcc(doctor)
    finding = doctor.expect_single_finding("mixed-compilers", "error", NVCC_ABI_FLAGS="-D_GLIBCXX_USE_CXX11_ABI=0")
    assert "print" in finding["evidence"]


def test_adds_abi_compat_flag_for_clang_unless_checkout_has_it(doctor):
    compile_kernel_with_gcc(doctor)
    variables = {
        "CC": write_script(doctor.directory / "bin/clang", FAKE_CLANG_SCRIPT.format(gcc="gcc")),
        "CXX": write_script(doctor.directory / "bin/clang++", FAKE_CLANG_SCRIPT.format(gcc="g++")),
        "CUDAHOSTCXX": "g++",
    }
    plan = doctor.create_plan(**variables)
    findings = [finding for finding in plan.findings if finding.kind != "disk-full"]
    assert get_kinds_and_severities(findings) == [("clang-abi-compat", "note")]
    assert create_source_inputs(plan).environment["CXXFLAGS"] == "-fclang-abi-compat=17"
    cuda_cmake = 'list(APPEND CUDA_NVCC_FLAGS "-Xcompiler=-fclang-abi-compat=17")'
    write_file(doctor.root / "cmake/public/cuda.cmake", cuda_cmake)
    assert doctor.has_no_findings(**variables)


def test_disables_outline_atomics_only_if_they_do_not_link(doctor, cross_compilers):
    cc, cxx = cross_compilers
    assert "outline" not in str(doctor.create_plan(CC=cc, CXX=cxx).settings.environment)
    # Without libgcc.a the helpers stay undefined in the shared library, and the program's copies are hidden symbols.
    script = f'case "$*" in *-shared*) set -- -nodefaultlibs "$@";; esac; exec {cxx} "$@"'
    broken_cxx = write_script(doctor.directory / "bin/g++", script)
    plan = doctor.create_plan(CC=cc, CXX=broken_cxx, CFLAGS="-O1", CMAKE_CXX_FLAGS="-O2")
    [finding] = (finding for finding in plan.findings if finding.kind == "aarch64-outline-atomics")
    assert finding.severity == "note"
    assert "hidden symbol" in finding.evidence
    cmake_inputs = create_source_inputs(plan)
    assert cmake_inputs.environment["CFLAGS"] == "-O1 -mno-outline-atomics"
    assert cmake_inputs.environment["CUDAFLAGS"] == "-Xcompiler=-mno-outline-atomics"
    assert cmake_inputs.variables["CMAKE_CXX_FLAGS"] == "-O2 -mno-outline-atomics"
    expected_kinds = [] if platform.machine() == "aarch64" else ["compiler-for-other-processor"]
    assert [finding.kind for finding in check_host_compiler(plan, os.environ)] == expected_kinds


def test_reports_old_libstdcxx_loaded_by_python(doctor):
    library_directory = doctor.directory / "old"
    version_script = write_file(library_directory / "versions", "GLIBCXX_3.4 { *; }; GLIBCXX_3.4.1 {};")
    create_shared_library(library_directory / "libstdc++.so.6", needs=[f"-Wl,--version-script={version_script}"])
    # Planning runs CMake, ninja and mold, which are C++ programs too and must not load this library.
    plan = doctor.create_plan(USE_CUDA=0)
    [finding] = check_host_compiler(plan, {**os.environ, "LD_LIBRARY_PATH": str(library_directory)})
    assert (finding.kind, finding.severity) == ("libstdcxx-too-old", "error")
    assert str(library_directory) in finding.cause
    assert list(check_host_compiler(plan, os.environ)) == []


def test_reports_failing_conda_linker(doctor):
    plan = replace_python(doctor.create_plan(USE_CUDA=0), base_prefix=doctor.directory)
    script = "echo \"unknown type [0x13] section '.relr.dyn'\"; exit 1"
    linker = write_script(doctor.directory / "compiler_compat/ld", script)
    assert [finding.kind for finding in check_host_compiler(plan, os.environ)] == ["conda-linker-too-old"]
    linker.rename(linker.with_name("ld.old"))
    assert list(check_host_compiler(plan, os.environ)) == []


def test_reports_missing_python_header(doctor):
    plan = replace_python(doctor.create_plan(USE_CUDA=0), include_dir=doctor.directory)
    assert [finding.kind for finding in check_python_headers(plan, os.environ)] == ["python-headers-missing"]
    write_file(doctor.directory / "Python.h")
    assert list(check_python_headers(plan, os.environ)) == []


def test_reports_too_new_host_compiler_once(doctor):
    write_file(doctor.copy_toolkit() / "include/crt/host_config.h", "#if __GNUC__ > 5\n#error too new\n#endif\n")
    doctor.expect_single_finding("host-compiler-too-new", "error", CXX="g++")


def test_diagnoses_nvcc_output_with_explain_rules(doctor):
    error = "/usr/include/c++/11/bits/std_function.h:435:145: error: parameter packs not expanded with '...':"
    doctor.wrap_nvcc(f'case "$*" in *kernel.cu*) echo "{error}"; exit 1;; esac')
    assert "std_function.h" in doctor.expect_single_finding("host-compiler-too-new", "error")["evidence"]


@pytest.mark.nvcc
def test_real_nvcc_probe_detects_glibc_conflict_and_broken_launcher(example, real_toolkit, tmp_path):
    toolkit_root, preset_base = real_toolkit

    def get_error_kinds(**variables):
        arguments = ("doctor", "--preset", f"{preset_base}-sm90", "--cuda", toolkit_root, "--cudnn", "off")
        findings = example.run_forge_json(*arguments, check=False, **variables)["findings"]
        return [finding["kind"] for finding in findings if finding["severity"] == "error"]

    assert get_error_kinds() == []
    # glibc 2.42 declares these functions, which conflicts with older toolkits.
    declarations = "".join(f'extern "C" double {name}(double) noexcept(true);\n' for name in ("rsqrt", "rcbrt"))
    write_file(tmp_path / "glibc/conflict/mathcalls.h", declarations)
    write_file(tmp_path / "glibc/cmath", '#include_next <cmath>\n#include "conflict/mathcalls.h"\n')
    assert get_error_kinds(CUDAFLAGS=f"-isystem {tmp_path}/glibc") == ["glibc-cuda-header-conflict"]
    script = 'case "$*" in *-rdc=true*) echo "no device code"; exit 1;; esac; exec "$@"'
    launcher = write_script(tmp_path / "cache", script)
    assert get_error_kinds(CMAKE_CUDA_COMPILER_LAUNCHER=launcher) == ["compiler-cache-breaks-nvcc"]

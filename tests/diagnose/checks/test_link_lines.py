"""The checks, workarounds and job order that apply once CMake has generated the build graph."""

import json
import os
import platform
from pathlib import Path

import pytest
from doctor_fixture import get_kinds_and_severities, get_library_source
from support import create_shared_library, run_command, write_file

from torchforge.diagnose.checks.link_lines import check_link_lines
from torchforge.diagnose.checks.workarounds import FBGEMM_FLAGS

# GCC 12 reports a false -Wmaybe-uninitialized in its own header for this code.
FALSE_WARNING_SOURCE = "#include <immintrin.h>\n__m512i widen(__m256i x) { return _mm512_cvtepu16_epi32(x); }\n"
NINJA_FILE = """\
build lib/libinternal.so: C_LINKER_test
build all: C_LINKER_test lib/libinternal.so
  LINK_LIBRARIES = {libraries}
build excluded_from_all: C_LINKER_test
  LINK_LIBRARIES = -lnowhere
"""


def check_libraries(plan, libraries):
    write_file(plan.build_dir / "build.ninja", NINJA_FILE.format(libraries=libraries))
    return check_link_lines(plan, os.environ)


def test_accepts_build_outputs_system_libraries_and_stubs(doctor):
    stub = create_shared_library(doctor.directory / "stubs/libcuda.so", soname="libcuda.so.1")
    libraries = f"-linternal -lm -ldl {stub} -Wl,-rpath,{doctor.directory}"
    assert check_libraries(doctor.create_plan(), libraries) == []


def test_reports_library_built_for_another_cuda(doctor):
    plan = doctor.create_plan()
    old_cublas = create_shared_library(doctor.directory / "old/libcublas.so.11", get_library_source("cublas"))
    addon = create_shared_library(doctor.directory / "my addon/libaddon.so", needs=[old_cublas])
    for libraries in (f'-Wl,--no-as-needed,"{addon}"', f'-L "{addon.parent}" -laddon'):
        [finding] = check_libraries(plan, libraries)
        assert (finding.kind, finding.severity) == ("library-for-other-cuda", "error")
        assert "libcublas.so.11" in finding.evidence


def test_reports_missing_library(doctor):
    plan = doctor.create_plan()
    assert get_kinds_and_severities(check_libraries(plan, "-lnosuch")) == [("link-library-missing", "error")]
    findings = check_libraries(plan, doctor.directory / "libremoved.so")
    assert get_kinds_and_severities(findings) == [("library-symlink-wrong", "error")]


def test_reports_library_with_undefined_symbol(doctor):
    source = "int puts(const char*), absent(void); int f(void) { return puts(0) + absent(); }"
    library = create_shared_library(doctor.directory / "incomplete/libincomplete.so", source)
    [finding] = check_libraries(doctor.create_plan(), library)
    assert (finding.kind, finding.severity) == ("link-library-unresolved", "warning")
    assert "absent" in finding.evidence


@pytest.mark.slow
def test_failing_build_stops_early_and_fbgemm_gets_its_flags(example):
    """The target `late` comes last in the graph, after the many files of the target `many`."""
    # forge reorders jobs only in a build of at least 200 objects.
    for index in range(200):
        write_file(example.root / f"many/file{index}.c", f"int value{index};\n")
    write_file(example.root / "many/CMakeLists.txt", "file(GLOB files *.c)\nadd_library(many STATIC ${files})\n")
    write_file(example.root / "late/failing.c", "#error deliberate_error\n")
    late_cmake = "add_library(late SHARED failing.c)\ntarget_link_libraries(late nosuch)\n"
    write_file(example.root / "late/CMakeLists.txt", late_cmake)
    write_file(example.root / "third_party/fbgemm/widen.cpp", FALSE_WARNING_SOURCE)
    is_gcc12_on_x86 = platform.machine() == "x86_64" and run_command("c++", "-dumpversion").stdout.startswith("12")
    fbgemm_cmake = ""
    fbgemm_sources = []
    if is_gcc12_on_x86:
        fbgemm_cmake = "add_library(fbgemm OBJECT widen.cpp)\n"
        fbgemm_cmake += "target_compile_options(fbgemm PRIVATE -Wall -Werror -mavx512f)\n"
        fbgemm_sources = ["widen.cpp"]
    write_file(example.root / "third_party/fbgemm/CMakeLists.txt", fbgemm_cmake)
    subdirectories = "".join(f"add_subdirectory({name})\n" for name in ("many", "third_party/fbgemm", "late"))
    example.replace_text("CMakeLists.txt", "add_subdirectory(aten)\n", f"{subdirectories}add_subdirectory(aten)\n")

    # The missing library fails the configure step.
    options = ("-D", f"FORGE_FOLDER_FLAGS=third_party/fbgemm={FBGEMM_FLAGS}", "-D", "USE_CCACHE=0")
    assert "[link-library-missing]" in example.expect_failure("configure", "--preset", "cpu", *options)
    assert "[link-library-missing]" in example.run_forge("doctor", check=False).stdout

    # The compile error stops the build before the bulk of the other target is compiled.
    example.replace_text("late/CMakeLists.txt", "nosuch", "m")
    assert "deliberate_error" in example.expect_failure("build", "-j", "1")
    build_dir = example.root / "build/cpu"
    assert len(list(build_dir.glob("many/**/*.o"))) <= 1

    compile_commands = json.loads((build_dir / "compile_commands.json").read_text())
    flagged_entries = [entry for entry in compile_commands if "-Wno-error=uninitialized" in entry["command"]]
    assert [Path(entry["file"]).name for entry in flagged_entries] == fbgemm_sources
    if is_gcc12_on_x86:
        example.run_forge("build", "--compile-only", "third_party/fbgemm/widen.cpp")

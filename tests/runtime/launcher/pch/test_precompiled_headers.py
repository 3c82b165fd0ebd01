"""The launcher's automatic precompiled headers."""

import os
import shutil

import pytest
from compiling import CACHE_HIT, DEPFILE_OPTIONS, WITH_PCH, WITHOUT_PCH, LauncherProject
from support import write_file, write_script

pytestmark = pytest.mark.slow
# Only a large header is worth precompiling.
PADDING = f"// {'-' * 100}\n" * 10_000
TENSOR_HEADER = """#pragma once
#include <lib/inner.h>
#include <lib/options.h>
#if __has_include(<optional.h>)
#include <optional.h>
#endif
#ifndef SCALE
#define SCALE 1
#endif
#define DECLARE(value_type) value_type declared;
#if HAS_OPTION
#define CHOICE 7
#else
#define CHOICE 8
#endif
#ifdef _WIN32
#define WINDOWS_ONLY
#endif
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-compare"
template <class T> bool below(T left, unsigned right) { return left < right; }
#pragma GCC diagnostic pop
inline int value() { return SCALE * INNER * below(0, 1); }
"""
PROGRAM = "#include <lib/tensor.h>\nint main() { return value(); }\n"
PROGRAM_RETURNING_EXTRA = PROGRAM.replace("value()", "extra")
INNER_MACRO_TEST = "#ifdef INNER\nconst int extra = 10;\n#else\nconst int extra = 20;\n#endif\n"
SIGN_COMPARISON = "bool f(int a, unsigned b) { return a < b; }\n"
# How the successive compiles of new sources with the same headers run, up to the first one that uses a PCH.
WARM_UP_MODES = {"g++": [WITHOUT_PCH, WITHOUT_PCH, WITHOUT_PCH, WITH_PCH], "clang++": [WITHOUT_PCH, WITH_PCH]}


def create_project(root, cache_directory, compiler):
    project = LauncherProject(root, cache_directory, compiler, precompile=True)
    project.flags += ["-Wall", "-Wsign-compare"]
    project.write_header("lib/tensor.h", TENSOR_HEADER + PADDING)
    project.write_header("lib/options.h", "#pragma once\n#define HAS_OPTION OPTION\n")
    project.write_header("lib/inner.h", "#pragma once\n#define INNER 2\n")
    return project


def create_project_with_pch(directory, compiler):
    project = create_project(directory / "a tree #1", directory / "cache", compiler)
    for expected_mode in WARM_UP_MODES[compiler]:
        project.compile_source(PROGRAM)
        assert project.compile_mode == expected_mode
    return project


def run_until_warm(project, program):
    """Run `program` as often as the compiler needs to create a PCH, and return each result."""
    return [project.run_program(program) for _ in WARM_UP_MODES[project.compiler.name]]


def get_last_pch_options(project):
    return project.compiler_calls[-1].partition(" -include")[2].split()[:2]


@pytest.fixture(params=WARM_UP_MODES)
def project(tmp_path, request):
    """A project with a PCH for PROGRAM."""
    return create_project_with_pch(tmp_path, request.param)


@pytest.fixture(scope="module", params=WARM_UP_MODES)
def shared_project(tmp_path_factory, request):
    """As `project`, for the tests that modify no header and no file of the launcher."""
    project = create_project_with_pch(tmp_path_factory.mktemp("pch"), request.param)
    project.write_header("settings.h", "#define SCALE 4\n")
    project.write_header("lib/windows.h", "#ifdef _WIN32\n#define left right\n#endif\n")
    project.write_header("wrapper.h", "#include <lib/tensor.h>\n")
    project.write_header("test_without_include.h", INNER_MACRO_TEST)
    project.write_header("test_after_include.h", f"#include <lib/inner.h>\n{INNER_MACRO_TEST}")
    return project


def test_cached_object_depends_on_real_headers_and_not_on_pch(shared_project, tmp_path):
    assert shared_project.run_program(PROGRAM) == (2, WITH_PCH)
    depfile_text = (shared_project.build_dir / "a.d").read_text()
    assert "/a\\ tree\\ \\#1/include/lib/inner.h" in depfile_text
    assert "precompiled" not in depfile_text

    other_project = create_project(tmp_path / "other", shared_project.cache_directory, shared_project.compiler.name)
    other_project.source_number = shared_project.source_number
    assert other_project.run_program(PROGRAM, new_source=False) == (2, CACHE_HIT)
    assert f" {other_project.root}/include/lib/inner.h" in (other_project.build_dir / "a.d").read_text()
    assert not list(other_project.build_dir.rglob("*.gch"))


@pytest.mark.parametrize(
    ("program", "expected_status"),
    [
        pytest.param(f"#define SCALE 3\n{PROGRAM}", 6, id="source defines a tested macro"),
        pytest.param(f"#include <settings.h>\n{PROGRAM}", 8, id="header defines a tested macro"),
        pytest.param(f"#include <lib/inner.h>\n#undef INNER\nconst int INNER = 6;\n{PROGRAM}", 6, id="undefined macro"),
        pytest.param(f"#define OPTION 1\n{PROGRAM.replace('value()', 'CHOICE')}", 7, id="macro in a tested macro"),
        pytest.param(f"#pragma pack(1)\n{PROGRAM}", 2, id="pragma"),
        pytest.param(f"#include <test_without_include.h>\n{PROGRAM_RETURNING_EXTRA}", 20, id="test before definition"),
    ],
)
def test_pch_is_not_used_if_include_order_matters(shared_project, program, expected_status):
    assert shared_project.run_program(program) == (expected_status, WITHOUT_PCH)


@pytest.mark.parametrize(
    ("program", "expected_status"),
    [
        pytest.param(f"#define UNRELATED\n{PROGRAM}#undef SCALE\n", 2, id="unrelated macro"),
        pytest.param(f"#include <lib/windows.h>\n{PROGRAM}", 2, id="inactive conflicting definition"),
        pytest.param(f"#undef left\n{PROGRAM}", 2, id="undef of a name that is not a macro"),
        pytest.param(f"#define value_type(x) x\n{PROGRAM}", 2, id="name of a macro's parameter"),
        pytest.param(f"#define left(x) x\n#undef left\n{PROGRAM}", 2, id="temporary macro"),
        pytest.param(f"#include <test_after_include.h>\n{PROGRAM_RETURNING_EXTRA}", 10, id="test after definition"),
        pytest.param(f"#ifdef WINDOWS_ONLY\n#endif\n{PROGRAM}", 2, id="test of an inactive definition"),
    ],
)
def test_pch_is_used_if_include_order_does_not_matter(shared_project, program, expected_status):
    assert shared_project.run_program(program) == (expected_status, WITH_PCH)


def test_pch_is_not_tried_for_header_included_in_namespace(shared_project):
    program = "namespace inner {\n#include <wrapper.h>\n}\nint value() { return 9; }\nint main() { return value(); }\n"
    assert shared_project.run_program(program) == (9, WITHOUT_PCH)
    assert not any("-include" in call for call in shared_project.compiler_calls)


def test_pch_is_used_with_argument_order_of_recent_ccache(shared_project):
    assert shared_project.run_program(PROGRAM, output_options=(*DEPFILE_OPTIONS, "-c", "-o", "a.o")) == (2, WITH_PCH)


def test_pch_is_not_used_without_depfile(shared_project):
    assert shared_project.run_program(PROGRAM, output_options=("-o", "a.o", "-c")) == (2, WITHOUT_PCH)


def test_missing_include_is_an_error(shared_project):
    assert "declared" in shared_project.compile_source("int main() { return value(); }\n", check=False).stderr


def test_compile_error_is_printed_once(shared_project):
    assert shared_project.compile_source(f"{PROGRAM}int broken = ;\n", check=False).stderr.count("error:") == 1


def test_warning_in_source_is_printed(shared_project):
    assert "-Wsign-compare" in shared_project.compile_source(PROGRAM + SIGN_COMPARISON).stderr


def test_edited_header_is_precompiled_again_only_after_edits_stop(project):
    inner_header = project.root / "include/lib/inner.h"
    original_status = inner_header.stat()
    for value in range(5, 9):
        project.write_header("lib/inner.h", f"#pragma once\n#define INNER {value}\n")
        assert project.run_program(PROGRAM, new_source=False) == (value, WITHOUT_PCH)
        assert not any("c++-header" in call for call in project.compiler_calls)

    # The last edit restores the size and the modification time that the first PCH recorded.
    project.write_header("lib/inner.h", "#pragma once\n#define INNER 3\n")
    os.utime(inner_header, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    project.write_header("unrelated.h", "")
    assert run_until_warm(project, PROGRAM) == [(3, mode) for mode in WARM_UP_MODES[project.compiler.name]]


def test_new_probed_or_shadowing_header_takes_effect(project):
    project.write_header("optional.h", "#define SCALE 5\n")
    assert project.run_program(PROGRAM) == (10, WITHOUT_PCH)
    project.write_header("lib/inner.h", "#define INNER 7\n", directory="first")
    assert project.run_program(PROGRAM).exit_status == 35


def test_corrupt_pch_files_do_not_fail_compile(project):
    for pattern in ("*.gch", "*.macros", "*.request", "*.record"):
        for file in project.build_dir.rglob(pattern):
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        assert project.run_program(PROGRAM).exit_status == 2
    shutil.rmtree(project.build_dir / "forge")
    write_file(project.build_dir / "forge")
    assert project.run_program(PROGRAM) == (2, WITHOUT_PCH)


def test_user_prefix_command_replaces_pch(shared_project, tmp_path, monkeypatch):
    marker = tmp_path / "prefix-command-ran"
    prefix_command = write_script(tmp_path / "distcc", f'touch {marker}; exec "$@"')
    write_file(tmp_path / "cache/ccache.conf", f"prefix_command = {prefix_command}\n")
    monkeypatch.setitem(shared_project.settings, "CCACHE_DIR", tmp_path / "cache")
    assert shared_project.run_program(PROGRAM) == (2, WITHOUT_PCH)
    assert marker.exists()


def test_source_uses_largest_pch_whose_headers_it_includes(project):
    project.write_header(
        "lib/more.h", f"#pragma once\n#include <lib/tensor.h>\ninline int more() {{ return 9; }}\n{PADDING}"
    )
    smaller_pch_options = get_last_pch_options(project)
    larger_program = "#include <lib/more.h>\nint main() { return value() + more(); }\n"
    assert set(run_until_warm(project, larger_program)) == {(11, WITH_PCH)}
    assert get_last_pch_options(project) != smaller_pch_options

    # The larger PCH must not provide a declaration whose header the source does not include.
    assert "more" in project.compile_source(PROGRAM.replace("value", "more"), check=False).stderr
    (project.root / "include/lib/more.h").unlink()
    assert project.run_program(PROGRAM) == (2, WITH_PCH)


def test_parent_macro_survives_declaration_in_chained_pch(project):
    project.write_header("lib/low.h", f"#pragma once\n#define twice(x) (2 * x)\n{PADDING}")
    project.write_header(
        "lib/high.h", f"#pragma once\n#include <lib/low.h>\ninline int (twice)(int) {{ return 0; }}\n{PADDING}"
    )
    for header in ("low", "high"):
        results = run_until_warm(project, f"#include <lib/{header}.h>\nint main() {{ return twice(4); }}")
        assert results[-1] == (8, WITH_PCH)


def test_clang_shares_pch_between_flags_that_do_not_affect_code(tmp_path):
    project = create_project(tmp_path / "tree", tmp_path / "cache", "clang++")
    common_flags = project.flags
    project.flags = [*common_flags, "-DTORCH_ASSERT_NO_OPERATORS"]
    assert [result.compile_mode for result in run_until_warm(project, PROGRAM)] == WARM_UP_MODES["clang++"]

    # The flags of this compile apply, and not those that created the PCH.
    project.flags = [*common_flags, "-Wno-sign-compare", "-Werror=missing-prototypes", "-mllvm", "-openmp-opt-disable"]
    assert project.run_program(f"{PROGRAM}#ifdef TORCH_ASSERT_NO_OPERATORS\n#error\n#endif\n") == (2, WITH_PCH)
    assert not project.compile_source(f"{PROGRAM}inline {SIGN_COMPARISON}").stderr
    assert "no previous prototype" in project.compile_source(f"{PROGRAM}void f() {{}}\n", check=False).stderr

    project.flags = [*common_flags, "-Wp,-DSCALE=3"]
    assert project.run_program(PROGRAM) == (6, WITHOUT_PCH)


def test_clang_chain_has_at_most_five_pchs(tmp_path):
    project = create_project(tmp_path / "tree", tmp_path / "cache", "clang++")
    previous_include = ""
    for depth in range(8):
        declaration = f"namespace n {{ const int v{depth} = {depth}; }}\n"
        project.write_header(f"lib/h{depth}.h", f"#pragma once\n{previous_include}{declaration}{PADDING}")
        previous_include = f"#include <lib/h{depth}.h>\n"
        results = run_until_warm(project, f"{previous_include}int main() {{ return n::v{depth}; }}")
        assert results[-1] == (depth, WITH_PCH)
    # The name of a PCH starts with its zero-based depth.
    pch_files = list(project.build_dir.rglob("*.gch"))
    assert max(file.name[0] for file in pch_files) == "4"
    assert any("<lib/h6.h>" in file.with_suffix("").read_text() for file in pch_files)


def test_header_before_pch_calls_same_overload_as_in_plain_compile(project):
    project.write_header("lib/large.h", f"#pragma once\ninline int rank(long) {{ return 2; }}\n{PADDING}")
    project.write_header("lib/early.h", "#pragma once\nint rank(double);\nstatic int early() { return rank(1L); }\n")
    assert run_until_warm(project, "#include <lib/large.h>\nint main() { return rank(1L); }\n")[-1] == (2, WITH_PCH)
    program = "#include <lib/early.h>\n#include <lib/large.h>\nint rank(double) { return 1; }\n"
    results = run_until_warm(project, f"{program}int main() {{ return early(); }}\n")
    assert {result.exit_status for result in results} == {1}
    if project.compiler.name == "clang++":
        # The second compile has created a PCH with the headers in this source's order.
        assert results[-1].compile_mode == WITH_PCH


def test_checkouts_share_pch_for_equal_headers(tmp_path):
    first, second = (create_project(tmp_path / name, tmp_path / name / "cache", "clang++") for name in ("a #1", "b"))
    # The compiler's path is part of a PCH's key.
    second.compiler = first.compiler = shutil.move(first.compiler, tmp_path / "clang++")
    for project in (first, second):
        project.settings["FORGE_PRECOMPILE_DIR"] = tmp_path / "shared"
        project.flags.append("-g")
    assert run_until_warm(first, PROGRAM)[-1] == (2, WITH_PCH)
    shutil.rmtree(first.root)

    assert second.run_program(PROGRAM) == (2, WITH_PCH)
    assert not any("c++-header" in call for call in second.compiler_calls)
    assert b"/proc/self" not in (second.build_dir / "a.o").read_bytes()
    assert f" {second.root}/include/lib/inner.h" in (second.build_dir / "a.d").read_text()
    second.write_header("lib/inner.h", "#pragma once\n#define INNER 3\n")
    assert second.run_program(PROGRAM) == (3, WITHOUT_PCH)
    second.write_header("lib/inner.h", "#pragma once\n#define INNER 2\n")
    assert second.run_program(PROGRAM) == (2, WITH_PCH)
    second.write_header("optional.h", "#define SCALE 4\n")
    assert second.run_program(PROGRAM).exit_status == 8

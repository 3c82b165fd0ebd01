"""Each kind of change that ninja alone would miss. Most builds use `cmake --build`, which works without forge."""

import os
import shutil

import pytest
from shared_build import ADD_KERNEL, OLD_TIMESTAMPS, create_shared_build_fixtures, parse_build_steps
from support import run_command, write_file, write_script

from torchforge.runtime.incremental.build import get_stale_reason

pytestmark = pytest.mark.slow
BIAS_HEADER = "extra/Bias.h"
SHADOWING_HEADER = "aten/src/extra/Bias.h"
OPTIONAL_HEADER = "extra/More.h"
GENERATOR = "tinytorchgen/gen.py"
FUTURE_TIMES = (4 * 10**9, 4 * 10**9)


def add_terms_to_kernel(project):
    """Make `add` return 1 + 2 plus four terms, all initially 0, and return the flags for `forge configure`.

    The terms come from a header, an optional header, a module that the generator imports, and the compiler.
    """
    write_file(project.root / BIAS_HEADER, "#define BIAS 0\n")
    write_file(project.root / "tools/term.py", "TERM = 0\n")
    optional_include = (
        f"#if __has_include(<{OPTIONAL_HEADER}>)\n#include <{OPTIONAL_HEADER}>\n#else\n#define MORE 0\n#endif\n"
    )
    project.replace_text(ADD_KERNEL, "static void", f"#include <{BIAS_HEADER}>\n{optional_include}static void")
    project.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + BIAS + MORE + GENERATED + TOOL")
    project.replace_text(GENERATOR, "\ndeclarations,", "\nfrom tools.term import TERM\n\ndeclarations,")
    project.replace_text(GENERATOR, '    f"#define FORALL', '    f"#define GENERATED {TERM}\\n"\n    f"#define FORALL')
    compiler = write_script(project.root / "compilers/inner", 'exec g++ -DTOOL=0 "$@"')
    hook = project.root / "after-compile"
    wrapper = write_script(
        project.root / "compilers/g++", f'{compiler} "$@" || exit\n[ ! -e {hook} ] || sh {hook} "$@"'
    )
    return "-D", f"CXX={wrapper}", "-D", f"CC={shutil.which('gcc')}"


first_build, tree = create_shared_build_fixtures(prepare=add_terms_to_kernel)


def write_old_file(path, text):
    """Write `path` with an mtime that is older than every build output."""
    os.utime(write_file(path, text), OLD_TIMESTAMPS)
    return path


def run_ninja_directly(project):
    run_command(project.root / ".forge/bin/ninja", "-C", project.root / "build/cpu")


def test_rebuilds_after_edit_that_keeps_size_and_mtime(tree):
    header = tree.root / BIAS_HEADER
    original_status = header.stat()
    os.utime(write_file(header, "#define BIAS 1\n"), ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert get_stale_reason(f"{tree.root}/build/cpu") == f"{header} changed"
    assert list(tree.run_forge_json("why")["causes"]) == [f"{BIAS_HEADER} changed"]
    tree.build_with_cmake()
    assert tree.compute_sum() == 4
    assert tree.build_with_cmake() == []
    assert get_stale_reason(f"{tree.root}/build/cpu") == ""


def test_rebuilds_after_header_directory_is_replaced(tree):
    write_old_file(tree.root / "extra.bak/Bias.h", "#define BIAS 2\n")
    write_old_file(tree.root / "other/Bias.h", "#define BIAS 3\n")
    shutil.rmtree(tree.root / "extra")
    (tree.root / "extra").symlink_to("other")
    tree.build_with_cmake()
    assert tree.compute_sum() == 6
    (tree.root / "extra").unlink()
    (tree.root / "extra.bak").rename(tree.root / "extra")
    run_ninja_directly(tree)
    assert tree.compute_sum() == 5


def test_new_hard_link_or_mode_rebuilds_nothing(tree, tmp_path):
    os.link(tree.root / BIAS_HEADER, tmp_path / "link")
    (tree.root / ADD_KERNEL).chmod(0o600)
    assert tree.build_with_cmake() == []


def test_rebuilds_after_header_is_saved_during_compile(tree):
    header = write_file(tree.root / BIAS_HEADER, "#define BIAS 4\n")
    hook = tree.root / "after-compile"
    write_file(hook, f"rm {hook}; echo '#define BIAS 6' >{header}; touch -t 200101010000 {header}")
    tree.build_with_cmake(CCACHE_DISABLE=1)
    assert tree.compute_sum() == 7
    tree.build_with_cmake()
    assert tree.compute_sum() == 9


def test_future_mtimes_cause_only_one_rebuild(tree):
    os.utime(write_file(tree.root / BIAS_HEADER, "#define BIAS 7\n"), FUTURE_TIMES)
    os.utime(tree.root / "CMakeLists.txt", FUTURE_TIMES)
    tree.build_with_cmake()
    assert tree.compute_sum() == 10
    assert tree.build_with_cmake() == []


def test_recompiles_for_shadowing_header_and_has_include(tree):
    write_old_file(tree.root / SHADOWING_HEADER, "#define BIAS 10\n")
    compile_steps = [step for step in tree.build_with_cmake() if step.startswith("Building")]
    assert len(compile_steps) == 1
    assert tree.compute_sum() == 13
    write_old_file(tree.root / OPTIONAL_HEADER, "#define MORE 5\n")
    tree.build_with_cmake()
    assert tree.compute_sum() == 18


def test_new_directory_without_the_probed_header_rebuilds_nothing(tree):
    write_old_file(tree.root / "aten/src/extra/Unrelated.h", "#define UNRELATED 1\n")
    assert [step for step in tree.build_with_cmake() if step.startswith("Building")] == []
    write_old_file(tree.root / "aten/src" / OPTIONAL_HEADER, "#define MORE 5\n")
    tree.build_with_cmake()
    assert tree.compute_sum() == 8


def test_detects_new_headers_after_direct_ninja_run(tree):
    """No check runs at the end of such a build, so the next build has to determine when each header appeared."""
    shadowing_header = write_old_file(tree.root / SHADOWING_HEADER, "#define BIAS 20\n")
    tree.build_with_cmake()
    # The generator removes the header after the checks have run, and before the kernel is compiled.
    removal = f"import os; os.system('rm -f {shadowing_header}')"
    tree.replace_text(GENERATOR, "\ndeclarations,", f"\n{removal}\n\ndeclarations,")
    tree.replace_text(ADD_KERNEL, "+ BIAS", "+ 0 + BIAS")
    run_ninja_directly(tree)
    assert tree.compute_sum() == 3
    write_old_file(shadowing_header, "#define BIAS 20\n")
    run_ninja_directly(tree)
    assert tree.compute_sum() == 23
    write_old_file(tree.root / OPTIONAL_HEADER, "#define MORE 100\n")
    tree.build_with_cmake()
    assert tree.compute_sum() == 123


def test_cache_hit_invalidated_by_shadowing_header_counts_as_miss(tree):
    write_old_file(tree.root / SHADOWING_HEADER, "#define BIAS 11\n")
    assert "1 object, 0 from the cache" in tree.run_forge("build").stdout
    assert tree.compute_sum() == 14


def test_reruns_generators_after_their_scripts_change(tree):
    write_file(tree.root / "tools/term.py", "TERM = 20\n")
    tree.replace_text("tools/generate_version.py", "cuda = {cuda!r}", "cuda = 'edited'")
    tree.build_with_cmake()
    assert tree.compute_sum() == 23
    assert tree.evaluate_expression("tinytorch.version.cuda") == "edited"


def test_reruns_generator_after_undeclared_input_changes(tree):
    write_file(
        tree.root / "tools/term.py",
        "import glob, importlib\n"
        "TERM = importlib.import_module('tools.' + 'dynamic').TERM\n"
        "TERM += sum(int(open(name).read()) for name in glob.glob('terms/*'))\n",
    )
    write_file(tree.root / "tools/dynamic.py", "TERM = 0")
    write_file(tree.root / "terms/a", "0")
    tree.build_with_cmake()
    assert not get_stale_reason(f"{tree.root}/build/cpu")
    edits = [("terms/a", "10", 13), ("terms/b", "100", 113), ("tools/dynamic.py", "TERM = 5", 118)]
    for name, text, expected_sum in edits:
        write_old_file(tree.root / name, text)
        tree.build_with_cmake()
        assert tree.compute_sum() == expected_sum


def test_reconfigures_after_globbed_input_of_generated_listfile_is_removed(tree):
    listfile = "${CMAKE_BINARY_DIR}/generated.cmake"
    rules = (
        "file(GLOB parts ${CMAKE_SOURCE_DIR}/parts/*)\n"
        f"file(TOUCH {listfile})\n"
        f"include({listfile})\n"
        f"add_custom_command(OUTPUT {listfile} COMMAND true DEPENDS ${{parts}} COMMENT Making)\n"
        f"add_custom_target(generated_listfile ALL DEPENDS {listfile})"
    )
    tree.replace_text("CMakeLists.txt", "enable_testing()", rules)
    removed_part = write_file(tree.root / "parts/a")
    write_file(tree.root / "parts/b")
    tree.build_with_cmake()
    removed_part.unlink()
    assert "parts/a was added or removed" in tree.run_forge("build", "--dry-run").stdout
    assert "Making" in tree.build_with_cmake()


def test_option_default_in_older_listfile_applies_unless_set_manually(tree):
    listfile = tree.root / "CMakeLists.txt"
    write_old_file(listfile, listfile.read_text().replace('one size" ON', 'one size" OFF'))
    tree.run_cmake("--preset", "cpu")
    tree.build_with_cmake()
    assert not tree.has_bounds_checks()
    tree.run_cmake("-DUSE_BOUNDS_CHECKS=ON", "build/cpu")
    tree.build_with_cmake()
    assert tree.has_bounds_checks()
    # forge restores the preset's configuration.
    tree.run_forge("build")
    assert not tree.has_bounds_checks()
    assert parse_build_steps(tree.run_forge("build")) == []


def test_regenerates_outputs_modified_outside_build(tree):
    tree.replace_text("aten/src/ATen/Config.h", "USE_BOUNDS_CHECKS 1", "USE_BOUNDS_CHECKS 0")
    tree.build_with_cmake()
    assert tree.has_bounds_checks()

    package = tree.root / "tinytorch"
    library = package / "lib/libtinytorch_cpu.so"
    removed_header = package / "include/ATen/Context.h"
    outputs = [library, removed_header, package / "include/ATen/Apply.h", package / "version.py"]
    expected_contents = [path.read_bytes() for path in outputs]
    for path in outputs:
        path.write_text("overwritten")
    removed_header.unlink()
    assert "tinytorch/version.py was changed outside the build" in tree.run_forge("why").stdout
    tree.build_with_cmake()
    assert [path.read_bytes() for path in outputs] == expected_contents
    assert library.samefile(tree.root / "build/cpu/lib" / library.name)


def test_recovers_from_truncated_internal_files(tree):
    patterns = (
        "build/cpu/forge/**/*",
        "build/cpu/**/*.ninja",
        "build/cpu/.ninja_*",
        "build/cpu/.cmake/api/v1/reply/*",
        ".forge/*/**/*",
        ".forge/published.json",
    )
    for pattern in patterns:
        for path in filter(os.path.isfile, tree.root.glob(pattern)):
            os.truncate(path, min(20, path.stat().st_size))
    write_old_file(tree.root / BIAS_HEADER, "#define BIAS 8\n")
    tree.run_forge("build")
    assert tree.compute_sum() == 11
    os.truncate(tree.root / "build/cpu/CMakeFiles/rules.ninja", 900)
    assert "rules.ninja was changed" in tree.build_with_cmake()[0]


def test_rebuilds_after_compiler_behind_wrapper_is_replaced(tree):
    write_old_file(tree.root / "compilers/inner", '#!/bin/sh\nexec g++ -DTOOL=9 "$@"\n')
    tree.build_with_cmake()
    assert tree.compute_sum() == 12

"""The launcher recompiles a ccache hit if the compiler would now find another header."""

import pytest
from compiling import CACHE_HIT, WITHOUT_PCH, LauncherProject
from support import write_file

pytestmark = pytest.mark.slow
OUTER_HEADER = """#include <a/angled.h>
#include "quoted.h"
#include <errno.h>
#if __has_include(<extra.h>)
#include <extra.h>
#else
#define EXTRA 0
#endif
#if __has_include(<probed.h>)
#undef EXTRA
#define EXTRA 90
#endif
"""


def test_new_header_invalidates_hit_only_if_compiler_finds_it(tmp_path):
    project = LauncherProject(tmp_path / "a tree", tmp_path / "cache")
    project.write_header("lib/outer.h", OUTER_HEADER)
    project.write_header("a/angled.h", "#define ANGLED 1\n")
    project.write_header("quoted.h", "#define QUOTED 2\n")
    program = "#include <lib/outer.h>\nint main() { return ANGLED + QUOTED + EXTRA + EPERM; }\n"
    assert project.run_program(program) == (4, WITHOUT_PCH)
    for directory, name, text, expected_status in (
        ("first", "a/angled.h", "#define ANGLED 10", 13),
        ("include", "lib/quoted.h", "#define QUOTED 20", 31),
        ("first", "errno.h", "#define EPERM 40", 70),
        ("include", "extra.h", "#define EXTRA 80", 150),
        ("include", "probed.h", "", 160),
    ):
        project.write_header(name, text, directory)
        assert project.run_program(program, new_source=False) == (expected_status, WITHOUT_PCH)
        assert project.run_program(program, new_source=False) == (expected_status, CACHE_HIT)
    (project.root / "include/probed.h").unlink()
    project.write_header("quoted.h", "#error lib/quoted.h shadows this header", "first")
    assert project.run_program(program, new_source=False) == (150, CACHE_HIT)


def test_header_in_another_installation_invalidates_hit(tmp_path):
    write_file(tmp_path / "fallback/offset.h", "#define OFFSET 10\n")
    write_file(tmp_path / "first/include/unrelated.h")
    write_file(tmp_path / "second/include/offset.h", "#define OFFSET 20\n")
    project = LauncherProject(tmp_path / "checkout", tmp_path / "cache")
    program = "#include <offset.h>\nint main() { return OFFSET; }"
    for name, expected in (("first", (10, WITHOUT_PCH)), ("second", (20, WITHOUT_PCH)), ("first", (10, CACHE_HIT))):
        project.settings["FORGE_ROOT_prefix0"] = tmp_path / name
        flags = ["-isystem", tmp_path / name / "include", "-isystem", tmp_path / "fallback"]
        assert project.run_program(program, *flags, new_source=False) == expected


@pytest.mark.parametrize("directory", ["first", "include/sub"], ids=["earlier include directory", "includer directory"])
def test_edit_of_shadowing_copy_takes_effect(tmp_path, directory):
    project = LauncherProject(tmp_path / "checkout", tmp_path / "cache")
    program = "#include <sub/user.h>\n"
    project.write_header("sub/user.h", '#include "offset.h"\nint main() { return OFFSET; }\n')
    project.write_header("offset.h", "#define OFFSET 10\n")
    assert project.run_program(program, new_source=False) == (10, WITHOUT_PCH)
    for offset, expected_mode in ((10, WITHOUT_PCH), (20, WITHOUT_PCH), (20, CACHE_HIT)):
        project.write_header("offset.h", f"#define OFFSET {offset}\n", directory)
        assert project.run_program(program, new_source=False) == (offset, expected_mode)
        assert "checksum" not in (project.build_dir / "a.d").read_text()

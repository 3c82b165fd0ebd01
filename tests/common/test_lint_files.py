"""The files that forge puts into `build/` for lintrunner."""

import pytest
from support import write_file

from torchforge.common.lint_files import LINT_DATABASE_NAME, LINT_HEADERS, remove_lint_files, write_lint_files

HEADER = f"build/{LINT_HEADERS[-1]}"
DATABASE = "build/compile_commands.json"


def write_files_for_preset(root, preset):
    write_file(root / "build" / preset / LINT_DATABASE_NAME, preset)
    header = write_file(root / "wheel.h", f"#define PRESET {preset}\n")
    write_lint_files(root, root / "build" / preset, {LINT_HEADERS[-1]: header})


def test_files_follow_the_preset_and_are_removed_with_their_directories(tmp_path):
    write_files_for_preset(tmp_path, "wheel")
    write_files_for_preset(tmp_path, "wheel-dev")
    remove_lint_files(tmp_path, kept_build_dir=tmp_path / "build/wheel-dev")
    assert (tmp_path / DATABASE).read_text() == "wheel-dev"
    assert (tmp_path / HEADER).read_text().endswith("#define PRESET wheel-dev\n")
    remove_lint_files(tmp_path, kept_build_dir=tmp_path / "build/cpu")
    assert sorted(path.name for path in (tmp_path / "build").iterdir()) == ["wheel", "wheel-dev"]


@pytest.mark.parametrize("path", [HEADER, DATABASE])
def test_file_of_another_origin_is_preserved(tmp_path, path):
    file = write_file(tmp_path / path, "user")
    write_files_for_preset(tmp_path, "wheel")
    remove_lint_files(tmp_path)
    assert file.read_text() == "user"


def test_build_directory_of_pip_is_not_modified(tmp_path):
    write_file(tmp_path / "build/CMakeCache.txt")
    write_files_for_preset(tmp_path, "wheel")
    assert sorted(path.name for path in (tmp_path / "build").iterdir()) == ["CMakeCache.txt", "wheel"]

import pytest
from support import run_command, write_file

from torchforge.common.directories import PACKAGE_DIRECTORY
from torchforge.presets.support_files import copy_support_files, list_overlay_engine_files

PACKAGE_COPY = ".forge/python/torchforge"


def list_entries(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def test_returns_originals_and_their_identical_copies(tmp_path):
    files = copy_support_files(tmp_path)
    original = PACKAGE_DIRECTORY / "runtime/run.py"
    copy = tmp_path / PACKAGE_COPY / "runtime/run.py"
    assert {original, copy, tmp_path / ".forge/cmake/Forge.cmake"} <= set(files)
    assert copy.read_bytes() == original.read_bytes()


def test_obsolete_copies_are_removed_with_their_bytecode_and_directories(tmp_path):
    upgraded_root = tmp_path / "upgraded"
    for name in ("obsolete.py", "__pycache__/obsolete.cpython-39.pyc", "old/steps.py", "old/__pycache__/steps.pyc"):
        write_file(upgraded_root / PACKAGE_COPY / "runtime" / name)
    write_file(upgraded_root / ".forge/cmake/Obsolete.cmake")
    copy_support_files(upgraded_root)
    copy_support_files(tmp_path / "fresh")
    assert list_entries(upgraded_root) == list_entries(tmp_path / "fresh")


def test_bytecode_of_current_modules_is_retained(tmp_path):
    bytecode = write_file(tmp_path / PACKAGE_COPY / "runtime/__pycache__/files.cpython-39.pyc")
    copy_support_files(tmp_path)
    assert bytecode.exists()


def test_files_outside_the_copies_are_retained(tmp_path):
    files = [write_file(tmp_path / name) for name in (".forge/state.json", ".forge/bin/ninja", "cmake/User.cmake")]
    copy_support_files(tmp_path)
    assert all(file.exists() for file in files)


@pytest.mark.parametrize("link_name", [".forge/cmake", f"{PACKAGE_COPY}/linked"])
def test_removal_does_not_follow_symlinks(tmp_path, link_name):
    user_file = write_file(tmp_path / "user/notes.txt")
    link = tmp_path / "checkout" / link_name
    link.parent.mkdir(parents=True)
    link.symlink_to(user_file.parent)
    copy_support_files(tmp_path / "checkout")
    assert user_file.exists()


def test_source_preset_does_not_copy_overlay_engine(tmp_path):
    copy_support_files(tmp_path)
    assert sorted(path.name for path in (tmp_path / PACKAGE_COPY).iterdir()) == ["__init__.py", "runtime"]


def test_source_preset_updates_existing_overlay_engine(tmp_path):
    write_file(tmp_path / PACKAGE_COPY / "backends/overlay/engine/__init__.py", "outdated")
    copy_support_files(tmp_path)
    for original in list_overlay_engine_files():
        copy = tmp_path / PACKAGE_COPY / original.relative_to(PACKAGE_DIRECTORY)
        assert copy.read_bytes() == original.read_bytes()


@pytest.mark.slow
def test_build_succeeds_after_removal_of_module_that_cmake_had_included(example):
    example.run_forge("configure", "--preset", "cpu")
    obsolete_module = write_file(example.root / ".forge/cmake/Obsolete.cmake")
    with obsolete_module.with_name("Forge.cmake").open("a") as entry_point:
        entry_point.write('include("${CMAKE_CURRENT_LIST_DIR}/Obsolete.cmake")\n')
    run_command("cmake", "--preset", "cpu", cwd=example.root)
    assert "Obsolete.cmake" in (example.root / "build/cpu/build.ninja").read_text()
    example.run_forge("build")
    assert not obsolete_module.exists()
    assert example.evaluate_expression("_C.add([1], [2], False)") == [3]

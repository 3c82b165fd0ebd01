"""`forge clean` removes the files of forge and its builds, and keeps the user's."""

import json
import shutil

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture, parse_build_steps
from support import write_file

pytestmark = pytest.mark.slow
shared_project = create_session_build_fixture(may_reconfigure=True)


@pytest.fixture
def project(shared_project):
    yield shared_project
    # git ignores these paths, so restoring the sources would not remove what a test left in them.
    shutil.rmtree(shared_project.root / "build/notes", ignore_errors=True)
    (shared_project.root / "tinytorch/lib/notes.txt").unlink(missing_ok=True)


def add_preset_copies(project):
    """Add copies of forge's preset under other names, some with the vendor marker that the first release wrote."""
    presets = project.read_presets()
    generated_preset = presets["configurePresets"][0]
    old_marker = {"vendor": {"torchforge": {"format": 1}}}
    presets["configurePresets"] += [
        generated_preset | {"name": "cpu-debug"},
        generated_preset | old_marker | {"name": "my-asan"},
        generated_preset | old_marker | {"name": "cpu-dev"},
    ]
    write_file(project.root / "CMakePresets.json", json.dumps(presets))


def test_clean_removes_only_generated_files(project):
    user_files = ["build/notes/a.txt", "tinytorch/lib/notes.txt"]
    for name in user_files:
        write_file(project.root / name, "user data")
    project.run_forge("clean")
    assert not (project.root / "build/cpu").exists()
    assert not list(project.root.rglob("*.so"))
    assert not project.run_forge_json("status")["registered"]
    project.run_forge("build")
    assert project.run_forge_json("status")["preset"] == "cpu"
    project.run_forge("clean", "--all")
    remaining_files = project.run_git(
        "ls-files", "--others", "--exclude=__pycache__", "--exclude=.pytest_cache"
    ).split()
    assert remaining_files == ["aten/src/ATen/Config.h", *user_files]
    assert project.run_git("diff", "--stat") == ""


def test_clean_all_keeps_the_users_copies_of_a_preset(example):
    example.run_forge("configure", "--preset", "cpu")
    add_preset_copies(example)
    example.run_forge("clean", "--all")
    assert [preset["name"] for preset in example.read_presets()["configurePresets"]] == ["cpu-debug", "my-asan"]


def test_configure_rejects_a_build_directory_with_user_files(example):
    write_file(example.root / "build/cpu/results.csv")
    assert "build-folder-not-ours" in example.expect_failure("configure", "--preset", "cpu")


def test_clean_keeps_user_files_in_a_symlinked_build_directory(example, tmp_path):
    link_target = tmp_path / "fast/deeper"
    link_target.mkdir(parents=True)
    (example.root / "build").mkdir()
    (example.root / "build/auto").symlink_to(link_target)
    # The same first build also checks the warning for a compiler cache that cannot hold it.
    result = example.run_forge("build", ADD_KERNEL, CCACHE_DIR=tmp_path / "cache", CCACHE_MAXSIZE="2k")
    assert "cache-too-small" in result.stderr
    assert parse_build_steps(example.run_forge("build")) == []
    assert example.run_git("status", "--porcelain") == ""
    user_files = [write_file(link_target / name, "user data") for name in ("dataset/a", "lib/notes.txt")]
    assert "kept dataset, lib" in example.run_forge("clean").stdout
    assert sorted(path for path in link_target.rglob("*") if path.is_file()) == user_files
    example.run_forge("configure", "--dry-run")

"""What `forge setup` plans to install for a `wheel` preset."""

from dataclasses import replace
from pathlib import Path

from mini_torch import OPS
from support import create_venv, run_command, write_file

from torchforge.project.project import Project
from torchforge.resolve.dev_compiler import should_install_clang
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer


def create_setup_plan(root: Path, python: Path, preset: str = "wheel") -> Plan:
    project = Project(root, None)
    return project.plan_build(
        project.create_request(SettingsLayer(FLAGS_SOURCE, preset, str(python))), for_setup=True
    ).plan


def test_setup_fetches_only_submodules_that_edits_need(mini):
    write_file(mini.root / ".gitmodules", "  path = third_party/gloo\n  path = third_party/onnx\n")
    mini.replace_text(OPS, "#include <stdlib.h>", "#include <gloo/context.h>")
    assert "Run `forge setup`" in mini.expect_failure("build")
    plan = create_setup_plan(mini.root, mini.python)
    assert plan.requirements_override == ()
    assert plan.submodules_override == ("third_party/gloo",)


def add_submodule(parent, path, files, tmp_path):
    repository = tmp_path / "remotes" / path
    for name, text in files.items():
        write_file(repository / name, text)
    run_command("git", "init", "--quiet", cwd=repository)
    run_command("git", "add", ".", cwd=repository)
    run_command("git", "commit", "--quiet", "-m", "Add headers", cwd=repository)
    parent.run_git("submodule", "add", "--quiet", f"file://{repository}", path)


def test_first_setup_fetches_submodule_and_worktree_borrows_it(clone, tmp_path, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    clone.run_git("rm", "-r", "third_party/perfetto")
    add_submodule(clone, "third_party/perfetto", {"sdk/perfetto.h": "#define PERFETTO_VERSION 7\n"}, tmp_path)
    add_submodule(clone, "third_party/onnx", {"onnx/onnx.h": ""}, tmp_path)
    clone.commit_all()
    clone.run_git("tag", "--force", "v2.6.0")
    clone.run_git("submodule", "deinit", "--all", "--force")
    clone.replace_text(OPS, "#include <stdlib.h>", "#include <stdlib.h>\n#include <perfetto.h>")
    plan = create_setup_plan(clone.root, clone.python)
    assert plan.submodules_override == ("third_party/perfetto",)
    assert not (clone.root / "build").exists()

    clone.run_git("submodule", "update", "--init", "third_party/perfetto")
    worktree = type(clone)(tmp_path / "worktree", clone.python)
    clone.run_git("worktree", "add", "--detach", worktree.root)
    write_file(worktree.root / OPS, (clone.root / OPS).read_text())
    worktree.run_forge("configure", "--preset", "wheel", "--base", "HEAD")
    assert worktree.run_forge_json("why")["findings"] == []
    write_file(clone.root / "third_party/perfetto/sdk/perfetto.h", "#define PERFETTO_VERSION 8\n")
    assert "Run `forge setup`" in worktree.expect_failure("why")


def test_setup_installs_missing_wheel(mini, tmp_path):
    plan = create_setup_plan(mini.root, create_venv(tmp_path / "empty"))
    assert plan.requirements_override == ("torch==2.6.0",)


def test_setup_installs_clang_for_wheel_dev(mini):
    plan = create_setup_plan(mini.root, mini.python, "wheel-dev")
    assert should_install_clang(replace(plan, machine=replace(plan.machine, compilers=())))

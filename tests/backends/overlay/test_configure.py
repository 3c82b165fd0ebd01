"""Configuring and checking a `wheel` preset."""

import json

import pytest
from mini_torch import KERNEL, NATIVE, OPS
from support import create_venv, write_file, write_script


def test_doctor_reports_broken_compiler(clone, tmp_path):
    script = 'case "$*" in *atomics.c*) echo "no C++ today" >&2; exit 1;; esac\nexec c++ "$@"'
    compiler = write_script(tmp_path / "c++", script)
    result = clone.run_forge("doctor", "--preset", "wheel", check=False, CXX=compiler, CC="cc")
    assert result.returncode == 1
    assert "no C++ today" in result.stdout + result.stderr


def test_lint_database_has_scalar_commands_that_clang_accepts(mini):
    entries = json.loads((mini.root / "build/compile_commands.json").read_text())
    (arguments,) = [entry["arguments"] for entry in entries if entry["file"] == str(mini.root / KERNEL)]
    assert {"-DCPU_CAPABILITY=DEFAULT", "-DCPU_CAPABILITY_DEFAULT", f"-I{mini.root}/aten/src"} <= set(arguments)
    assert [argument for argument in arguments if argument.startswith(("-f", "-m"))] == ["-ferror-limit=0"]


def test_reports_missing_base_commit(clone):
    clone.run_git("tag", "-d", "v2.6.0")
    assert "git fetch origin tag v2.6.0" in clone.expect_failure("configure", "--preset", "wheel")
    assert "is not a commit" in clone.expect_failure("configure", "--preset", "wheel", "--base=--all")


def test_explicit_base_is_pinned_to_its_commit(clone):
    clone.run_git("tag", "-d", "v2.6.0")
    clone.run_forge("configure", "--preset", "wheel", "--base", "HEAD")
    clone.replace_text(OPS, "x * x", "x + 40")
    clone.commit_all()
    # A changed setting makes the next command reconfigure.
    write_file(clone.root / "forge.toml", "jobs = 1\n")
    assert clone.call_operators("square") == [43]


def test_refuses_base_that_differs_from_wheel(clone):
    clone.replace_text(f"{NATIVE}/Factor.h", "2", "3")
    clone.commit_all()
    stderr = clone.expect_failure("configure", "--preset", "wheel", "--base", "HEAD")
    assert "[wheel-is-not-base]" in stderr
    assert f"{NATIVE}/Factor.h" in stderr


def test_suggests_matching_release_if_torch_is_missing(clone, tmp_path):
    python = create_venv(tmp_path / "empty")
    assert "install torch==2.6.0\n" in clone.expect_failure("configure", "--preset", "wheel", "--python", python)


def test_suggests_sync_if_checkout_has_no_release(clone):
    write_file(clone.root / "version.txt", "2.7.0a0\n")
    assert "forge sync" in clone.expect_failure("configure", "--preset", "wheel")


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--preset", "wheel-sm90"], "torch 2.6.0+cpu has none"),
        (["--preset", "wheel", "-D", "USE_MKLDNN=0"], "cannot apply USE_MKLDNN"),
        (["--preset", "wheel", "-D", "FORGE_CPU_VARIANT=SSE"], "DEFAULT, AVX2, AVX512"),
        (["--preset", "wheel", "-D", 'CMAKE_CXX_FLAGS=-DA="'], "quote"),
        (["--preset", "cpu", "--base", "HEAD"], "is for the wheel presets"),
    ],
)
def test_refuses_unsupported_setting_without_writing_files(clone, arguments, expected_error):
    assert expected_error in clone.expect_failure("configure", *arguments)
    assert clone.run_git("status", "--porcelain", "--ignored") == ""

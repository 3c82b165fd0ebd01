"""The edited code is what runs, on a small wheel that is really compiled, linked and loaded."""

import json
import os
import shutil
import subprocess

import pytest
from mini_torch import COUNTER, HELPERS, KERNEL, NATIVE, OPS, SCHEMAS, SPARSE
from support import run_command, write_file, write_script

from torchforge.discovery.tools import find_tools

OPERATORS = ("scale", "square", "helped", "twice", "count", "sparse")
WHEEL_RESULTS = [6, 9, 14, 6, 5, 70]


def test_kernel_edit_applies_under_forge_only_and_is_revertible(mini):
    site = next(mini.python.parents[1].glob("lib/python*/site-packages"))
    wheel_files = {file: file.read_bytes() for file in site.rglob("*") if file.is_file() and file.suffix != ".pyc"}
    mini.replace_text(KERNEL, "x * factor()", "x * factor() + 100")
    code = "import torch; print(torch.call('scale', 3))"
    subprocess_code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}], cwd='/')"
    assert mini.run_forge("run", "python", "-c", subprocess_code).stdout == "106\n"
    assert run_command(mini.python, "-c", code, cwd="/").stdout == "6\n"
    assert mini.run_forge_json("status")["overlay"]["sources"] == {KERNEL: "edited"}
    assert "assert 102 == 2" in mini.run_forge("test", "-k", "scale", check=False).stdout
    assert "up to date" in mini.run_forge("build").stdout
    assert mini.run_git("status", "--porcelain") == f" M {KERNEL}\n"

    mini.run_git("checkout", KERNEL)
    assert mini.call_operators(*OPERATORS) == WHEEL_RESULTS
    assert {file: file.read_bytes() for file in wheel_files} == wheel_files


def test_uncompiled_variant_raises_instead_of_running_old_code(clone):
    if clone.run_forge_json("configure", "--preset", "wheel")["cache_variables"]["FORGE_CPU_VARIANT"] == "DEFAULT":
        pytest.skip("needs a processor with AVX2")
    clone.replace_text(KERNEL, "x * factor()", "x * 7")
    code = "import torch; torch.call('scale', 3)"
    stderr = clone.expect_failure("run", "python", "-c", code, ATEN_CPU_CAPABILITY="default")
    assert "not compiled for DEFAULT" in stderr
    clone.run_forge("configure", "-D", "FORGE_CPU_VARIANT=DEFAULT")
    assert clone.call_operators("scale", ATEN_CPU_CAPABILITY="default") == [21]


def test_kernel_with_exported_function_is_compiled_for_every_variant(mini):
    mini.replace_text(KERNEL, "x * factor()", "x * 7")
    function = "namespace CPU_CAPABILITY { long get_lane_count() { return 1; } }\n"
    mini.replace_text(KERNEL, "template <>", f"{function}template <>")
    assert mini.call_operators("scale", ATEN_CPU_CAPABILITY="default") == [21]


@pytest.mark.parametrize("linker", ["default", "fastest"])
def test_hidden_symbols_are_imported_and_redirected(request, linker):
    if linker == "default":
        project = request.getfixturevalue("clone")
        project.run_forge("configure", "--preset", "wheel", "-D", "FORGE_LINKER=default")
    else:
        project = request.getfixturevalue("mini")
    project.replace_text(OPS, "x * x", "x * x * x")
    project.replace_text(OPS, "hidden_helper(x) + 1", "hidden_helper(x) + shared_count")
    project.replace_text(SPARSE, "67", "68")
    assert project.call_operators(*OPERATORS) == [6, 27, 18, 6, 5, 71]

    project.run_git("checkout", ".")
    project.replace_text(HELPERS, "x + 10", "x + 20")
    project.replace_text(HELPERS, "x + x", "x + x + x")
    assert project.call_operators(*OPERATORS) == [6, 9, 24, 9, 5, 70]
    assert project.get_overlaid_sources() == {HELPERS: "edited"}


def test_source_with_shared_file_name_is_replaced_when_its_only_external_function_is_new(mini):
    mini.replace_text(SPARSE, "static long sparse_kernel", "long added() { return 1; }\nstatic long sparse_kernel")
    mini.replace_text(SPARSE, "67", "added()")
    assert mini.call_operators("sparse") == [4]


def test_users_of_edited_hidden_variable_and_header_are_compiled(mini):
    mini.replace_text(COUNTER, "= 5", "= 8")
    mini.replace_text(f"{NATIVE}/Factor.h", "return 2", "return 5")
    assert mini.call_operators("count", "scale") == [8, 15]
    assert mini.get_overlaid_sources() == {
        COUNTER: "edited",
        OPS: f"uses shared_count, which an edit of {COUNTER} affects",
        KERNEL: f"uses factor, which an edit of {NATIVE}/Factor.h affects",
    }
    assert "return 5" in (mini.root / "build/wheel/packages/torch/include/ATen/native/Factor.h").read_text()

    mini.replace_text(f"{NATIVE}/Factor.h", "return 5", "return 6")
    os.utime(mini.root / NATIVE / "Factor.h", (1, 1))
    assert mini.call_operators("scale") == [18]


def test_nv_target_stub_selects_host_branches(mini):
    body = """
    NV_IF_TARGET(NV_IS_DEVICE, (undeclared(1, 2);))
    NV_IF_TARGET(NV_IS_HOST, (long a = 1, b = 2; x += a + b;), undeclared();)
    NV_IF_ELSE_TARGET(NV_PROVIDES_SM_80, undeclared();, x *= 2;)
    return x + 10"""
    mini.replace_text(HELPERS, "return x + 10", body)
    write_file(mini.root / HELPERS, f"#include <nv/target>\n{(mini.root / HELPERS).read_text()}")
    assert mini.call_operators("helped") == [23]


def test_committed_edits_and_untracked_source_are_overlaid(mini):
    new_source = f"{NATIVE}/Cube.cpp"
    definition = "#include <ATen/native/Ops.h>\nlong at::native::cube(long x) { return x * x * x; }\n"
    write_file(mini.root / new_source, definition)
    declaration = "// Shared with generated code.\nlong cube(long x);\n"
    mini.replace_text(f"{NATIVE}/Ops.h", "long hidden_helper", f"{declaration}long hidden_helper")
    mini.replace_text(HELPERS, "x + 10", "cube(x)")
    mini.replace_text("build_variables.bzl", "]", f'    "{new_source}",\n]')
    mini.run_git("commit", "-qam", "work")
    os.utime(mini.root / OPS, (1, 1))
    git_index = (mini.root / ".git/index").read_bytes()
    assert mini.call_operators("helped") == [28]
    assert (mini.root / ".git/index").read_bytes() == git_index
    assert mini.get_overlaid_sources() == {new_source: "new", HELPERS: "edited", OPS: f"checks {NATIVE}/Ops.h"}


def test_python_files_bindings_and_c10_are_overlaid(mini):
    mini.replace_text("torch/nn/__init__.py", "hello", "good day")
    mini.replace_text("torch/csrc/frame.c", "40", "41")
    write_file(mini.root / "torch/added.py", "value = 4\n")
    write_file(mini.root / "torch/version.py", "git_version = 'left by a source build'\n")
    mini.replace_text("torch/csrc/Module.cpp", "c10::call(name, x)", "c10::call(name, x) + 1000")
    mini.replace_text("c10/core/Registry.cpp", "return -1", "return -2")
    code = "import torch.added; print(torch.greeting, torch.added.value, torch.git_version[:3], torch.call('', 0))"
    code += "; print(torch._C.frame_size, torch.call('square', 3))"
    assert mini.run_forge("run", "python", "-c", code).stdout == "good day 4 000 998\n41 1009\n"


def test_call_with_old_signature_raises(mini):
    mini.replace_text(HELPERS, "long hidden_helper(long x)", "long hidden_helper(int x)")
    assert "[function-dropped]" in mini.run_forge("build").stderr
    stderr = mini.expect_failure("run", "python", "-c", "import torch; torch.call('helped', 3)")
    assert f"{HELPERS} no longer defines at::native::hidden_helper" in stderr


def test_cmake_presets_build_same_overlay_without_forge(clone):
    clone.run_forge("configure", "--preset", "wheel")
    clone.replace_text(KERNEL, "x * factor()", "x * 11")
    clone.replace_text(SCHEMAS, "native::square(x)", "native::square(x) + 1")
    shutil.rmtree(clone.root / "build")
    cmake = find_tools(os.environ).cmake.path
    clean_environment = {"PATH": os.defpath, "CCACHE_DIR": os.environ["CCACHE_DIR"]}
    run_command(cmake, "--preset", "wheel", cwd=clone.root, env=clean_environment)
    run_command(cmake, "--build", "--preset", "wheel", cwd=clone.root, env=clean_environment)
    code = "import torch; print(torch.call('scale', 3), torch.call('square', 3))"
    hook_environment = clean_environment | {"PYTHONPATH": str(clone.root / "build/wheel/python")}
    assert run_command(clone.python, "-c", code, env=hook_environment).stdout == "33 10\n"
    assert "up to date" in clone.run_forge("build").stdout

    entries = json.loads((clone.root / "compile_commands.json").read_text())
    unedited_entry = next(entry for entry in entries if entry["file"].endswith(HELPERS))
    run_command(*unedited_entry["arguments"], "-fsyntax-only", cwd=unedited_entry["directory"])
    clone.run_forge("clean", "--all")
    git_status = clone.run_git("status", "--porcelain", "--ignored").replace("!! torch/nn/__pycache__/\n", "")
    assert git_status == f" M {KERNEL}\n M {SCHEMAS}\n"


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_source_built_with_debug_info(clone):
    if subprocess.run(["gdb", "-batch", "-ex", "run", "true"], capture_output=True).returncode:
        pytest.skip("gdb cannot trace processes here")
    clone.run_forge("configure", "--preset", "wheel")
    clone.run_forge("build", "--debug-info", KERNEL)
    gdb = ["gdb", "-batch", "-ex", "set breakpoint pending on", "-ex", "break ScaleKernel.cpp:5", "-ex", "run"]
    stdout = clone.run_forge("run", *gdb, "--args", "python", "-c", "import torch; torch.call('scale', 3)").stdout
    assert "scale_kernel (x=3)" in stdout
    assert "return x * factor();" in stdout


def test_import_hook_runs_user_sitecustomize(mini, tmp_path):
    write_file(tmp_path / "user/sitecustomize.py", "import sys\nsys.marker = 'user'\n")
    code = "import sys, torch; print(sys.marker, torch.__file__)"
    result = mini.run_forge("run", "python", "-c", code, PYTHONPATH=tmp_path / "user")
    assert result.stdout == f"user {mini.root}/build/wheel/packages/torch/__init__.py\n"


def test_edit_hidden_from_git_status_is_overlaid(mini):
    index_flags = {HELPERS: "assume-unchanged", SPARSE: "skip-worktree"}
    try:
        for path, flag in index_flags.items():
            mini.run_git("update-index", f"--{flag}", path)
        mini.replace_text(HELPERS, "x + 10", "x + 20")
        mini.replace_text(SPARSE, "67", "68")
        assert mini.call_operators("helped", "sparse") == [24, 71]
        assert mini.run_git("status", "--porcelain") == ""
    finally:
        for path, flag in index_flags.items():
            mini.run_git("update-index", f"--no-{flag}", path)
            # git would not detect, and so not reset, an edit that kept the size and was made within the same second.
            (mini.root / path).unlink()


def test_wheel_command_does_not_convert_outdated_overlay_preset(mini):
    shutil.rmtree(mini.root / "build")
    assert "not-a-whole-build" in mini.expect_failure("wheel")
    assert "wheel" in mini.run_forge_json("status")


def test_renamed_source_runs_and_deleted_source_does_not(mini):
    renamed_source = f"{NATIVE}/Assistants.cpp"
    mini.run_git("mv", HELPERS, renamed_source)
    mini.replace_text(renamed_source, "x + 10", "x + 30")
    (mini.root / SPARSE).unlink()
    assert mini.call_operators("helped", "sparse", "twice") == [34, -1, 6]
    assert mini.get_overlaid_sources() == {renamed_source: "new", HELPERS: "deleted", SPARSE: "deleted"}


def test_cmake_edits_of_macros_and_source_lists_are_applied(mini):
    mini.replace_text(SPARSE, "67", "68")
    assert mini.call_operators("sparse") == [71]
    mini.run_git("checkout", ".")
    mini.replace_text("CMakeLists.txt", "SAUCE=3", "SAUCE=5")
    mini.replace_text("CMakeLists.txt", "-march=other", "-march=another")
    mini.replace_text("CMakeLists.txt", "message(", f"list(APPEND sources {NATIVE}/Unbuilt.cpp) # More.\nmessage(")
    assert mini.call_operators("sparse") == [72]
    assert mini.get_overlaid_sources().keys() == {SPARSE, f"{NATIVE}/Unbuilt.cpp"}


def test_input_changes_are_detected_regardless_of_modification_time(clone, tmp_path):
    source = clone.root / HELPERS
    pending_save = tmp_path / "pending.cpp"
    compiler = tmp_path / "c++"
    # The compiler replaces the source once, just after it has read it.
    save_command = f'case "$*" in *Helpers.cpp*) [ ! -e {pending_save} ] || mv {pending_save} "{source}";; esac'
    write_script(compiler, f'c++ -DBONUS=0 -I{tmp_path} "$@" || exit\n{save_command}')
    clone.run_forge("configure", "--preset", "wheel", "-D", "USE_CCACHE=0", CXX=compiler, CC="cc")
    external_header = write_file(tmp_path / "outside.h", "#define EXTRA 0\n")
    clone.replace_text(HELPERS, "x + 10", "x + 20 + BONUS + EXTRA")
    clone.replace_text(HELPERS, "namespace at", "#include <outside.h>\nnamespace at")
    write_file(pending_save, source.read_text().replace("20", "30"))
    os.utime(pending_save, (1, 1))
    assert clone.call_operators("helped") == [34]

    clone.replace_text(HELPERS, "30", "40")
    os.utime(source, (1, 1))
    assert clone.call_operators("helped") == [44]

    compiler_status = compiler.stat()
    compiler.write_text(compiler.read_text().replace("BONUS=0", "BONUS=1"))
    os.utime(compiler, ns=(compiler_status.st_atime_ns, compiler_status.st_mtime_ns))
    assert clone.call_operators("helped") == [45]

    os.utime(write_file(external_header, "#define EXTRA 2\n"), (1, 1))
    assert clone.call_operators("helped") == [47]

"""An edit that cannot be overlaid is refused with its file and a reason, and no earlier overlay stays loadable."""

import os
import re

import mini_torch
import pytest
from mini_torch import HELPERS, KERNEL, NATIVE, OPS
from support import write_file


def test_reports_every_edit_that_needs_a_source_build(mini):
    mini.run_forge("build")
    mini.replace_text("CMakeLists.txt", "set(known", "add_compile_options(-ffast-math)\nset(known")
    mini.replace_text("build_variables.bzl", f'"{OPS}",', "")
    mini.replace_text("version.txt", "a0", "a1")
    write_file(mini.root / "third_party/fmt/include/fmt.h", "int more;\n")
    mini.replace_text(f"{NATIVE}/Unbuilt.cpp", "1", "2")
    (mini.root / NATIVE / "Factor.h").unlink()
    stderr = mini.expect_failure("run", "python", "-c", "print('ran')")
    expected_reasons = {
        "CMakeLists.txt": "it changes how PyTorch is built",
        "version.txt": "the wheel's build made files from it",
        "third_party/fmt/include/fmt.h": "third-party code",
    }
    for path, reason in expected_reasons.items():
        assert f"{path} cannot be overlaid on the wheel: {reason}" in stderr
    assert "it drops sources that still exist" in stderr
    assert f"{NATIVE}/Factor.h was deleted or renamed, but other files still include it" in stderr
    assert f"{NATIVE}/Unbuilt.cpp is not part of this wheel" in stderr
    assert f"uninstall torch && forge configure --preset auto --python {mini.python} && forge build" in stderr
    assert "the last build was refused" in mini.run_with_import_hook().stderr
    assert len(mini.run_forge_json("status")["overlay"]["findings"]) == 6


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('static long f(long) { return 0; }\nstatic c10::Register again("square", f);', "square registered twice"),
        ("long at::native::square(long) { return 0; }", "defines at::native::square, which the wheel has"),
        ("long nowhere();\nTORCH_API long user() { return nowhere(); }", "neither the wheel nor your edits define"),
        ("#include <gloo/absent.h>", "needs gloo/absent.h"),
    ],
    ids=["duplicate-registration", "duplicate-definition", "undefined-symbol", "missing-header"],
)
def test_refuses_invalid_new_source(mini, text, reason):
    write_file(mini.root / NATIVE / "New.cpp", f"#include <ATen/native/Ops.h>\n{text}\n")
    stderr = mini.expect_failure("build")
    assert f"{NATIVE}/New.cpp cannot be overlaid on the wheel" in stderr
    assert reason in stderr
    assert mini.run_with_import_hook().returncode != 0


def test_import_fails_if_patched_library_is_already_loaded(mini):
    mini.replace_text(KERNEL, "x * factor()", "x * 7")
    mini.run_forge("build")
    library = mini.run_forge_json("status")["wheel"]["root"] + "/lib/libtorch_cpu.so"
    result = mini.run_with_import_hook(f"import ctypes; ctypes.CDLL({library!r}); import torch")
    assert "loaded before torch" in result.stderr


def test_compile_error_deactivates_previous_overlay(mini):
    mini.replace_text(KERNEL, "x * factor()", "x * 7")
    assert mini.call_operators("scale") == [21]
    mini.replace_text(KERNEL, "x * 7", "x * seven")
    assert "seven" in mini.expect_failure("run", "python", "-c", "import torch")
    assert "will not let torch run" in mini.run_with_import_hook().stderr


def test_keep_going_reports_every_failing_source(mini):
    mini.replace_text(KERNEL, "x * factor()", "x * seven")
    write_file(mini.root / OPS, (mini.root / OPS).read_text() + "long value = eight;\n")
    write_file(mini.root / HELPERS, "#include <absent.h>\n" + (mini.root / HELPERS).read_text())
    output = mini.expect_failure("build", "-j", "1", "--keep-going")
    diagnoses, _, summary = output.partition("cannot be overlaid")[2].partition("The build failed for 3 files.")
    assert all(name in diagnoses for name in ("absent.h", "seven", "eight"))
    assert re.findall(r"\| (.+)", summary) == [HELPERS, OPS, KERNEL]


def test_reports_error_in_unused_header_function(mini):
    mini.replace_text(f"{NATIVE}/Factor.h", "inline", "inline long unused() { return nothing; }\ninline")
    assert "nothing" in mini.expect_failure("build")
    explanation = mini.run_forge("explain", check=False)
    assert "nothing" in explanation.stdout + explanation.stderr
    assert "build.log" in explanation.stdout + explanation.stderr


def test_compile_only_deactivates_overlay_until_its_objects_are_linked(mini):
    mini.run_forge("build")
    mini.replace_text(HELPERS, "x + 10", "x + 50")
    assert "Compiled, but did not link" in mini.run_forge("build", "--compile-only").stdout
    assert "will not let torch run" in mini.run_with_import_hook().stderr
    object_file = mini.root / f"build/wheel/overlay/objects/{HELPERS}.o"
    compile_time = object_file.stat().st_mtime_ns
    assert mini.call_operators("helped") == [54]
    assert object_file.stat().st_mtime_ns == compile_time


@pytest.mark.parametrize(("flag", "reason"), [("-Wl,-Bsymbolic", "linked with -Bsymbolic"), ("-s", "stripped")])
def test_refuses_native_edit_over_unpatchable_wheel(clone, mini_wheel, tmp_path, flag, reason):
    clone.python = mini_torch.install_wheel(tmp_path / "env", mini_wheel.checkout, mini_wheel.objects, flag)
    clone.run_forge("configure", "--preset", "wheel", "-D", "CXXFLAGS=-DMINE")
    assert clone.call_operators("square") == [9]
    clone.replace_text(OPS, "x * x", "x")
    stderr = clone.expect_failure("build")
    assert reason in stderr
    assert "-DCXXFLAGS=-DMINE && forge build" in stderr


def test_bsymbolic_functions_wheel_is_overlaid_until_it_changes(clone, mini_wheel, tmp_path):
    commit = clone.run_git("rev-parse", "HEAD").strip()
    clone.python = mini_torch.install_wheel(
        tmp_path / "env", mini_wheel.checkout, mini_wheel.objects, "-Wl,-Bsymbolic-functions", commit=commit
    )
    wheel = clone.run_forge_json("configure", "--preset", "wheel")["wheel"]
    assert (wheel["base"], wheel["base_origin"]) == (commit, "the wheel's git_version")
    clone.replace_text(OPS, "x * x", "-x")
    assert clone.call_operators("square") == [-3]
    os.utime(f"{wheel['root']}/lib/libtorch_cpu.so", (1, 1))
    assert "libtorch_cpu.so changed after the overlay was built" in clone.run_with_import_hook().stderr


def test_unbuilt_source_is_not_mistaken_for_object_with_same_file_name(clone):
    # CMake lists it by a glob pattern, but the wheel was built without it.
    source = f"{NATIVE}/sparse/Helpers.cpp"
    write_file(clone.root / source, "long optional_helper() { return 1; }\n")
    clone.commit_all()
    clone.run_forge("configure", "--preset", "wheel", "--base", "HEAD")
    clone.replace_text(source, "return 1", "return 2")
    result = clone.run_forge("build")
    assert f"Compiling {source}" in result.stdout, "only its symbols show that the wheel lacks it"
    assert f"{source} is not part of this wheel" in result.stderr
    assert clone.get_overlaid_sources() == {}

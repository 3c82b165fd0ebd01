"""Incremental source builds of the example."""

import json
import os
import re
import shutil
import subprocess

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture, parse_build_steps
from support import ExampleProject, run_command, write_file, write_script

from torchforge.discovery.tools import find_tools

pytestmark = pytest.mark.slow
project = create_session_build_fixture()
reconfigurable_project = create_session_build_fixture(may_reconfigure=True)

OPERATOR_SCHEMAS = "aten/src/ATen/native/native_functions.yaml"


def build_and_list_links(project):
    steps = parse_build_steps(project.run_forge("build"))
    return [step.rpartition("/")[2] for step in steps if step.startswith("Linking")]


def test_no_op_build_runs_no_steps(project):
    assert parse_build_steps(project.run_forge("build")) == []
    assert project.run_forge_json("status")["pending_steps"] == 0


def test_commit_regenerates_only_the_version_file(project):
    project.commit_all()
    assert parse_build_steps(project.run_forge("build")) == ["Regenerating version file"]
    assert project.evaluate_expression("tinytorch.__version__").endswith(project.get_head_commit()[:7])


def test_dependent_libraries_relink_only_when_exports_change(project):
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    assert build_and_list_links(project) == ["libtinytorch_cpu.so"]
    assert project.compute_sum() == -1
    project.replace_text(ADD_KERNEL, "static void", "int new_export() { return 1; }\nstatic void")
    assert "libtinytorch_python.so" in build_and_list_links(project)


def test_editor_swap_file_triggers_no_steps(project):
    write_file(project.root / "aten/src/ATen/native/cpu/.AddKernel.cpp.swp")
    assert parse_build_steps(project.run_forge("build")) == []


def test_new_source_file_is_a_valid_target(project):
    new_kernel = "aten/src/ATen/native/cpu/SubKernel.cpp"
    project.replace_text(OPERATOR_SCHEMAS, "- func: mul", "- func: mul\n- func: sub")
    source = (project.root / ADD_KERNEL).read_text().replace("add_", "sub_").replace("+ right", "- right")
    write_file(project.root / new_kernel, source)
    project.run_forge("build", new_kernel)
    assert project.evaluate_expression("_C.sub([5], [2], False)") == [3]


def test_restored_backup_with_older_timestamp_is_recompiled(project):
    run_command("sed", "-i.bak", "s/+ right/- right/", project.root / ADD_KERNEL)
    project.build_with_cmake()
    (project.root / f"{ADD_KERNEL}.bak").rename(project.root / ADD_KERNEL)
    project.build_with_cmake()
    assert project.compute_sum() == 3


def test_running_python_keeps_its_libraries_during_a_rebuild(project):
    code = "from tinytorch import _C; print(flush=True); input(); print(_C.add([1], [2], False))"
    command = [project.python, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        project.replace_text(ADD_KERNEL, "+ right", "* 50 + right")
        project.run_forge("build")
        assert child.communicate("\n")[0] == "[3.0]\n"
    assert project.compute_sum() == 52


def test_compile_error_is_shown_without_its_command_line(project):
    project.replace_text(ADD_KERNEL, "right[i];", "rihgt[i];")
    result = project.run_forge("build", check=False)
    log_path = project.root / "build/cpu/forge/build.log"
    assert result.returncode == 1
    assert "rihgt" in result.stderr
    assert str(log_path) in result.stderr
    assert " -MF " in log_path.read_text()
    assert " -MF " not in result.stdout + result.stderr


def test_keep_going_reports_every_failing_source(project):
    sources = ["aten/src/ATen/native/Apply.cpp", ADD_KERNEL]
    for index, source in enumerate(sources):
        write_file(project.root / source, f"int value = missing_{index};\n")
    output = project.expect_failure("build", "-j", "1", "--keep-going")
    assert re.findall(r"\| (.+)", output.partition("The build failed for 2 files.")[2]) == sources


def test_why_reports_the_cost_of_an_edit(project):
    assert len(project.run_forge_json("why", ADD_KERNEL)["if_edited"]["steps"]) == 1


def test_why_and_profile_list_the_includers_of_an_edited_header(project):
    project.replace_text("aten/src/ATen/Apply.h", "namespace at {", "namespace at { inline int edited;")
    stale_outputs = project.run_forge_json("why")["causes"]["aten/src/ATen/Apply.h changed"]
    assert {"Apply.cpp.o", "Module.cpp.o"} <= set(map(os.path.basename, stale_outputs))
    project.run_forge("build")
    assert "0 of 2 compiles came from the cache" in project.run_forge("profile", "--trace", "trace.json").stdout
    trace_events = json.loads((project.root / "trace.json").read_text())["traceEvents"]
    assert {"Apply.cpp", "Module.cpp"} <= {event["name"] for event in trace_events}
    assert "Module.cpp" in (project.root / "build/cpu/forge/profile.html").read_text()


def test_fastest_working_linker_is_selected(project, tmp_path):
    if not (shutil.which("ld.mold") and shutil.which("ld.lld")):
        pytest.skip("needs mold and lld")
    library = project.root / "tinytorch/lib/libtinytorch_cpu.so"
    assert "mold" in run_command("readelf", "-p", ".comment", library).stdout
    broken_linker = write_script(tmp_path / "broken/ld.mold", "exit 1")
    search_path = f"{broken_linker.parent}:{os.environ['PATH']}"
    assert project.run_forge_json("configure", "--dry-run", PATH=search_path)["linker"] == "lld"
    assert project.run_forge_json("configure", "--dry-run", LDFLAGS="-fuse-ld=bfd")["linker"] == "default"


def test_second_checkout_shares_the_cache_but_not_its_edits(project, tmp_path):
    second_project = ExampleProject.from_example(tmp_path / "elsewhere/deeper")
    second_project.run_forge("configure", "--preset", "cpu")
    assert "7 objects, 7 from the cache" in second_project.run_forge("build").stdout
    second_project.replace_text(OPERATOR_SCHEMAS, "- func: mul", "- func: mul\n- func: div")
    second_project.run_forge("build")
    assert second_project.evaluate_expression("hasattr(_C, 'div')")
    assert not project.evaluate_expression("hasattr(_C, 'div')")


def test_object_cached_by_another_preset_depends_on_its_own_build(reconfigurable_project):
    project = reconfigurable_project
    project.run_forge("configure", "--preset", "cpu-tests", "-D", "USE_BOUNDS_CHECKS=0")
    assert " 0 from the cache" not in project.run_forge("build").stdout
    ninja = project.root / ".forge/bin/ninja"
    dependencies = run_command(ninja, "-t", "deps", cwd=project.root / "build/cpu-tests").stdout
    assert f" {project.root}/{ADD_KERNEL}\n" in dependencies
    assert "/build/cpu/" not in dependencies

    # Both presets generate Config.h, so each must configure again after the other has built.
    project.build_with_cmake()
    assert "USE_BOUNDS_CHECKS 1" in (project.root / "tinytorch/include/ATen/Config.h").read_text()
    shutil.rmtree(project.root / "build/cpu")
    project.run_forge("build")
    assert project.evaluate_expression("_C.add([1], [2, 3], False)") == [3]
    assert "up to date" in project.run_forge("build").stdout
    project.run_forge("clean")


def test_preset_builds_in_a_path_with_shell_characters_after_cmake_has_moved(tmp_path):
    project = ExampleProject.from_example(tmp_path / "R&D's (new)")
    cmake = find_tools(os.environ).cmake.path
    old_prefix = tmp_path / "old-forge"
    (old_prefix / "bin").mkdir(parents=True)
    shutil.copy(cmake, old_prefix / "bin")
    (old_prefix / "share").symlink_to(cmake.parents[1] / "share")
    project.run_forge("configure", "--preset", "cpu", FORGE_CMAKE=old_prefix / "bin/cmake")
    project.run_forge("build")
    assert "no work to do" in run_command(project.root / ".forge/bin/ninja", cwd=project.root / "build/cpu").stdout
    shutil.rmtree(old_prefix)
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    run_command(cmake, "--build", "--preset", "cpu", cwd=project.root)
    assert project.evaluate_expression("_C.add([1], [2], False)") == [-1]

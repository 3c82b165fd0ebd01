"""Source builds of a tree that is packaged by scikit-build-core."""

import os
import shutil

import pytest
from shared_build import ADD_KERNEL, OLD_TIMESTAMPS, create_shared_build_fixtures, parse_build_steps
from support import REPOSITORY, ExampleProject, run_command, write_file

pytestmark = pytest.mark.slow
first_build, tree = create_shared_build_fixtures("tinytorch-scikit-build")


def read_file_identities(directory):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.iterdir()}


def list_metadata_directories(project):
    return list(project.python.parents[1].rglob("tinytorch-*.dist-info"))


def test_pip_builds_example_with_real_backend(tmp_path):
    project = ExampleProject.from_example(tmp_path, "tinytorch-scikit-build")
    pip_arguments = ["install", "--no-build-isolation", "--no-index", "-e", project.root]
    run_command(project.python, "-m", "pip", *pip_arguments, env=project.get_environment(USE_CUDA=0))
    assert project.evaluate_expression("_C.add([1], [2], False)") == [3]


def test_second_build_runs_no_steps(tree):
    assert parse_build_steps(tree.run_forge("build")) == []


def test_edit_of_mirrored_script_only_reinstalls(tree):
    assert (tree.root / "tinytorchgen/packaged/tools/wrap_headers.py").exists()
    # After this build, the glob for the generator's inputs also matches the mirrored scripts.
    script = write_file(tree.root / "tools/new.py")
    tree.build_with_cmake()
    write_file(script, "# edited")
    assert tree.build_with_cmake() == ["Installing into tinytorch/"]
    assert tree.build_with_cmake() == []
    assert tree.build_with_cmake("--", "-n") == []


def test_previews_detect_edit_in_tree_with_configure_depends(tree):
    assert (tree.root / "build/cpu/CMakeFiles/VerifyGlobs.cmake").exists()
    assert tree.run_forge_json("status")["pending_steps"] == 0
    tree.replace_text(ADD_KERNEL, "+ right", "- right")
    assert list(tree.run_forge_json("why")["causes"]) == [f"{ADD_KERNEL} changed"]
    steps = tree.run_forge("build", "--dry-run").stdout.splitlines()
    assert "AddKernel" in steps[0]
    assert tree.run_forge_json("status")["pending_steps"] == len(steps)


def test_header_edit_reinstalls_only_that_header(tree):
    include_directory = tree.root / "tinytorch/include/ATen"
    header = write_file(tree.root / "aten/src/ATen/Extra.h", "// one\n")
    # CMake copies a header again if its time differs by a second or more from that of the wrapped copy.
    os.utime(header.with_name("Context.h"), OLD_TIMESTAMPS)
    tree.build_with_cmake()
    identities_before = read_file_identities(include_directory)
    write_file(header, "// two\n")
    tree.build_with_cmake()
    identities_after = read_file_identities(include_directory)
    assert [name for name, identity in identities_after.items() if identity != identities_before[name]] == ["Extra.h"]
    assert (include_directory / "Extra.h").read_text() == "#ifndef TINYTORCH_STABLE_ONLY\n// two\n#endif\n"


def test_edit_of_wrapping_script_rewraps_every_header_once(tree):
    tree.replace_text("tools/wrap_headers.py", "STABLE_ONLY", "OTHER")
    tree.build_with_cmake()
    headers = [path.read_text() for path in (tree.root / "tinytorch/include/ATen").iterdir()]
    assert {text.count("TINYTORCH_OTHER") for text in headers} == {1}
    assert not any("STABLE_ONLY" in text for text in headers)


def test_shell_variables_do_not_override_presets(tree):
    variables = {"USE_BOUNDS_CHECKS": 0, "CMAKE_CXX_FLAGS": "-DLEAKED", "CXXFLAGS": "-DLEAKED"}
    tree.run_cmake("--preset", "cpu", "--fresh", **variables)
    tree.build_with_cmake(**variables)
    assert tree.has_bounds_checks()
    assert "LEAKED" not in (tree.root / "build/cpu/build.ninja").read_text()


def test_omitted_second_stage_is_reported(tree):
    write_file(tree.root / "tools/native_aot/build_stage2.py")
    findings = tree.run_forge_json("configure", "--preset", "cpu")["findings"]
    assert "native-aot-left-out" in [finding["kind"] for finding in findings]


def test_rebuild_keeps_registration_made_by_backend(tree):
    assert tree.run_forge_json("status")["checkout"]["generation"] == "scikit-build-core"
    wheel_metadata = list_metadata_directories(tree)[0] / "WHEEL"
    assert "scikit-build-core" in wheel_metadata.read_text()
    registration_time = wheel_metadata.stat().st_mtime_ns
    tree.replace_text(ADD_KERNEL, "+ right", "- right")
    tree.commit_all()
    tree.run_forge("build")
    assert tree.compute_sum() == -1
    assert wheel_metadata.stat().st_mtime_ns == registration_time
    assert str(tree.root) in run_command(tree.python.with_name("tinytorchrun"), cwd="/").stdout


def test_metadata_query_does_not_search_for_cmake(tree):
    # No CMake that the backend could find satisfies this.
    tree.replace_text("pyproject.toml", 'build-dir = "build"', 'build-dir = "build"\ncmake.version = ">=99"')
    tree.run_forge("build")
    assert tree.compute_sum() == 3


def test_metadata_error_precedes_compilation(tree):
    license_pattern = "third_party/*/LICENSE"
    name_line = 'name = "tinytorch"'
    tree.replace_text("pyproject.toml", name_line, f'{name_line}\nlicense-files = ["{license_pattern}"]')
    tree.replace_text(ADD_KERNEL, "+ right", "- right")
    stderr = tree.expect_failure("build")
    assert license_pattern in stderr
    assert "AddKernel" not in stderr
    assert f"{ADD_KERNEL} changed" in tree.run_forge_json("why")["causes"]


def test_branch_switch_between_build_systems_leaves_one_registration(tree):
    tree.run_git("switch", "-qc", "older")
    tree.run_git("rm", "-rq", ".")
    shutil.copytree(REPOSITORY / "examples/tinytorch", tree.root, dirs_exist_ok=True)
    tree.commit_all()
    for branch, build_system in (("older", "setup.py"), ("main", "scikit-build-core")):
        tree.run_git("switch", "-q", branch)
        assert "3 passed" in tree.run_forge("test", "-k", "autograd").stdout
        assert tree.run_forge_json("status")["checkout"]["generation"] == build_system
    assert len(list_metadata_directories(tree)) == 1
    tree.run_forge("clean")
    assert tree.run_git("status", "--porcelain") == ""

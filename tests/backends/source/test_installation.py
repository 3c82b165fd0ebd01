"""Installing the example into its checkout, registering it in the target Python, and checking that it imports."""

import shutil

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture
from support import create_venv, run_command, write_file

pytestmark = pytest.mark.slow
project = create_session_build_fixture()
unbuilt_project = create_session_build_fixture(is_up_to_date=False)
reconfigurable_project = create_session_build_fixture(is_up_to_date=False, may_reconfigure=True)


def test_package_is_registered_with_its_version_and_scripts(project):
    expected_version = f"0.1.0a0+git{project.get_head_commit()[:7]}"
    versions = "[tinytorch.__version__, __import__('importlib.metadata').metadata.version('tinytorch')]"
    assert project.evaluate_expression(versions) == [expected_version, expected_version]
    assert str(project.root) in run_command(project.python.with_name("tinytorchrun"), cwd="/").stdout


def test_pip_uninstalls_the_package_and_a_build_registers_it_again(unbuilt_project):
    project = unbuilt_project
    console_script = project.python.with_name("tinytorchrun")
    run_command(project.python, "-m", "pip", "uninstall", "-y", "tinytorch", cwd="/")
    assert run_command(project.python, "-c", "import tinytorch", cwd="/", check=False).returncode == 1
    assert not console_script.exists()
    assert project.run_git("status", "--porcelain") == ""
    project.run_forge("build")
    assert console_script.exists()


def test_undefined_symbol_fails_every_build_until_it_is_fixed(unbuilt_project):
    project = unbuilt_project
    project.replace_text(ADD_KERNEL, "static void", "int missing();\nstatic int value = missing();\nstatic void")
    assert "missing" in project.expect_failure("build")
    assert "import-failed" in project.expect_failure("build")
    project.run_git("checkout", ".")
    project.run_forge("build")


def test_removed_template_instantiation_fails_the_build(unbuilt_project):
    project = unbuilt_project
    definition = "template <class T> T twice(T x) { return 2 * x; }"
    instantiation = "template int twice<int>(int);"
    project.replace_text(ADD_KERNEL, "static void", f"{definition}\n{instantiation}\nstatic void")
    caller = "template <class T> T twice(T);\nint four = twice(2);"
    project.replace_text("tinytorch/csrc/Module.cpp", "namespace {", f"{caller}\nnamespace {{")
    project.run_forge("build")
    project.replace_text(ADD_KERNEL, instantiation, "")
    assert "twice" in project.expect_failure("build")


def test_installed_files_track_their_sources(unbuilt_project):
    project = unbuilt_project
    header = project.root / "aten/src/ATen/Extra.h"
    installed_header = project.root / "tinytorch/include/ATen/Extra.h"
    for text in ("// one\n", "// two\n"):
        write_file(header, text)
        project.build_with_cmake()
        assert installed_header.read_text() == text
    header.unlink()
    (project.root / "tinytorch/lib/libtinytorch_cpu.so").unlink()
    project.build_with_cmake()
    assert not installed_header.exists()
    assert project.compute_sum() == 3


def test_deleted_install_directory_is_restored(project):
    shutil.rmtree(project.root / "tinytorch/include")
    project.build_with_cmake()
    assert (project.root / "tinytorch/include/ATen/Apply.h").exists()


def test_file_with_the_extension_modules_name_in_another_package_is_not_overwritten(unbuilt_project):
    project = unbuilt_project
    install_rule = 'install(FILES version.txt RENAME "_C${FORGE_EXTENSION_SUFFIX}" DESTINATION ../other${index})'
    project.replace_text("CMakeLists.txt", "enable_testing()", f"foreach(index RANGE 30)\n{install_rule}\nendforeach()")
    project.build_with_cmake()
    project.replace_text("aten/src/ATen/Apply.h", "#pragma once", "#pragma once\n// edited")
    project.build_with_cmake()
    assert {path.read_bytes() for path in project.root.glob("other*/_C*")} == {b"0.1.0a0\n"}
    assert project.compute_sum() == 3


def test_registration_moves_to_a_new_target_python(reconfigurable_project, tmp_path):
    project = reconfigurable_project
    new_python = create_venv(tmp_path / "other")
    project.run_forge("configure", "--python", new_python)
    project.run_forge("build")
    assert project.evaluate_expression("_C.add([1], [2], False)", new_python) == [3]
    assert not project.python.with_name("tinytorchrun").exists()

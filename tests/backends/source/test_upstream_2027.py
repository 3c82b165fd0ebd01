"""The behaviours of PyTorch's main that `examples/tinytorch-2027` imitates."""

import json
import platform
import re
import zipfile
from unittest.mock import MagicMock

import pytest
from shared_build import SharedBuild, parse_build_steps
from support import ExampleProject, write_file

from torchforge.backends.source import priority_targets
from torchforge.project.project import Project as ForgeProject
from torchforge.runtime.workspace import read_cmake_cache
from torchforge.workflows.worktrees.secondary_checkout import SecondaryCheckout

pytestmark = pytest.mark.slow
OVERLAYS = ("tinytorch-scikit-build", "tinytorch-2027")


@pytest.fixture
def project(tmp_path):
    return SharedBuild.from_example(tmp_path, *OVERLAYS)


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    """A built project whose metadata lists the licence of a submodule that is not checked out."""
    project = SharedBuild.from_example(tmp_path_factory.mktemp("built"), *OVERLAYS)
    write_file(project.root / ".gitmodules", '[submodule "aiter"]\n\tpath = third_party/aiter\n')
    project.replace_text("pyproject.toml", '["README.md"]', '["README.md", "third_party/aiter/3rdparty/ck/LICENSE"]')
    project.commit_all()
    project.run_forge("configure", "--preset", "cpu")
    project.run_forge("build")
    return project


def read_user_presets(project):
    return {entry["name"]: entry for entry in project.read_presets("CMakeUserPresets.json")["configurePresets"]}


def test_preset_with_upstream_name_uses_separate_build_directory(built_project):
    assert built_project.compute_sum() == 3
    assert [path.name for path in (built_project.root / "build").iterdir()] == ["forge-cpu"]
    assert built_project.run_git("status", "--porcelain") == ""
    listing = built_project.run_forge_json("presets")
    assert (listing["active"], listing["written"]) == ("cpu", ["cpu"])


def test_inherits_variables_of_upstream_preset(built_project):
    assert read_user_presets(built_project)["forge-cpu"]["inherits"] == "cpu"
    cache = read_cmake_cache(built_project.root / "build/forge-cpu")
    assert cache["TINY_HOME"] == "tinytorch"
    assert "USE_BOUNDS_CHECKS" in cache["FORGE_VERIFY"].split(";")
    assert not built_project.has_bounds_checks()


def test_cmake_build_after_forge_build_does_nothing(built_project):
    assert built_project.run_forge_json("configure", "--preset", "cpu")["cmake_preset"] == "forge-cpu"
    assert parse_build_steps(built_project.run_cmake("--build", "--preset", "forge-cpu")) == []


def test_backend_variables_reach_cmake(built_project):
    cache = read_cmake_cache(built_project.root / "build/forge-cpu")
    assert (cache["SKBUILD_PROJECT_NAME"], cache["SKBUILD_STATE"]) == ("tinytorch", "editable")
    assert cache["Python3_EXECUTABLE"] == str(built_project.python)
    assert cache["SKBUILD_SCRIPTS_DIR"] == str(built_project.root / ".forge/wheel/scripts")


def test_sources_are_not_scanned_for_modules(built_project):
    build_directory = built_project.root / "build/forge-cpu"
    assert read_cmake_cache(build_directory)["CMAKE_CXX_SCAN_FOR_MODULES"] == "OFF"
    assert "dyndep" not in (build_directory / "build.ninja").read_text()


def test_submodule_cannot_replace_compiler_launcher(built_project):
    build_directory = built_project.root / "build/forge-cpu"
    launchers = re.findall(r"^  LAUNCHER = (.*)", (build_directory / "build.ninja").read_text(), re.M)
    assert launchers
    assert [launcher for launcher in launchers if "launcher.compile" not in launcher] == []
    assert "launcher.compile" in read_cmake_cache(build_directory)["CMAKE_CXX_COMPILER_LAUNCHER"]


def test_first_steps_of_cold_build_are_valid_targets(built_project, monkeypatch):
    monkeypatch.setattr(priority_targets, "_MIN_OBJECT_COUNT", 1)
    targets = priority_targets.select_sample_targets(built_project.root / "build/forge-cpu")
    assert targets
    assert parse_build_steps(built_project.run_cmake("--build", "--preset", "forge-cpu", "--target", *targets)) == []


def test_reconfigure_does_not_find_installed_headers(built_project):
    assert (built_project.root / "tinytorch/include/ATen/Context.h").exists()
    built_project.run_forge("configure", "--preset", "cpu", "--fresh")
    assert read_cmake_cache(built_project.root / "build/forge-cpu")["TINY_SEARCHED_INCLUDE_DIR"].endswith("NOTFOUND")


def test_metadata_that_cmake_installs_is_registered_and_packed(built_project):
    (dist_info,) = built_project.python.parents[1].rglob("tinytorch-*.dist-info")
    assert (dist_info / "top_level.txt").read_text() == "tinytorch\n"
    built_project.run_forge_json("wheel")
    (wheel_path,) = built_project.root.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        licences = {name.partition("/licenses/")[2] for name in wheel.namelist() if "/licenses/" in name}
    assert licences == {"README.md", "fetched/version.txt"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="a -dev preset omits vector variants only on x86-64")
def test_dev_preset_compiles_fbgemm_vector_kernels(project):
    # The preset disables AVX2 by itself only on a processor that lacks it.
    project.run_forge("configure", "--preset", "cpu-dev", "-D", "CXX_AVX2_FOUND=OFF", "-D", "FORGE_PRECOMPILE=0")
    build_directory = project.root / "build/cpu-dev"
    cache = read_cmake_cache(build_directory)
    assert (cache["CXX_AVX2_FOUND"], cache["CXX_AVX512_FOUND"]) == ("OFF", "OFF")
    # The link fails if either kernel is omitted.
    project.run_cmake("--build", build_directory, "--target", "fbgemm_dispatch")
    assert (build_directory / "bin/fbgemm_dispatch").exists()


def test_presets_record_environment_variables_that_cmake_reads(project):
    shell_variables = {"USE_CPU_VECTORIZATION": 0, "BLIS_HOME": "/opt/blis"}
    defines = ("-D", "BUILD_IGNORE_SVE_UNAVAILABLE=1", "-D", "TINY_PROTOC=ON")
    project.run_forge("configure", "--preset", "cpu-reldeb", *defines, **shell_variables)
    report = project.root / "build/cpu-reldeb/environment.txt"
    expected = "blis=/opt/blis;scalar;ignore-sve;TINY_PROTOC=ON"
    assert report.read_text() == expected

    other_shell_variables = {"USE_CPU_VECTORIZATION": 1, "BLIS_HOME": "/other", "TINY_PROTOC": "other"}
    project.run_cmake("--preset", "cpu-reldeb", "--fresh", **other_shell_variables)
    assert report.read_text() == expected

    project.run_forge("build", "--compile-only", "placeholder", BLIS_HOME="/opt/newer")
    assert report.read_text() == expected.replace("/opt/blis", "/opt/newer")

    project.run_forge("configure", "--preset", "cpu-reldeb")
    project.run_cmake("--preset", "cpu-reldeb", BUILD_IGNORE_SVE_UNAVAILABLE=1, **other_shell_variables)
    assert report.read_text() == "blis=;TINY_PROTOC="


def test_secret_in_environment_variable_is_used_but_not_stored(project):
    url = "https://user:dummy-password@example.invalid"
    project.run_forge("configure", "--preset", "cpu", BLIS_HOME=url)
    assert url in (project.root / "build/forge-cpu/environment.txt").read_text()
    for name in ("CMakeUserPresets.json", ".forge/state.json"):
        assert "dummy-password" not in (project.root / name).read_text()


def test_pytorch_variant_selects_preset(project):
    plan = project.run_forge_json("configure", "--dry-run", PYTORCH_VARIANT="cpu")
    assert (plan["preset"], plan["build_dir"]) == ("cpu", str(project.root / "build/forge-cpu"))
    # The tree's backend would reject this variant, but --preset overrides it.
    plan = project.run_forge_json("configure", "--dry-run", "--preset", "cpu-debug", PYTORCH_VARIANT="cu130")
    assert plan["preset"] == "cpu-debug"
    assert any("PYTORCH_VARIANT=cu130" in finding["cause"] for finding in plan["findings"])


def test_presets_stay_valid_across_branches_with_and_without_upstream_presets(tmp_path):
    project = SharedBuild.from_example(tmp_path, "tinytorch-scikit-build")
    project.run_git("switch", "-qc", "newer")
    newer_project = ExampleProject.from_example(tmp_path / "newer", *OVERLAYS)
    for name in ("CMakePresets.json", "pyproject.toml"):
        write_file(project.root / name, (newer_project.root / name).read_text())
    project.commit_all()
    project.run_forge("configure", "--preset", "cpu-debug")

    project.run_git("switch", "-q", "main")
    project.run_forge("configure", "--preset", "cpu")
    assert {name: entry.get("inherits") for name, entry in read_user_presets(project).items()} == {
        "cpu-debug": None,
        "cpu": None,
    }

    project.run_git("switch", "-q", "newer")
    findings = project.run_forge_json("configure")["findings"]
    assert list(read_user_presets(project)) == ["cpu-debug", "forge-cpu"]
    assert "build-directory-shared-with-pip" in [finding["kind"] for finding in findings]
    assert (project.root / "build/cpu/build.ninja").exists()
    assert json.loads(project.run_git("show", "HEAD:CMakePresets.json")) == project.read_presets()


def test_configures_worktree_at_commit_without_upstream_presets(project):
    project.run_git("rm", "-q", "CMakePresets.json")
    project.commit_all()
    project.run_git("revert", "--no-edit", "HEAD")
    project.run_forge("configure", "--preset", "cpu-debug")
    backend = ForgeProject(project.root, MagicMock()).require_configured_backend()
    worktree = SecondaryCheckout(backend, project.root.parent / "side")
    worktree.check_out_commit(project.run_git("rev-parse", "HEAD~").strip())
    assert (worktree.configure_build(backend.state.request).configuration.build_dir / "build.ninja").exists()


def test_clean_keeps_pip_build_directory(project):
    cache = write_file(project.root / "build/cpu/CMakeCache.txt", "SKBUILD:STRING=2\n")
    project.run_forge("configure", "--preset", "cpu")
    project.run_forge("clean", "--all")
    assert cache.read_text() == "SKBUILD:STRING=2\n"
    assert not (project.root / ".forge").exists()

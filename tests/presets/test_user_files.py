"""`forge configure` preserves the user's presets, editor files and variable values."""

import codecs
import json
from types import SimpleNamespace

import pytest
from support import ExampleProject, run_command, write_file

pytestmark = pytest.mark.slow
USER_PRESETS = {
    "version": 4,
    "vendor": {"me": "caf\u00e9"},
    "configurePresets": [{"name": "mine", "generator": "Ninja"}],
}
USER_CLANGD_CONFIG = "Index:\n  Background: Skip\n"
SPECIAL_CHARACTERS = 'a ${sourceDir} $env{HOME} "b" \\ $(touch x) ;caf\u00e9'


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """A project with tracked user files, configured from a git hook of another repository."""
    directory = tmp_path_factory.mktemp("configured")
    project = ExampleProject.from_example(directory)
    write_file(project.root / "CMakePresets.json", json.dumps(USER_PRESETS))
    write_file(project.root / ".clangd", USER_CLANGD_CONFIG)
    project.commit_all()
    run_command("git", "init", "-q", directory / "other")
    other_git_directory = directory / "other/.git"
    arguments = ["-D", f"NOTE={SPECIAL_CHARACTERS}", "--skip-check", "unexpanded-variable"]
    result = project.run_forge("configure", *arguments, GIT_DIR=other_git_directory)
    return SimpleNamespace(project=project, stderr=result.stderr, other_git_directory=other_git_directory)


def test_tracked_presets_file_is_not_modified(configured):
    project = configured.project
    project.run_forge("build")
    assert project.read_presets("CMakeUserPresets.json")["configurePresets"][0]["name"] == "auto"
    assert project.run_git("status", "--porcelain") == ""


def test_user_clangd_config_is_preserved(configured):
    root = configured.project.root
    assert "editor-file-kept" in configured.stderr
    assert (root / ".clangd").read_text() == USER_CLANGD_CONFIG
    assert json.loads((root / "compile_commands.json").read_text())


def test_variable_value_reaches_cmake_cache_unexpanded(configured):
    assert f"={SPECIAL_CHARACTERS}\n" in (configured.project.root / "build/auto/CMakeCache.txt").read_text()


def test_git_dir_exported_to_hook_is_ignored(configured):
    assert "torchforge" not in (configured.other_git_directory / "info/exclude").read_text()
    assert configured.project.run_git("status", "--porcelain") == ""


def test_user_presets_with_bom_and_crlf_survive_configure_and_clean(example):
    content = codecs.BOM_UTF8 + json.dumps(USER_PRESETS, indent=1).replace("\n", "\r\n").encode()
    (example.root / "CMakePresets.json").write_bytes(content)
    example.run_forge("configure", "--preset", "cpu")
    example.run_forge("configure", "--preset", "cpu-debug")
    assert [entry["name"] for entry in example.read_presets()["configurePresets"]] == ["mine", "cpu", "cpu-debug"]
    listing = example.run_forge_json("presets")
    assert listing["written"] == ["cpu", "cpu-debug"]
    assert listing["active"] == "cpu-debug"
    example.run_forge("clean", "--all")
    assert {key: value for key, value in example.read_presets().items() if value} == USER_PRESETS


@pytest.mark.parametrize(
    ("text", "expected_kind"),
    [
        ('{"version": 3, // mine\n}', "presets-file-broken"),
        ("", "presets-file-broken"),
        ('{"version": 3, "configurePresets": {}}', "presets-file-broken"),
        ('{"version": 3, "vendor": {}, "vendor": {}}', "presets-file-broken"),
        ('{"version": 3, "configurePresets": [{"name": "cpu"}]}', "preset-name-taken"),
    ],
)
def test_presets_file_that_cannot_be_preserved_is_not_modified(example, text, expected_kind):
    path = write_file(example.root / "CMakePresets.json", text)
    document = example.run_forge_json("configure", "--preset", "cpu", check=False)
    assert document["findings"][0]["kind"] == expected_kind
    assert path.read_text() == text


def test_inheriting_user_preset_is_independent_and_survives_clean(example):
    example.run_forge("configure", "--preset", "cpu")
    example.run_forge("build")
    presets = example.read_presets()
    user_preset = {"name": "mine", "inherits": "cpu", "cacheVariables": {"USE_BOUNDS_CHECKS": "0"}}
    presets["configurePresets"].append(user_preset)
    write_file(example.root / "CMakePresets.json", json.dumps(presets))
    run_command("cmake", "--preset", "mine", cwd=example.root)
    example.run_forge("build")
    assert "USE_BOUNDS_CHECKS 1" in (example.root / "tinytorch/include/ATen/Config.h").read_text()
    assert example.run_git("status", "--porcelain") == "?? CMakePresets.json\n", "git would overwrite an ignored file"
    example.run_forge("clean", "--all")
    assert [entry["name"] for entry in example.read_presets()["configurePresets"]] == ["cpu", "mine"]
    example.run_forge("configure")

"""End to end: forge neither prints nor stores a secret from the settings."""

import json

import pytest

SECRET = "dummy-s3cret"


def assert_secret_is_hidden(example, results):
    assert [result.args for result in results if SECRET in result.stdout + result.stderr] == []
    assert [file for file in example.root.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []


def test_secret_in_settings_is_neither_printed_nor_stored(example):
    variables = {
        "BUILD_TOKEN": SECRET,
        "USE_PROXY": f"http://bob:{SECRET}@proxy.invalid",
        "BUILD_HOOK": f"x/{SECRET}",
        "CMAKE_MIRROR_PASSWORD": SECRET,
    }
    configure = example.run_forge("configure", "--preset", "cpu", "--json", "-v", **variables)
    assert "BUILD_HOOK" in configure.stderr
    status = example.run_forge("status", **variables)
    json_status = example.run_forge("status", "--json", **variables)
    assert json.loads(json_status.stdout)["outdated_because"] is None
    report = example.run_forge("doctor", "--report", **variables)

    rejections = [
        example.run_forge("configure", "--json", "-D", f"MIRROR=https://a:{SECRET}@m.invalid", check=False),
        example.run_forge("configure", "--json", check=False, CXXFLAGS=f"-DTOKEN={SECRET}"),
    ]
    for result in rejections:
        assert json.loads(result.stdout)["findings"][0]["kind"] == "secret-exposed"
    assert_secret_is_hidden(example, [configure, status, json_status, report, *rejections])


@pytest.mark.parametrize("name", ["FORGE_FARM_TOKEN", "FORGE_REMOTE_CACHE_PASSWORD"])
def test_rejects_secret_as_cmake_variable_without_printing_it(example, name):
    result = example.run_forge("configure", "--json", "-D", f"{name}={SECRET}", check=False)
    assert "secret-exposed" in result.stderr
    assert not (example.root / "CMakePresets.json").exists()
    assert_secret_is_hidden(example, [result])


def test_path_in_variable_that_tree_uses_is_a_setting(example):
    example.replace_text("CMakeLists.txt", "add_subdirectory(aten)", "if(USE_LLVM)\nendif()\nadd_subdirectory(aten)")
    variables = {"USE_LLVM": "/opt/llvm-19", "USE_LL": "/opt/other"}
    configure = example.run_forge("configure", "--preset", "cpu", **variables)
    assert "USE_LLVM" not in configure.stderr
    cache = (example.root / "build/cpu/CMakeCache.txt").read_text()
    assert "=/opt/llvm-19\n" in cache
    assert "/opt/other" not in cache
    assert example.run_forge_json("status", **variables)["outdated_because"] is None

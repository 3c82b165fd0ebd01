"""The cache script, run by plain `python` before it imports a stand-in for torch."""

import json
import sys

import pytest
from support import run_command, write_file

from torchforge.runtime.torch_cache_script import create_startup_members, get_installed_script_path, write_cache_script

JITERATOR_SOURCE = "aten/src/ATen/native/cuda/jit_utils.cpp"
PRINT_STATE = """
import json, os, site
site.addsitedir("site")
from torch.utils import cpp_extension
print(json.dumps({**os.environ, "include_paths": cpp_extension.include_paths("cpu")}))
"""


@pytest.fixture
def root(tmp_path):
    write_file(tmp_path / "torch/__init__.py")
    write_file(tmp_path / "torch/utils/cpp_extension.py", "def include_paths(device_type): return [device_type]")
    write_file(tmp_path / JITERATOR_SOURCE, "options")
    for name, content in create_startup_members(tmp_path, "torch").items():
        write_file(tmp_path / "site" / name, content.decode())
    return tmp_path


def build_and_import(root, headers="original", code="original", **variables):
    write_cache_script(
        get_installed_script_path(root),
        root=root,
        build_dir=root / "build",
        package_directory=root / "torch",
        code_signatures=[code],
        header_signatures=[headers],
        describe_headers=lambda: headers,
    )
    return json.loads(run_command(sys.executable, "-S", "-c", PRINT_STATE, cwd=root, env=variables).stdout)


def list_changed_names(before, after):
    return {name for name in before if before[name] != after[name]} - {"FORGE_CACHE_KEYS"}


def test_each_cache_misses_only_after_an_edit_that_concerns_it(root):
    original = build_and_import(root)
    assert original["include_paths"][0] == "cpu"
    assert list_changed_names(original, build_and_import(root, code="edited")) == {"TORCH_COMPILE_CACHE_KEY_TAG"}
    assert list_changed_names(original, build_and_import(root, headers="edited")) == {
        "TORCH_COMPILE_CACHE_KEY_TAG",
        "TORCH_EXTENSIONS_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "include_paths",
    }
    write_file(root / JITERATOR_SOURCE, "other options")
    assert list_changed_names(original, build_and_import(root)) == {"PYTORCH_KERNEL_CACHE_PATH"}


def test_users_values_are_kept_as_prefixes_without_accumulating_keys(root):
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(root / "mine"), "TORCH_COMPILE_CACHE_KEY_TAG": "mine"}
    parent = build_and_import(root, **variables)
    assert all(parent[name].startswith(value) and parent[name] != value for name, value in variables.items())
    del parent["include_paths"]
    assert build_and_import(root, "edited", **parent) == build_and_import(root, "edited", **variables)


def test_precompiled_header_is_removed_after_a_header_edit_only(root):
    build_and_import(root)
    precompiled_header = write_file(root / "torch/include/torch/extension.h.gch")
    build_and_import(root, code="edited")
    assert precompiled_header.exists()
    build_and_import(root, headers="edited")
    assert not precompiled_header.exists()

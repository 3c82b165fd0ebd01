"""Configures the PyTorch checkout that FORGE_REAL_TREE names, and compiles a kernel in it.

The tests work on a copy, with the settings of the shell that started pytest (CUDA_HOME, USE_*, ...).
FORGE_REAL_PYTHON names a Python that has PyTorch's build requirements, and FORGE_REAL_PRESET the CUDA preset.
"""

import json
import os
import re
import shutil
import sys
from itertools import chain
from pathlib import Path

import pytest
from real_tree import list_generated_entries
from services import start_redis
from support import ExampleProject, run_command

pytestmark = pytest.mark.real_tree
CUDA_KERNEL = "aten/src/ATen/native/cuda/ActivationSiluKernel.cu"
CPU_KERNEL = "aten/src/ATen/native/cpu/LerpKernel.cpp"


class SourceTree(ExampleProject):
    def __init__(self, root, shell):
        super().__init__(root, Path(shell.get("FORGE_REAL_PYTHON", sys.executable)))
        self.shell = shell

    def get_environment(self, **variables):
        isolated_variables = {
            name: os.environ[name]
            for name in ("CCACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR")
            if name in os.environ
        }
        return {**self.shell, **isolated_variables, **{name: str(value) for name, value in variables.items()}}

    def configure(self, preset, *arguments):
        return self.run_forge_json("configure", "--preset", preset, "--python", self.python, *arguments)

    def find_object(self, plan, source):
        entries = json.loads(Path(plan["build_dir"], "compile_commands.json").read_text())
        return next(entry["output"] for entry in entries if entry["file"].endswith(source))


@pytest.fixture(scope="module")
def tree(tmp_path_factory, host_environment):
    if "FORGE_REAL_TREE" not in host_environment:
        pytest.skip("set FORGE_REAL_TREE to a PyTorch checkout")
    yield from copy_tree(tmp_path_factory.mktemp("real") / "pytorch", host_environment)


def copy_tree(root, host_environment):
    source = Path(host_environment["FORGE_REAL_TREE"])
    generated = list_generated_entries(source)
    shutil.copytree(
        source, root, symlinks=True, ignore=lambda directory, names: generated if Path(directory) == source else ()
    )
    yield SourceTree(root, host_environment)
    shutil.rmtree(root)


@pytest.fixture
def cuda(tree):
    preset = tree.shell.get("FORGE_REAL_PRESET", "cu121-sm90")
    if "CUDA_HOME" not in tree.shell:
        pytest.skip(f"set CUDA_HOME to the toolkit for {preset}")
    return tree.configure(preset)


def run_cuobjdump(plan, *arguments):
    return run_command(Path(plan["dependencies"]["cuda"]["root"], "bin/cuobjdump"), *arguments).stdout


def test_cpu_dev_configures_with_one_vector_variant_and_no_optimisation(tree):
    before = tree.run_git("status", "--porcelain")
    plan = tree.configure("cpu-dev")
    entries = json.loads(Path(plan["build_dir"], "compile_commands.json").read_text())
    commands = [entry["command"] for entry in entries if "LerpKernel.cpp." in entry["file"]]
    assert commands
    assert all(re.findall(r" -O\w", command)[-1] == " -O0" for command in commands)
    assert not any("CPU_CAPABILITY=AVX512" in command for command in commands)
    assert tree.run_git("status", "--porcelain") == before


def test_cmake_links_every_selected_library(tree, cuda):
    cache = dict(re.findall(r"^(\w+):\w+=(.*)", Path(cuda["build_dir"], "CMakeCache.txt").read_text(), re.M))
    graph = Path(cuda["build_dir"], "build.ninja").read_text()
    selected = {name: install for name, install in cuda["dependencies"].items() if install}
    assert set(tree.shell.get("FORGE_REAL_EXPECT", "cuda").split()) <= selected.keys()
    for name, library in {
        "cuda": "cudart",
        "cudnn": "cudnn",
        "nccl": "nccl",
        "magma": "magma",
        "mkl": "mkl_core",
    }.items():
        if name in selected and selected[name]["origin"] != "bundled":
            assert cache.get(f"USE_{name.upper()}", "ON") == "ON"
            linked = set(re.findall(rf"/[^\s,:]+/lib{library}\.(?:so|a)", graph))
            assert linked
            assert all(Path(file).resolve().is_relative_to(Path(selected[name]["root"]).resolve()) for file in linked)


def test_cuda_kernel_compiles_only_for_preset_architectures(tree, cuda):
    tree.run_forge("build", "--compile-only", CUDA_KERNEL)
    compiled = tree.find_object(cuda, CUDA_KERNEL)
    requested = re.findall(r"\d+a?", cuda["cuda_arch_list"].replace(".", ""))
    assert set(re.findall(r"sm_(\w+)\.cubin", run_cuobjdump(cuda, "-lelf", compiled))) == set(requested)
    assert "BFloat16" in run_cuobjdump(cuda, "-res-usage", compiled)

    tree.run_forge("build", "--compile-only", CUDA_KERNEL, "--dtypes", "float,half")
    kernels = run_cuobjdump(cuda, "-res-usage", compiled)
    assert ("Half" in kernels, "BFloat16" in kernels) == (True, False)
    assert tree.run_forge_json("status")["dtypes"] == {CUDA_KERNEL: ["Float", "Half"]}


@pytest.mark.parametrize("source", ["aten/src/ATen/native/Lerp.cpp", CPU_KERNEL, CUDA_KERNEL])
def test_clangd_resolves_every_include(tree, source):
    clangd = next(filter(None, map(shutil.which, ("clangd", "clangd-19", "clangd-16"))), None)
    if (
        clangd is None
        or not (tree.root / "compile_commands.json").exists()
        or not tree.run_forge_json("status")["cuda_arch_list"]
    ):
        pytest.skip("needs clangd, and the generated headers of the kernel test")
    report = run_command(clangd, f"--check={source}", "--check-lines=1", cwd=tree.root, check=False).stderr
    assert "Building AST" in report
    assert re.findall(r"^E\[.*(?:pp_file_not_found|drv_).*", report, re.M) == []


@pytest.mark.thorough
def test_aten_sources_compile_on_a_farm(tree, cuda, farm):
    plan = tree.configure(cuda["preset"], *farm.flags)
    sources = ["aten/src/ATen/native/Lerp.cpp", CUDA_KERNEL]
    result = tree.run_forge("build", "--compile-only", *sources, CCACHE_RECACHE=1)
    assert ("2 remote, 0 local" in result.stdout, "warning" in result.stderr) == (True, False), result.stderr
    assert "lerp" in run_command("nm", "--defined-only", tree.find_object(plan, sources[0])).stdout
    assert "silu" in run_cuobjdump(plan, "-res-usage", tree.find_object(plan, CUDA_KERNEL))


@pytest.mark.thorough
def test_second_checkout_gets_c10_from_redis(tree, host_environment, tmp_path):
    server = start_redis(tmp_path, "hunter2")
    try:
        for index, checkout in enumerate(chain([tree], copy_tree(tmp_path / "else/where", host_environment))):
            checkout.configure("cpu-dev", "--remote-cache", f"redis://:hunter2@127.0.0.1:{server.port}")
            output = checkout.run_forge("build", "--compile-only", "c10", CCACHE_DIR=tmp_path / f"cache{index}").stdout
    finally:
        server.kill()
    objects, hits = map(int, re.search(r"(\d+) objects, \d+ from the cache \((\d+) shared", output).groups())
    assert hits >= 0.95 * objects > 50

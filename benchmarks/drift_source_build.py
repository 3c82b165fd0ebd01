"""Compares what forge's source build assumes about PyTorch with a real checkout that forge has configured.

`upstream_drift.py` calls `check_source_build_assumptions` for each of its commits.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from torchforge.backends.planning import create_source_plan, read_plan_inputs
from torchforge.backends.source.priority_targets import select_sample_targets
from torchforge.backends.state import load_state
from torchforge.checkout import nccl_ep
from torchforge.checkout.operator_overrides import find_overridden_operators
from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.diagnose.checks.submodules import classify_submodules, read_conditions
from torchforge.presets.presets_file import read_tree_presets
from torchforge.resolve.plan import Plan
from torchforge.runtime.incremental.manifest import read_edges
from torchforge.settings.preset_names import is_variant_name
from torchforge.settings.variables import is_setting
from torchforge.tools import git
from torchforge.tools.git_submodules import iter_declared_submodules


def check_source_build_assumptions(root: Path, build_directory: Path) -> list[str]:
    """Return one line per mismatch between forge and the checkout at `root`; an empty list if there is none."""
    state = load_state(root)
    plan = create_source_plan(read_plan_inputs(root, state.request, os.environ))
    return [
        *check_submodules(plan, build_directory),
        *check_nccl_ep(root),
        *check_settings(root),
        *check_graph(root, build_directory, state.configuration.ninja_program),
        *check_package(plan, build_directory, state.configuration.get_build_environment()),
    ]


def check_submodules(plan: Plan, build_directory: Path) -> Iterator[str]:
    root, usage = plan.checkout.root, classify_submodules(plan)
    used = {*usage.required, *usage.unknown, *usage.nested}
    compile_commands = json.loads((build_directory / "compile_commands.json").read_text())
    sources = {os.path.normpath(entry["file"]) for entry in compile_commands}
    conditions = read_conditions()
    for path in iter_declared_submodules(root):
        if path not in used and any(source.startswith(f"{root / path}/") for source in sources):
            yield f"submodules.toml: the build compiles sources of {path}, which forge takes for unused"
        for option in re.findall(r"\b(?:USE|BUILD)_\w+", " ".join(conditions.get(path, ()))):
            if option not in plan.checkout.cmake_identifiers:
                yield f"submodules.toml: {path} depends on {option}, which the tree does not have"


def check_nccl_ep(root: Path) -> Iterator[str]:
    if "GIT_REPOSITORY" in read_text_if_readable(root / nccl_ep.CMAKE_MODULE):
        source = nccl_ep.read_nccl_ep_source(root)
        if source is None or not source.revision:
            yield f"nccl_ep.py: {nccl_ep.CMAKE_MODULE} clones a repository, and forge cannot read which"


def check_settings(root: Path) -> Iterator[str]:
    forwarding = read_text_if_readable(root / "cmake/EnvVarForwarding.cmake")
    for alias in re.findall(r'^\s*"(\w+)=\w+"$', forwarding, re.M):
        if not is_setting(alias):
            yield f"settings/variables.py: the tree forwards the environment variable {alias}, which is no setting"
    for name, entry in read_tree_presets(root).items():
        if not entry.get("hidden") and not is_variant_name(name) and not re.match("rocm|xpu", name):
            yield f"settings/names.py: forge cannot build the tree's preset {name}"


def check_graph(root: Path, build_directory: Path, ninja: str) -> Iterator[str]:
    """Check that the overrides in forge's CMake modules still match the commands that they are written for."""
    for edge in read_edges(str(build_directory)):
        command = edge.get_variable("COMMAND")
        if re.search(r"torchgen\.gen\b|generate_code\.py|gen_pyi\b", command) and "steps.traced" not in command:
            yield f"Overrides.cmake: the generator of {edge.outputs[0]} is not traced"
        if (
            "_COMPILER_" in edge.rule
            and "launcher.compile" not in edge.get_variable("LAUNCHER")
            and "ASM" not in edge.rule
        ):
            yield f"Launcher.cmake: {edge.outputs[0]} is compiled without forge's launcher"
        if edge.get_variable("dyndep"):
            yield f"cmake_inputs.py: {edge.outputs[0]} is scanned for C++ modules"
    if not re.search(r"^build forge/version\.stamp", (build_directory / "build.ninja").read_text(), re.M):
        yield "Overrides.cmake: no target writes version.py under the name that forge expects"
    wrappers = glob_sorted(build_directory, "aten/src/ATen/native/cpu/*.DEFAULT.cpp")
    if not wrappers or any(str(root) in wrapper.read_text() for wrapper in wrappers):
        yield "Overrides.cmake: the CPU kernels' wrappers are absent, or name the checkout's absolute path"
    query = subprocess.run(
        [ninja, "-t", "query", *select_sample_targets(build_directory)], cwd=build_directory, capture_output=True
    )
    if query.returncode:
        yield f"first_steps.py: {query.stderr.decode().strip()}"
    if untracked := git.check_output(root, "status", "--porcelain", "--ignore-submodules=all"):
        yield f"checkout/outputs.py: configuring changed `git status`: {' '.join(untracked.split())}"


def check_package(plan: Plan, build_directory: Path, environment: dict[str, str]) -> Iterator[str]:
    checkout = plan.checkout
    try:
        metadata = checkout.build_system.read_metadata(plan.machine.python.executable, environment)
    except ForgeError as error:
        yield f"The package's metadata cannot be made: {error.findings[0].evidence}"
    else:
        if "Requires-Dist: sympy" not in metadata["METADATA"]:
            yield "The package's metadata lacks the run-time requirements"
    for script in glob_sorted(build_directory, "**/cmake_install.cmake"):
        for wheel_tree in set(re.findall(r"\.forge/wheel/(data|headers|scripts)\b", script.read_text())):
            yield f"wheel_packing.py: {script} installs into the wheel's {wheel_tree}, which forge does not pack"
    has_overrides = any(
        "register_op_override" in file.read_text() for file in glob_sorted(checkout.root, "torch/_native/ops/**/*.py")
    )
    if has_overrides and not find_overridden_operators(checkout.root, checkout.package):
        yield "checkout/overrides.py: torch/_native overrides operators, and forge finds none"

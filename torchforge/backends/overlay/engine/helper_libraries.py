"""Builds the libraries that some Python tests load, and that only a source build with BUILD_TEST has.

They are compiled like extensions, against the headers of the torch that `forge run` imports. The import hook asks
for one when a test looks for it.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.build_context import BuildContext
from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.cmake_model.evaluator import trace_commands
from torchforge.backends.overlay.engine.cmake_model.targets import SOURCES, TargetGraph
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.backends.overlay.engine.ninja_file import COMPILE_RULE, OverlayStep, RunNinja
from torchforge.backends.overlay.engine.stages.analyze import analyze_edits
from torchforge.backends.overlay.engine.step_runner import StepRunner
from torchforge.common.errors import ForgeError
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature
from torchforge.runtime.locks import acquire_lock
from torchforge.tools import git
from torchforge.tools.process import run_captured

_TEST_DIRECTORY = "test/"
_LINK_TIMEOUT_SECONDS = 600
_SECONDS_PER_SOURCE = 15

LibraryDefinitions = dict[str, tuple[list[str], list[str]]]
"""The sources and the macro definitions of each library, by CMake target name."""


def _read_helper_libraries(config: OverlayConfig) -> LibraryDefinitions:
    """Return the shared libraries that the CMake files in `test/` define for this wheel."""
    test_files = git.list_tracked_files(config.root, [_TEST_DIRECTORY]) or ()
    build_files = sorted(path for path in test_files if path.endswith("/CMakeLists.txt"))

    def evaluate_build_files() -> LibraryDefinitions:
        context = BuildContext.from_tree(read_tree(config))
        options = context.baseline.cmake_options | {"BUILD_TEST": "ON"}
        trace = trace_commands(context.tree.read_current_text, options, {*context.tree.base_files, *build_files})
        graph = TargetGraph(trace)
        definitions = {}
        for traced in trace:
            is_library = traced.command.name == "add_library" and "SHARED" in traced.expanded_arguments
            if is_library and traced.may_take_effect and traced.directory.startswith(_TEST_DIRECTORY):
                name = traced.expanded_arguments[0]
                sources = [path for path in graph.targets[name].properties[SOURCES] if path.endswith(".cpp")]
                definitions[name] = (sources, list(graph.get_macros(name).values()))
        return definitions

    key = compute_json_digest([[path, get_file_signature(config.root / path)] for path in build_files])
    return get_or_compute(config, "helper-libraries", evaluate_build_files, key)


def build_helper_library(
    config: OverlayConfig, file_name: str, create_ninja_runner: Callable[[Path], RunNinja]
) -> Path | None:
    """Bring the library `file_name` up to date and return its path, or None if the tests have no such target.

    `create_ninja_runner` returns the function that runs ninja in a directory.
    """
    name = file_name.removeprefix("lib").removesuffix(".so")
    definition = _read_helper_libraries(config).get(name)
    if definition is None:
        return None
    library_config = replace(config, build_dir=config.work_directory / "helpers" / name)
    directory = library_config.work_directory
    steps = _create_steps(config, *definition)
    objects = [directory / step.output for step in steps]
    with acquire_lock(directory / "lock"):
        StepRunner(library_config, create_ninja_runner(directory)).run_steps(steps)
        library = directory / compute_json_digest(list(map(get_file_signature, objects))) / file_name
        if not library.exists():
            for outdated_library in directory.glob(f"*/{file_name}"):
                shutil.rmtree(outdated_library.parent)
            _link_objects(config, objects, library)
    return library


def _create_steps(config: OverlayConfig, sources: Sequence[str], macros: Sequence[str]) -> list[OverlayStep]:
    context = BuildContext.from_tree(read_tree(config))
    options = context.baseline.cmake_model["targets"][torch_layout.CPU]["cxx_options"]
    include_directory = config.mirror_directory / torch_layout.PACKAGE / "include"
    command = [*config.get_list("CMAKE_CXX_COMPILER_LAUNCHER"), config.get_value("CMAKE_CXX_COMPILER"), "-fPIC"]
    command += [option for option in options if option.startswith("-std=")]
    command += [flag for flag in context.baseline.compiler_flags if flag.startswith("-D")]
    command += [f"-D{macro}" for macro in macros if macro]
    command += [f"-I{include_directory / path}" for path in torch_layout.WHEEL_INCLUDE_ROOTS]
    command += [*analyze_edits(context).header_search.include_flags, *config.get_arguments("CMAKE_CXX_FLAGS")]
    return [
        OverlayStep(
            COMPILE_RULE,
            f"{path}.o",
            config.root / path,
            [*command, "-c", str(config.root / path)],
            f"Compiling {path}",
            _SECONDS_PER_SOURCE,
        )
        for path in sources
    ]


def _link_objects(config: OverlayConfig, objects: Sequence[Path], library: Path) -> None:
    library.parent.mkdir(exist_ok=True)
    wheel = read_tree(config).wheel
    targets = (torch_layout.CPU, torch_layout.C10, torch_layout.C10_CUDA, "torch")
    temporary_file = library.with_suffix(".partial")
    command = [config.get_value("CMAKE_CXX_COMPILER"), "-shared", *map(str, objects), "-Wl,--no-as-needed"]
    command += [str(path) for path in map(wheel.find_library, targets) if path]
    result = run_captured([*command, "-o", str(temporary_file)], timeout=_LINK_TIMEOUT_SECONDS)
    if not result.ok:
        cause = f"Linking {library.name} failed with exit status {result.status}."
        fix = "Fix the error that the linker reports, then build again."
        raise ForgeError("overlay-link-failed", cause, evidence=result.output.strip(), fix=fix)
    temporary_file.replace(library)

"""How the wheel was compiled, and from which sources. This is computed once for each wheel and base commit."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.analysis.roles import is_source
from torchforge.backends.overlay.engine.cache import get_or_compute_shared
from torchforge.backends.overlay.engine.cmake_model.evaluator import trace_commands
from torchforge.backends.overlay.engine.cmake_model.model import CMakeModel, create_model
from torchforge.backends.overlay.engine.cmake_model.targets import parse_macros
from torchforge.backends.overlay.engine.codegen.inputs import PredictedInputs, predict_inputs
from torchforge.backends.overlay.engine.definitions import complete_definitions, read_wheel_options
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.backends.overlay.engine.wheel import Wheel, WheelLibraries
from torchforge.common.versions import parse_version
from torchforge.runtime import disk_cache


@dataclass(frozen=True)
class Baseline:
    sources: list[str]
    """All sources of the base commit."""
    built_sources: set[str]
    """The sources for whose file name a library of the wheel has an object."""
    wheel_only_files: list[str]
    """The files that the wheel's build generated, relative to site-packages."""
    compiler_flags: list[str]
    cmake_options: dict[str, str]
    cmake_model: CMakeModel
    macros: dict[str, str]
    """The value of each macro that any library defines. These determine which `#include` directives are active."""
    variants: list[str]
    """The CPU variants that the wheel was built with, least capable first."""
    predicted_inputs: dict[str, PredictedInputs]
    """By generator name."""


def load_baseline(tree: SourceTree, libraries: WheelLibraries) -> Baseline:
    # `forge clean` and `support/sitecustomize.py` recognize an overlay's work directory by this file name.
    path = tree.config.work_directory / "baseline"
    fields = disk_cache.load_entry(path, tree.config.cache_key)
    if fields is None:
        fields = get_or_compute_shared(tree, "baseline", lambda: vars(_compute_baseline(tree, libraries)))
        disk_cache.save_entry(path, "outdated" if tree.has_concurrent_edits() else tree.config.cache_key, fields)
    return Baseline(**fields)


def _compute_baseline(tree: SourceTree, libraries: WheelLibraries) -> Baseline:
    wheel = tree.wheel
    compiler_flags = wheel.read_compiler_flags()
    cmake_options = read_wheel_options(wheel, libraries, compiler_flags)
    model = create_model(trace_commands(tree.read_base_text, cmake_options, tree.base_files), libraries.__contains__)
    model["definitions"] = complete_definitions(wheel, libraries, model)
    _add_default_standard(model, wheel)
    object_names: set[str] = set()
    for target in model["targets"].values():
        object_names.update(libraries[target["library"]].object_ranges)
    sources = sorted(filter(is_source, tree.base_files))
    linked_directories = tuple(f"{directory}/" for directory in torch_layout.WHEEL_DIRECTORIES)
    return Baseline(
        sources=sources,
        built_sources={path for path in sources if _has_object(path, object_names)},
        wheel_only_files=[
            path
            for path in wheel.list_files()
            if path not in tree.base_files and not path.startswith(linked_directories)
        ],
        compiler_flags=compiler_flags,
        cmake_options=cmake_options,
        cmake_model=model,
        macros=_collect_macros(wheel, compiler_flags, model),
        variants=[variant for variant in torch_layout.VARIANT_FLAGS if _has_variant(variant, object_names)],
        predicted_inputs={
            name: predict_inputs(name, rule, tree.base_files, tree.read_base_text)
            for name, rule in model["generators"].items()
        },
    )


def _add_default_standard(model: CMakeModel, wheel: Wheel) -> None:
    """Give the targets whose C++ standard the CMake files do not state that of the wheel's release."""
    standard = 20 if parse_version(wheel.version) >= torch_layout.FIRST_CXX20_RELEASE else 17
    for target in model["targets"].values():
        if not any(option.startswith("-std=") for option in target["cxx_options"]):
            target["cxx_options"].insert(0, f"-std=c++{standard}")


def _has_object(path: str, object_names: set[str]) -> bool:
    file_name = posixpath.basename(path)
    return file_name in object_names or naming.get_object_name(file_name, "DEFAULT") in object_names


def _has_variant(variant: str, object_names: set[str]) -> bool:
    return any(name.endswith(f".cpp.{variant}.cpp") for name in object_names)


def _collect_macros(wheel: Wheel, compiler_flags: list[str], model: CMakeModel) -> dict[str, str]:
    definitions = list(parse_macros((), compiler_flags).values())
    for target_name in model["targets"]:
        definitions += model["definitions"][target_name].values()
    macros = {}
    for definition in definitions:
        name, _, value = definition.partition("=")
        macros[name] = value or "1"
    macros["__cplusplus"] = _get_cplusplus_value(model)
    major, minor, *_ = map(int, f"{wheel.cuda_version or 0}.0".split("."))
    macros["CUDA_VERSION"] = str(major * 1000 + minor * 10)
    return macros | torch_layout.PLATFORM_MACROS | wheel.read_configured_macros()


def _get_cplusplus_value(model: CMakeModel) -> str:
    """Return a value for `__cplusplus`. It is only compared, so the last month of the standard's year is enough."""
    options = model["targets"][torch_layout.CPU]["cxx_options"]
    years = [option.removeprefix("-std=c++") for option in options if option.startswith("-std=")]
    return f"20{years[-1]}12"

"""Finds what `forge setup` has to install to provide the headers for the edits in a checkout."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.roles import Role, get_role
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.backends.overlay.engine.third_party import find_borrowed_submodules, find_submodule_by_name
from torchforge.backends.overlay.engine.wheel import Wheel
from torchforge.backends.overlay.planning import create_wheel_plan
from torchforge.backends.overlay.preset_inputs import get_overlay_inputs
from torchforge.backends.planning import PlanInputs
from torchforge.common.errors import ForgeError, has_error
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import parse_version
from torchforge.runtime.workspace import is_forge_build_directory
from torchforge.tools.git_submodules import is_empty_checkout, iter_declared_submodules
lazy from torchforge.backends.overlay.engine.pipeline import preview_plan

_LAST_SUFFIXED_CUDA_MAJOR = 12


class HeaderProviders(NamedTuple):
    submodules: tuple[str, ...]
    requirements: tuple[str, ...]
    """For the target Python."""
    needs_mkl: bool


def find_header_providers(inputs: PlanInputs, wheel: Wheel | None) -> HeaderProviders:
    """Return the providers of the missing headers that most sources need, or that the edits need.

    A header can include those of another submodule, so the answer may change once these are fetched.
    """
    root = inputs.root
    packages = _find_common_submodules(root, wheel)
    declared_paths = list(iter_declared_submodules(root))
    if wheel:
        # `forge setup` must also work when the preset cannot be configured yet.
        with contextlib.suppress(ForgeError), _create_engine_config(inputs) as config:
            packages.update(_find_missing_packages(config))
    requirements = []
    if wheel and wheel.cuda_version:
        names = sorted(packages.intersection(torch_layout.CUDA_HEADER_PACKAGES.values()))
        requirements = [_format_requirement(name, wheel) for name in names]
    return HeaderProviders(tuple(sorted(packages.intersection(declared_paths))), tuple(requirements), "mkl" in packages)


def _find_common_submodules(root: Path, wheel: Wheel | None) -> set[str]:
    submodules = set()
    for header in torch_layout.COMMON_HEADERS:
        if not (wheel and (wheel.package_directory / "include" / header).exists()):
            submodules.add(find_submodule_by_name(root, header))
    empty_submodules = {path for path in submodules if path and is_empty_checkout(root / path)}
    if not empty_submodules:
        return set()
    return empty_submodules - find_borrowed_submodules(root, "HEAD").keys()


def _format_requirement(package: str, wheel: Wheel) -> str:
    """Return the requirement for the wheel's CUDA version. Up to CUDA 12, the major version is part of the name."""
    major, minor = parse_version(wheel.cuda_version)[:2]
    suffix = f"-cu{major}" if major <= _LAST_SUFFIXED_CUDA_MAJOR else ""
    if package != "nvidia-curand":
        return f"{package}{suffix}=={major}.{minor}.*"
    # cuRAND has versions of its own. The `cuda-toolkit` that the wheel depends on pins the one of its release.
    for metadata_file in glob_sorted(wheel.site_packages, "cuda_toolkit-*.dist-info/METADATA"):
        pin = re.search(rf"^Requires-Dist: ({package}{suffix}==[0-9.*]+)", read_text_if_readable(metadata_file), re.M)
        if pin:
            return pin[1]
    return f"{package}{suffix}"


@contextlib.contextmanager
def _create_engine_config(inputs: PlanInputs) -> Iterator[OverlayConfig]:
    """Yield the configuration that `forge configure` would write. It does not create the build directory."""
    plan = create_wheel_plan(inputs)
    if has_error(plan.findings):
        raise ForgeError.from_findings(plan.findings)
    variables = get_overlay_inputs(plan).variables
    with TemporaryDirectory() as temporary_directory:
        build_dir = plan.build_dir if is_forge_build_directory(plan.build_dir) else Path(temporary_directory)
        yield OverlayConfig.from_cmake_cache(inputs.root, build_dir, variables)


def _find_missing_packages(config: OverlayConfig) -> set[str]:
    tree = read_tree(config)
    if all(get_role(path) == Role.LIVE for path in tree.differences):
        return set()
    plan = preview_plan(tree)
    header_search = plan.analysis.header_search
    headers = {header for unit in plan.units for header in header_search.get_missing_headers(unit.path)}
    return set(map(header_search.get_missing_package, headers))

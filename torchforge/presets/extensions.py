"""The environment that makes `torch.utils.cpp_extension` use a build's CUDA toolkit and GPU architectures."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import parse_version
from torchforge.resolve.configuration import Configuration
from torchforge.settings.architectures import (
    Architecture,
    deduplicate_architectures,
    format_architectures,
    parse_architectures,
)


def add_extension_cuda_variables(environment: Mapping[str, str], configuration: Configuration) -> dict[str, str]:
    """Return a copy of `environment` with the CUDA variables added. An existing TORCH_CUDA_ARCH_LIST is preserved."""
    cuda = configuration.dependencies["cuda"]
    if cuda is None:
        return dict(environment)
    variables = {"TORCH_CUDA_ARCH_LIST": _get_extension_architectures(configuration), **environment}
    variables["CUDA_HOME"] = str(_ensure_cuda_home(cuda.path, configuration.records_directory / "cuda-home"))
    library_link_directory = configuration.records_directory / "cuda"
    if library_link_directory.is_dir():
        search_path = [environment.get("LIBRARY_PATH"), str(library_link_directory)]
        variables["LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
    return variables


def _ensure_cuda_home(toolkit_root: Path, link_directory: Path) -> Path:
    """Return a directory that has both `bin` and `include` of the toolkit, as `cpp_extension` expects of CUDA_HOME.

    That is `toolkit_root`, except in conda's layout, for which symlinks are created in `link_directory`. conda's
    `targets/*` directory is unsuitable: nvcc cannot find its components when it is called through the link there.
    """
    if (toolkit_root / "include/cuda.h").exists():
        return toolkit_root
    headers = glob_sorted(toolkit_root, "targets/*/include/cuda.h")
    if not headers:
        return toolkit_root
    sdk_root = headers[0].parents[1]
    link_directory.mkdir(parents=True, exist_ok=True)
    for target in (toolkit_root / "bin", sdk_root / "include", sdk_root / "lib"):
        link = link_directory / target.name
        if link.resolve() != target.resolve():
            temporary_link = link_directory / f".{os.getpid()}"
            temporary_link.symlink_to(target)
            temporary_link.replace(link)
    return link_directory


def _get_extension_architectures(configuration: Configuration) -> str:
    """Return the build's architecture list, restricted to the `supported_arches` of `cpp_extension.py`."""
    architecture_text = configuration.cuda_arch_list or ""
    architectures = parse_architectures(architecture_text, "the configuration")
    source = read_text_if_readable(configuration.package_directory / "utils/cpp_extension.py")
    match = re.search(r"\bsupported_arches = \[([^\]]*)\]", source)
    if not architectures or not match:
        return architecture_text
    supported_names = re.findall(r"[0-9]+\.[0-9]+[a-z]?", match[1])
    replacements = [_find_closest_supported(architecture, supported_names) for architecture in architectures.entries]
    return format_architectures(deduplicate_architectures(replacements))


def _find_closest_supported(architecture: Architecture, supported_names: list[str]) -> Architecture:
    """Return `architecture`, else the same without its suffix, else PTX for the highest lower supported capability."""
    for candidate in (
        replace(architecture, virtual_architecture=""),
        replace(architecture, virtual_architecture="", suffix=""),
    ):
        if str(replace(candidate, ptx=False)) in supported_names:
            return candidate
    capabilities = map(parse_version, supported_names)
    lower_capabilities = [capability for capability in capabilities if capability < architecture.capability]
    if not lower_capabilities:
        return architecture
    return Architecture(max(lower_capabilities), ptx=True)

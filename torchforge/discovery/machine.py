"""Collects all facts about the machine that the resolver needs."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchforge.discovery.compilers import Compiler, find_compilers, inspect_explicit_compiler
from torchforge.discovery.gpus import GpuProbeResult, probe_gpus
from torchforge.discovery.host import Host, read_host
from torchforge.discovery.libraries import Library, inspect_library
from torchforge.discovery.pip_toolkit import add_pip_components
from torchforge.discovery.python import TargetPython
from torchforge.discovery.search_paths import SearchLocation, list_search_locations
from torchforge.discovery.services import FarmStatus, query_farm_status
from torchforge.discovery.toolchains import list_installed_toolchains
from torchforge.discovery.toolkits import Toolkit, inspect_toolkit
from torchforge.discovery.tools import Tools, find_tools

TOOLKIT_ORIGIN = "CUDA toolkit"
"""The origin of a library that is installed in the root of a CUDA toolkit."""


@dataclass(frozen=True)
class SearchQuery:
    """What to search the machine for."""

    dependencies: Collection[str]
    explicit_locations: Mapping[str, SearchLocation] = field(default_factory=dict)
    """By dependency, the location that the user specified. No other location is searched for that dependency."""
    static_libraries: Collection[str] = ()
    prefix_path: Iterable[str] = ()
    cxx: str | None = None
    cc: str | None = None
    compiler_origin: str = ""
    cuda_host_cxx: str | None = None
    cuda_host_origin: str = ""
    gpus: GpuProbeResult | None = None
    """A recorded result to use instead of probing the GPUs."""
    farm: str = ""
    """The URL of the farm's scheduler."""
    farm_token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Machine:
    """The candidates for a build. Each tuple is in descending priority."""

    host: Host
    python: TargetPython
    tools: Tools
    gpus: GpuProbeResult
    compilers: tuple[Compiler, ...]
    cuda_host_compiler: Compiler | None
    """The host compiler that the user specified for nvcc."""
    toolkits: tuple[Toolkit, ...]
    libraries: Mapping[str, tuple[Library, ...]]
    farm: FarmStatus | None = None


def discover_machine(
    query: SearchQuery, python: TargetPython, environ: Mapping[str, str], system_root: Path = Path("/")
) -> Machine:
    host = read_host()
    locations = list_search_locations(environ, python, query.prefix_path, system_root)
    toolkits = tuple(
        add_pip_components(toolkit, python, host.processor)
        for toolkit in _find_toolkits(query, locations, host.processor)
    )
    toolkit_locations = [SearchLocation(toolkit.root, TOOLKIT_ORIGIN) for toolkit in toolkits]
    libraries = {
        name: _find_installations(name, query, [*toolkit_locations, *locations], host.processor)
        for name in query.dependencies
        if name != "cuda"
    }
    compiler_prefixes = [python.prefix, *(toolkit.root for toolkit in toolkits)]
    return Machine(
        host=host,
        python=python,
        tools=find_tools(environ, for_farm=bool(query.farm)),
        gpus=_discover_gpus(query, environ),
        compilers=_discover_compilers(query, compiler_prefixes, environ, system_root),
        cuda_host_compiler=inspect_explicit_compiler(
            query.cuda_host_cxx, query.cuda_host_cxx, query.cuda_host_origin, environ
        ),
        toolkits=toolkits,
        libraries=libraries,
        farm=query_farm_status(query.farm, query.farm_token) if query.farm else None,
    )


def _select_locations(name: str, query: SearchQuery, default_locations: list[SearchLocation]) -> list[SearchLocation]:
    if name not in query.dependencies:
        return []
    if name in query.explicit_locations:
        return [query.explicit_locations[name]]
    return default_locations


def _find_toolkits(query: SearchQuery, locations: list[SearchLocation], processor: str) -> tuple[Toolkit, ...]:
    toolkits_by_nvcc: dict[str, Toolkit] = {}
    for location in _select_locations("cuda", query, locations):
        toolkit = inspect_toolkit(location, processor)
        if toolkit:
            toolkits_by_nvcc.setdefault(os.path.realpath(toolkit.nvcc), toolkit)
    return tuple(toolkits_by_nvcc.values())


def _find_installations(
    name: str, query: SearchQuery, locations: list[SearchLocation], processor: str
) -> tuple[Library, ...]:
    libraries_by_root: dict[str, Library] = {}
    for location in _select_locations(name, query, locations):
        real_root = os.path.realpath(location.root)
        if real_root in libraries_by_root:
            continue
        library = inspect_library(name, location, processor, static=name in query.static_libraries)
        if library:
            libraries_by_root[real_root] = library
    return tuple(libraries_by_root.values())


def _discover_gpus(query: SearchQuery, environ: Mapping[str, str]) -> GpuProbeResult:
    if query.gpus:
        return query.gpus
    if "cuda" in query.dependencies:
        return probe_gpus(environ)
    return GpuProbeResult()


def _discover_compilers(
    query: SearchQuery, prefixes: list[Path], environ: Mapping[str, str], system_root: Path
) -> tuple[Compiler, ...]:
    if not query.cxx and not query.cc:
        return tuple(find_compilers(environ, [*prefixes, *list_installed_toolchains(environ)], system_root))
    compiler = inspect_explicit_compiler(query.cxx, query.cc, query.compiler_origin, environ)
    if compiler is None:
        return ()
    return (compiler,)

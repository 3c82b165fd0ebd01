"""Finds cmake, ninja, ccache and sccache, and defines their minimum versions."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.toolchains import get_tool_search_path
from torchforge.tools.process import Command, run_captured

MIN_CMAKE_VERSION = (3, 24)
MIN_NINJA_VERSION = (1, 12)
# The first version that returns cache hits for CUDA objects and supports a shared cache.
MIN_CCACHE_VERSION = (4, 7)
# The first version that distributes nvcc's steps and listens on a Unix socket.
MIN_SCCACHE_VERSION = (0, 10)


@dataclass(frozen=True)
class Tool:
    path: Path
    version: Version


@dataclass(frozen=True)
class Tools:
    cmake: Tool
    ninja: Tool
    ccache: Tool | None
    sccache: Tool | None = None
    """None unless a farm is configured."""


def find_tools(environ: Mapping[str, str], *, for_farm: bool = False) -> Tools:
    """Return the build tools, with sccache only if `for_farm` is true. Raise ForgeError without cmake or ninja."""
    return Tools(
        cmake=_find_cmake(environ),
        ninja=_find_ninja(environ),
        ccache=_find_ccache(environ),
        sccache=find_sccache(environ) if for_farm else None,
    )


def find_sccache(environ: Mapping[str, str], name: str = "sccache") -> Tool | None:
    """Return `sccache` or `sccache-dist`, as `name` specifies, from PATH or else from forge's `farm` extra."""
    for directory in [*environ.get("PATH", os.defpath).split(os.pathsep), sysconfig.get_path("scripts")]:
        program = shutil.which(name, path=directory)
        if program is None:
            continue
        path = Path(program).absolute()
        client = path
        if name != "sccache":
            # sccache-dist does not print a version, so query the sccache that is installed with it.
            client = path.resolve().with_name("sccache")
        version = query_tool_version(client)
        if version >= MIN_SCCACHE_VERSION and _has_distributed_support(client):
            return Tool(path, version)
    return None


def query_tool_version(program: Path) -> Version:
    """Return the version that `program --version` prints, or () if it prints none."""
    output = run_cached_probe("version", [program], lambda: run_captured([program, "--version"]).stdout)
    return parse_version(output)


def _find_cmake(environ: Mapping[str, str]) -> Tool:
    search_path = environ.get("PATH", os.defpath)
    if environ.get("FORGE_CMAKE"):
        candidates = [shutil.which(environ["FORGE_CMAKE"], path=search_path)]
    else:
        candidates = [_find_packaged_cmake(), shutil.which("cmake", path=search_path)]
    fix = "Run `pip install --upgrade cmake` in forge's own environment, and check FORGE_CMAKE if you set it."
    return _require_tool("cmake", candidates, MIN_CMAKE_VERSION, fix)


def _find_ninja(environ: Mapping[str, str]) -> Tool:
    # The packaged ninja is preferred because a distribution's can be older: 1.11 misses a file that is saved during
    # its compile, and cannot read the log of a newer version.
    candidates = [_find_packaged_ninja(), shutil.which("ninja", path=environ.get("PATH", os.defpath))]
    fix = "Run `pip install --upgrade ninja` in forge's own environment."
    return _require_tool("ninja", candidates, MIN_NINJA_VERSION, fix)


def _find_ccache(environ: Mapping[str, str]) -> Tool | None:
    # Each directory is searched separately, so that an unsupported ccache does not shadow a supported one.
    directories = get_tool_search_path(environ).split(os.pathsep)
    return _select_tool([shutil.which("ccache", path=directory) for directory in directories], MIN_CCACHE_VERSION)


def _find_packaged_cmake() -> str | None:
    spec = importlib.util.find_spec("cmake")
    if spec is None or spec.origin is None:
        return None
    return shutil.which("cmake", path=Path(spec.origin).parent / "data/bin")


def _find_packaged_ninja() -> str | None:
    if importlib.util.find_spec("ninja") is None:
        return None
    return shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)


def _has_distributed_support(sccache: Path) -> bool:
    """Return whether `sccache` was built with distributed compilation, which Linux distributions omit."""
    command: Command = [sccache, "--package-toolchain", os.devnull, os.devnull]
    return run_cached_probe("dist", [sccache], lambda: "not compiled in" not in run_captured(command, env={}).output)


def _select_tool(candidates: Iterable[str | None], min_version: Version) -> Tool | None:
    """Return the first of `candidates` that runs and has at least `min_version`."""
    for candidate in filter(None, candidates):
        path = Path(candidate).absolute()
        version = query_tool_version(path)
        if version >= min_version:
            return Tool(path, version)
    return None


def _require_tool(name: str, candidates: Iterable[str | None], min_version: Version, fix: str) -> Tool:
    tool = _select_tool(candidates, min_version)
    if tool is None:
        cause = f"No working {name} {format_version(min_version)} or newer was found."
        raise ForgeError("build-tool-missing", cause, fix=fix)
    return tool

"""The compiler's include path, and the sources that need a header which is not on it."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph, get_external_node
from torchforge.backends.overlay.engine.baseline import Baseline
from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.configured_headers import render_configured_headers
from torchforge.backends.overlay.engine.mirror import update_symlink_tree
from torchforge.backends.overlay.engine.ninja_file import SUPPORT_DIRECTORY
from torchforge.backends.overlay.engine.syntax.outline import strip_comments
from torchforge.backends.overlay.engine.third_party import (
    find_borrowed_submodules,
    get_first_party_includes,
    get_missing_package,
    get_third_party_includes,
)
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.common.files import glob_sorted
from torchforge.runtime.files import get_file_signature, write_if_changed
from torchforge.tools.process import run_captured

_OPERATOR_HEADER_DIRECTORY = "aten/src/ATen/ops/"


class HeaderSearch:
    def __init__(self, tree: SourceTree, include_graph: IncludeGraph, baseline: Baseline) -> None:
        self._tree = tree
        self._config = tree.config
        self._include_graph = include_graph
        self._baseline = baseline

    @cached_property
    def first_party_includes(self) -> list[str]:
        """PyTorch's include directories, relative to the checkout."""
        paths = get_first_party_includes(self._baseline.cmake_model)
        return [path for path in paths if (self._config.root / path).is_dir()]

    @cached_property
    def include_flags(self) -> list[str]:
        """The checkout precedes the wheel, which supplies only the headers that its build generated or downloaded.

        Only the checkout's own headers are not system headers, so that the compiler warns about no others.
        """
        wheel = self._tree.wheel
        directories = [self.get_generated_include_directory(in_base=False)]
        directories += [self._config.root / path for path in self.first_party_includes]
        wheel_directories = [wheel.package_directory / "include" / path for path in torch_layout.WHEEL_INCLUDE_ROOTS]
        wheel_directories += [wheel.site_packages / path for path in torch_layout.BUNDLED_CUDA_INCLUDES]
        system_directories = [*filter(Path.is_dir, wheel_directories), *self._third_party_includes]
        system_directories += map(Path, self._config.get_list("FORGE_INCLUDE_DIRS"))
        for pattern in torch_layout.FALLBACK_CUDA_INCLUDES:
            system_directories += glob_sorted(wheel.site_packages, pattern)
        flags = [f"-I{directory}" for directory in directories]
        for directory in dict.fromkeys(system_directories):
            if directory not in directories:
                flags += ["-isystem", str(directory)]
        return flags

    @cached_property
    def stubbed_headers(self) -> list[str]:
        """The missing third-party headers that forge replaces with a few declarations."""
        return [name for name in torch_layout.STUBBED_HEADERS if not self.has_header(name)]

    def has_header(self, name: str) -> bool:
        """Return whether the compiler finds `#include <name>` outside the generated include directory."""
        return any(os.path.exists(os.path.join(directory, name)) for directory in self.search_directories)

    def get_missing_headers(self, path: str) -> list[str]:
        """Return the headers that the file `path` is certain to need and that the compiler will not find."""
        names = [name for name, includers in self._missing_header_includers.items() if path in includers]
        if path in self._stub_includers and self._needs_more_than_stub(path):
            names += self.stubbed_headers
        return names

    def get_missing_package(self, header: str) -> str:
        """Return what `forge setup` would install for the missing `header`, or "" if it cannot help."""
        return get_missing_package(self._config.root, self._baseline.cmake_model, header)

    def get_shipped_path(self, header: str) -> str:
        """Return the path below site-packages where extensions find the wheel's copy of `header`."""
        candidates = [naming.get_shipped_path(header)]
        wheel_roots = [root for root in torch_layout.WHEEL_INCLUDE_ROOTS if root]
        for directory in self.first_party_includes:
            if directory and header.startswith(f"{directory}/"):
                name = header.removeprefix(f"{directory}/")
                candidates += [f"{naming.WHEEL_INCLUDE_DIRECTORY}{root}/{name}" for root in wheel_roots]
        return next((path for path in candidates if (self._tree.wheel.site_packages / path).exists()), candidates[0])

    def list_missing_headers(self) -> list[str]:
        return list(self._missing_header_includers)

    def get_generated_include_directory(self, *, in_base: bool) -> Path:
        return self._config.work_directory / ("configured-base" if in_base else "configured")

    def update_generated_includes(self, *, in_base: bool = False) -> None:
        """Fill the first include directory with symlinks to all generated, configured and stub headers.

        They then take precedence over those that a source build left in the checkout. A header also keeps its path
        when a generator changes it, without which ccache would not detect the change.
        """
        tree = self._tree
        paths = {path for path in tree.wheel_generated_headers if not path.startswith(_OPERATOR_HEADER_DIRECTORY)}
        paths.update(path for path in tree.generated_files if path.endswith(torch_layout.HEADER_SUFFIXES))
        get_location = tree.get_base_location if in_base else tree.get_location
        symlinks = {path.removeprefix("aten/src/"): get_location(path) for path in paths}
        symlinks |= {name.removeprefix("torch/csrc/api/include/"): target for name, target in symlinks.items()}
        symlinks["ATen/ops"] = tree.wheel.package_directory / "include/ATen/ops"
        for name, text in self._synthesized_headers.items():
            target = symlinks.setdefault(name, self._config.work_directory / "stubs" / name)
            write_if_changed(target, text)
        update_symlink_tree(self.get_generated_include_directory(in_base=in_base), None, symlinks)

    def _needs_more_than_stub(self, path: str) -> bool:
        return bool(torch_layout.NAME_MISSING_FROM_STUB.search(strip_comments(self._tree.read_current_text(path))))

    @cached_property
    def _missing_header_includers(self) -> dict[str, set[str]]:
        return {
            name: self._include_graph.get_unconditional_includers(get_external_node(name))
            for name in sorted(self._include_graph.list_required_external_headers())
            if name not in self._synthesized_headers and not self.has_header(name)
        }

    @cached_property
    def _stub_includers(self) -> set[str]:
        return {
            path
            for name in self.stubbed_headers
            for path in self._include_graph.get_unconditional_includers(get_external_node(name))
        }

    @cached_property
    def _synthesized_headers(self) -> dict[str, str]:
        """The text of each header that forge writes, by `#include` name."""
        stub_files = dict.fromkeys(self.stubbed_headers, torch_layout.STUB_HEADER_FILE)
        if not self.has_header("nv/target"):
            stub_files["nv/target"] = "nv_target.h"
        texts = {name: (SUPPORT_DIRECTORY / file).read_text(encoding="utf-8") for name, file in stub_files.items()}
        directories = [self._config.root, *self._third_party_includes]
        return texts | render_configured_headers(
            directories, self._tree.wheel.package_directory, self._baseline.cmake_options
        )

    @cached_property
    def _third_party_includes(self) -> list[Path]:
        borrowed_submodules = find_borrowed_submodules(self._config.root, self._config.base_commit)
        return get_third_party_includes(self._config.root, self._baseline.cmake_model, borrowed_submodules)

    @cached_property
    def search_directories(self) -> list[str]:
        """The compiler's include path, without the generated include directory."""
        arguments = [*self.include_flags[1:], *self._config.get_arguments("CMAKE_CXX_FLAGS")]
        arguments += os.environ.get("CPATH", "").split(os.pathsep)
        candidates = [argument.removeprefix("-isystem").removeprefix("-I") for argument in arguments]
        compiler = self._config.get_value("CMAKE_CXX_COMPILER")
        candidates += get_or_compute(
            self._config, "builtin-includes", lambda: _query_builtin_includes(compiler), get_file_signature(compiler)
        )
        return [candidate for candidate in candidates if candidate.startswith("/")]


def _query_builtin_includes(compiler: str) -> list[str]:
    environment = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    stderr = run_captured([compiler, "-x", "c++", "-E", "-v", os.devnull], env=environment).stderr
    search_list = stderr.partition("<...> search starts here")[2].partition("End of")[0]
    return re.findall(r"^ (/.*)", search_list, re.M)

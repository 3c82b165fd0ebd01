"""Generates ONNX's protobuf headers, which wheels lack, with the submodule's script and the wheel's protoc."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.runtime.files import get_file_signature
from torchforge.runtime.workspace import read_cmake_cache
from torchforge.tools.process import run_captured


def generate_onnx_headers(
    tree: SourceTree, include_directories: Sequence[Path], macros: Mapping[str, str]
) -> dict[str, Path]:
    """Return the headers by `#include` name. There are none without the submodule or protoc, or if a step fails."""
    config = tree.config
    scripts = [directory / torch_layout.ONNX_PROTO_SCRIPT for directory in include_directories]
    script = next(filter(Path.exists, scripts), None)
    protoc = tree.wheel.package_directory / "bin/protoc"
    namespace = macros.get("ONNX_NAMESPACE")
    if not (script and namespace and protoc.exists()):
        return {}
    directory = config.work_directory / "protobuf"
    output_directory = directory / "onnx"

    def run_generators() -> list[str] | None:
        cmake = read_cmake_cache(config.build_dir).get("CMAKE_COMMAND")
        if not cmake:
            return None
        shutil.rmtree(directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
        command = [config.get_value("FORGE_PYTHON"), "-I", str(script), "-p", namespace, "-o", str(output_directory)]
        if "ONNX_ML" in macros:
            command.append("--ml")
        if not run_captured(command).ok:
            return None
        for schema in output_directory.glob("*.proto"):
            command = [str(protoc), str(schema), f"-I{directory}", f"--cpp_out=dllexport_decl=ONNX_API:{directory}"]
            if not run_captured(command).ok:
                return None
            patch_script = config.root / torch_layout.PROTOBUF_PATCH_SCRIPT
            header = schema.with_suffix(".pb.h")
            if not run_captured([cmake, f"-DFILENAME={header}", f"-DNAMESPACES={namespace}", "-P", patch_script]).ok:
                return None
        return sorted(header.name for header in output_directory.glob("*.h"))

    names = get_or_compute(config, "protobuf-headers", run_generators, f"{script} {get_file_signature(script)}")
    return {f"onnx/{name}": output_directory / name for name in names or ()}

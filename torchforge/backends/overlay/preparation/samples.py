"""The sources whose common headers are precompiled in advance. A tree that lacks one only gets fewer PCHs."""

import contextlib
import json
import os
import re
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.cache import get_shared_directory
from torchforge.backends.overlay.engine.compiler_commands import get_openmp_header_path
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.ninja_file import SUPPORT_DIRECTORY
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_digest, compute_json_digest
from torchforge.runtime.files import read_bytes_or_empty, read_text_or_empty, write_if_changed
from torchforge.runtime.launcher.invocation import run_command
from torchforge.runtime.launcher.pch.preparation import prepare_pchs
from torchforge.runtime.launcher.pch.source_scan import scan_source

# Most sources include these headers, so each library's chains start with them. `c10::bit_cast` has two definitions,
# depending on which standard headers precede it, and each of these preambles selects one.
_PREAMBLES = (
    "#include <ATen/core/Tensor.h>\n",
    "#include <c10/core/ScalarType.h>\n#include <ATen/core/Tensor.h>\n",
)
# One source with the flags of each library.
_CPU_SOURCE = "torch/csrc/autograd/variable.cpp"
_PYTHON_SOURCE = "torch/csrc/Device.cpp"
_CUDA_SOURCE = "aten/src/ATen/native/cuda/Resize.cpp"
# A PCH has its headers in the order of the first source that needs it.
_SAMPLE_SOURCES = (
    _CPU_SOURCE,
    "torch/csrc/autograd/engine.cpp",
    "torch/csrc/dynamo/init.cpp",
    _PYTHON_SOURCE,
    "torch/csrc/autograd/python_hook.cpp",
    "torch/csrc/utils/python_dispatch.cpp",
    "torch/csrc/dynamo/guards.cpp",
)
# The edit of a derivative formula compiles slices of these templates' outputs in one bundle, in this order.
_FORMULA_TEMPLATES = ("tools/autograd/templates/Functions.cpp", "tools/autograd/templates/VariableType.cpp")
_INCLUDE_DIRECTIVE = re.compile(r"""^#include [<"][\w/.]+[>"]\n""", re.M)


def precompile_sample_headers(tree: SourceTree, config: OverlayConfig, scratch_directory: Path) -> None:
    """Create the samples' PCHs, unless a checkout with the same flags and headers has done so."""
    launcher = config.get_list("FORGE_CLANG_LAUNCHER")
    settings = dict(argument.split("=", 1) for argument in launcher if re.match(r"FORGE_\w+=", argument))
    if not {"FORGE_PRECOMPILE", "FORGE_PRECOMPILE_DIR"} <= settings.keys():
        return
    formula_source = scratch_directory / "formula.cpp"
    commands = _list_sample_commands(config, formula_source)
    edited_headers = [path for path in tree.differences if path.endswith(torch_layout.HEADER_SUFFIXES)]
    digests = {path: compute_digest(read_bytes_or_empty(config.root / path)) for path in edited_headers}
    flags = [[_remove_checkout_path(config, argument) for argument in command[:-1]] for command in commands]
    record_name = f"precompiled-{compute_json_digest([settings['FORGE_TOOLCHAIN'], flags, digests])}"
    record_path = get_shared_directory(config) / record_name
    pch_files = disk_cache.load_entry(record_path, config.cache_key)
    if pch_files and all(map(os.path.exists, pch_files)):
        return

    with contextlib.chdir(config.work_directory):
        write_if_changed(os.path.relpath(get_openmp_header_path(config)), (SUPPORT_DIRECTORY / "omp.h").read_bytes())
        commands = [_capture_final_command(launcher, command, scratch_directory) for command in commands]
        os.environ.update(settings)
        sources = [source for source in map(scan_source, commands) if source is not None]
        # The user may have saved files during the scan. A header that is saved after it is not precompiled.
        edited_paths = {*tree.differences, *SourceTree(tree.config, tree.wheel).differences}
        new_files = [str(formula_source), *(str(config.root / path) for path in edited_paths)]
        disk_cache.save_entry(record_path, config.cache_key, prepare_pchs(sources, new_files))


def _list_sample_commands(config: OverlayConfig, formula_source: Path) -> list[list[str]]:
    """Write `formula_source`, and return the compiler commands of it and of the sample sources."""
    entries = json.loads((config.build_dir / "compile_commands.json").read_text(encoding="utf-8"))
    commands_by_file = {entry["file"]: entry["arguments"] for entry in entries}
    commands = []

    def add_command(flags_source: str, source: Path) -> None:
        arguments = commands_by_file.get(str(config.root / flags_source))
        if arguments:
            commands.append([*arguments[:-1], str(source)])

    for index, text in enumerate(_PREAMBLES):
        preamble_source = formula_source.with_name(f"preamble{index}.cpp")
        write_if_changed(preamble_source, text)
        for path in (_CPU_SOURCE, _PYTHON_SOURCE, _CUDA_SOURCE):
            add_command(path, preamble_source)
    for path in _SAMPLE_SOURCES:
        add_command(path, config.root / path)
    templates = "".join(read_text_or_empty(config.root / path) for path in _FORMULA_TEMPLATES)
    write_if_changed(formula_source, "".join(_INCLUDE_DIRECTIVE.findall(templates)))
    # Two equal commands share all of their headers.
    for _ in range(2):
        add_command(_CPU_SOURCE, formula_source)
    return commands


def _capture_final_command(launcher: list[str], command: list[str], scratch_directory: Path) -> list[str]:
    """Return `command` as the launcher would run it on a cache miss, or no arguments if it would not run it itself."""
    command_file = scratch_directory / "command"
    command_file.unlink(missing_ok=True)
    object_path = str(scratch_directory / "sample.o")
    output_options = ["-MD", "-MT", object_path, "-MF", f"{object_path}.d", "-o", object_path]
    local_launcher = [argument for argument in launcher if not argument.startswith("FORGE_REMOTE_CACHE=")]
    variables = [f"FORGE_COMMAND_FILE={command_file}", "CCACHE_RECACHE=1", "CCACHE_NOSTATS=1"]
    separator_index = local_launcher.index("--")
    local_launcher[separator_index:separator_index] = variables
    run_command([*local_launcher, *command, *output_options])
    return read_text_or_empty(command_file).split("\0") if command_file.exists() else []


def _remove_checkout_path(config: OverlayConfig, argument: str) -> str:
    return argument.replace(str(config.root), "")

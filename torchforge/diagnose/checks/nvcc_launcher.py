"""Compile a probe kernel through sccache or the user's compiler launcher, which can misparse nvcc's subcommands."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.versions import Version, format_version
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks.try_compile import extract_errors, try_compile
from torchforge.discovery.toolkits import Toolkit
from torchforge.discovery.tools import query_tool_version
from torchforge.resolve.plan import Plan
from torchforge.tools.process import Command, run_captured


def check_launcher(
    plan: Plan, toolkit: Toolkit, nvcc_command: Command, environ: Mapping[str, str], input_files: Sequence[Path]
) -> Iterator[Finding]:
    """Run `nvcc_command`, which succeeds without a launcher, through the CUDA compiler launcher of `plan`.

    Patched sccache builds are common, so the version only selects the message and never replaces the probe.
    """
    launcher = _get_launcher_command(plan)
    if not launcher:
        return
    commands: list[Command] = [[*launcher, *nvcc_command, "-rdc=true"]]
    ptx_flags = _get_ptx_flags(plan, toolkit)
    if ptx_flags:
        commands.append([*launcher, *nvcc_command, *ptx_flags])
    uses_farm = plan.machine.tools.sccache is not None
    if uses_farm:
        error_output = _try_compile_with_private_server(commands, plan, environ, input_files)
    else:
        error_output = try_compile(commands, plan, environ, input_files)
    if not error_output:
        return

    sccache_version: Version = ()
    if Path(launcher[0]).name == "sccache":
        sccache_version = query_tool_version(Path(launcher[0]))
    if sccache_version and sccache_version < (0, 18) and toolkit.version >= (13, 3):
        template_name = "compiler-cache-breaks-nvcc/cuda-13.3"
    elif sccache_version == (0, 18, 0) and ptx_flags:
        template_name = "compiler-cache-breaks-nvcc/ptx"
    elif uses_farm:
        template_name = "compiler-cache-breaks-nvcc/farm"
    else:
        template_name = "compiler-cache-breaks-nvcc"
    evidence = extract_errors(error_output)
    yield create_finding(template_name, evidence, launcher=" ".join(launcher), version=format_version(sccache_version))


def _get_launcher_command(plan: Plan) -> list[str]:
    sccache = plan.machine.tools.sccache
    if sccache:
        return [str(sccache.path)]
    option = plan.settings.options.get("CMAKE_CUDA_COMPILER_LAUNCHER")
    if option:
        return [argument for argument in option.value.split(";") if argument]
    return []


def _get_ptx_flags(plan: Plan, toolkit: Toolkit) -> list[str]:
    """Return a `-gencode` flag for each `+PTX` architecture of `plan` that `toolkit` supports."""
    flags = []
    for architecture in plan.selection.architectures:
        if architecture.ptx and architecture.capability in toolkit.targets:
            code = format_version(architecture.capability).replace(".", "") + architecture.suffix
            flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    return flags


def _try_compile_with_private_server(
    commands: list[Command], plan: Plan, environ: Mapping[str, str], input_files: Sequence[Path]
) -> str:
    """Run `try_compile` with a temporary sccache server, independent of the user's settings, server and cache."""
    # TMPDIR may be too long for the path of a Unix socket.
    with tempfile.TemporaryDirectory(prefix="forge-", dir="/tmp") as directory:
        environment = {name: value for name, value in environ.items() if not name.startswith("SCCACHE_")}
        environment |= {f"SCCACHE_{name}": f"{directory}/{name}" for name in ("CONF", "DIR", "SERVER_UDS")}
        try:
            return try_compile(commands, plan, environment, input_files)
        finally:
            if os.path.exists(environment["SCCACHE_SERVER_UDS"]):
                sccache = commands[0][0]
                run_captured([sccache, "--stop-server"], env=environment)

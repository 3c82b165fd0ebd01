"""Runs an extension's `setup.py` in the target Python, without build isolation."""

import os
import re
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchforge.backends.extension.planning import ExtensionPlan
from torchforge.backends.logged_step import parse_outage_warning, run_logged_step
from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import Finding
from torchforge.common.versions import format_version
from torchforge.presets.launcher import get_launcher_variables
from torchforge.presets.support_files import copy_support_files
from torchforge.reporter import Activity, Reporter
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, write_if_changed
from torchforge.settings.architectures import format_architectures
from torchforge.settings.secrets import store_secret

_NINJA_STATUS = re.compile(r"\[(?P<finished>[0-9]+)/(?P<total>[0-9]+)\] .*?(?: -c (?P<source>[^\s-]\S*)|$)")
_MISSING_CODEC_WARNING = re.compile(r"Warning: Building \w+ without (?P<codec>PNG|JPEG|WEBP) support")
_PACKAGES_BY_CODEC = {"PNG": "libpng-dev", "JPEG": "libjpeg-dev", "WEBP": "libwebp-dev"}
_WRAPPER_DIGEST_LENGTH = 12
_KEEP_GOING_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "packaging/keep_going.py"


def run_setup_py(
    plan: ExtensionPlan, reporter: Reporter, job_count: int | None, *arguments: str, keep_going: bool = False
) -> None:
    """Run `setup.py` with `arguments` and the compilers of `plan`. Raise ForgeError if it fails."""
    copy_support_files(plan.checkout.root)
    for address, secret in plan.settings.remote_build.secrets.items():
        store_secret(address, secret)
    runner = [str(_KEEP_GOING_SCRIPT)] if keep_going else []
    with reporter.start_activity("Building") as activity:
        run_logged_step(
            "build",
            [str(plan.machine.python.executable), *runner, "setup.py", *arguments],
            partial(_handle_output_line, activity, reporter),
            cwd=plan.checkout.root,
            env=_create_environment(plan, job_count, ["-k", "0"] if keep_going else []),
            log_directory=plan.build_dir,
        )


def _handle_output_line(activity: Activity, reporter: Reporter, line: str) -> None:
    status_match = _NINJA_STATUS.match(line)
    if status_match:
        description = f"Building {status_match['source'] or ''}".strip()
        activity.update_progress(int(status_match["finished"]), int(status_match["total"]), description)
        return
    warning = _parse_missing_codec_warning(line) or parse_outage_warning(line)
    if warning:
        reporter.report_findings([warning])
    else:
        activity.log_verbose(line)


def _parse_missing_codec_warning(line: str) -> Finding | None:
    """Parse the warning that torchvision's setup.py prints when it builds without an image codec."""
    match = _MISSING_CODEC_WARNING.search(line)
    if not match:
        return None
    codec = match["codec"]
    return Finding(
        "image-codec-missing",
        "warning",
        f"No {codec} headers were found, so this build will not read or write {codec} images.",
        fix=f"Install {_PACKAGES_BY_CODEC[codec]} and build again, or set TORCHVISION_USE_{codec}=0 to omit it.",
    )


def _create_environment(plan: ExtensionPlan, job_count: int | None, ninja_options: Sequence[str]) -> dict[str, str]:
    """Return the environment of `setup.py`. It needs no C++ ABI flag, because `torch.utils.cpp_extension` adds one."""
    settings = plan.settings
    python = plan.machine.python
    toolkit = plan.selection.toolkit
    compiler = plan.selection.compiler
    assert compiler
    launcher_variables = get_launcher_variables(plan)
    cxx_flags = []
    if settings.remote_build.remote_cache:
        # Python's default flags include -g, which would make each cached object depend on the checkout's path.
        cxx_flags.append(f"-fdebug-prefix-map={plan.checkout.root}=.")
    cxx_launcher = launcher_variables["CMAKE_CXX_COMPILER_LAUNCHER"]
    cxx_wrapper = _write_wrapper(plan, f"{compiler.cxx.name}-cached", compiler.cxx, cxx_launcher, cxx_flags)
    ninja_wrapper = _write_wrapper(plan, "ninja", plan.machine.tools.ninja.path, options=ninja_options)
    path_entries = [str(ninja_wrapper.parent), str(python.executable.parent), os.environ.get("PATH", os.defpath)]
    environment = {
        **os.environ,
        **{name: option.value for name, option in settings.options.items() if name not in os.environ},
        **settings.environment,
        "PATH": os.pathsep.join(path_entries),
        "MAX_JOBS": str(job_count or plan.jobs),
        "CC": str(compiler.cc),
        "CXX": str(cxx_wrapper),
        # These directories differ between users, so the launcher excludes them from the cache key.
        "FORGE_ROOT_torch": str(plan.torch.package_directory),
        "FORGE_ROOT_environment": str(python.prefix / "include"),
        "PYTHONUNBUFFERED": "1",
    }
    if toolkit is None:
        return environment | {"FORCE_CUDA": "0", "USE_CUDA": "0", "CUDA_VISIBLE_DEVICES": ""}
    nvcc_launcher = launcher_variables["CMAKE_CUDA_COMPILER_LAUNCHER"]
    nvcc_wrapper = _write_wrapper(plan, f"nvcc-{format_version(toolkit.version)}", toolkit.nvcc, nvcc_launcher)
    return environment | {
        "FORCE_CUDA": "1",
        "USE_CUDA": "1",
        "CUDA_HOME": str(toolkit.sdk_root),
        "PYTORCH_NVCC": str(nvcc_wrapper),
        "TORCH_CUDA_ARCH_LIST": format_architectures(plan.selection.architectures),
    }


def _write_wrapper(
    plan: ExtensionPlan,
    name: str,
    program: Path,
    launcher: str = "",
    compile_flags: Sequence[str] = (),
    *,
    options: Sequence[str] = (),
) -> Path:
    """Write a script called `name` that runs `program` with `options`, and return its path.

    `torch.utils.cpp_extension` accepts only a single path as the compiler, and also links with it. The script adds
    `launcher`, a CMake list, and `compile_flags` only for compiles, which run in the directory of `build.ninja`.
    """
    lines = ["#!/bin/sh"]
    if launcher:
        compile_command = shlex.join([*launcher.split(";"), str(program), *compile_flags])
        lines.append(f'[ -f build.ninja ] && exec {compile_command} "$@"')
    lines.append(f'exec {shlex.join([str(program), *options])} "$@"')
    script = "\n".join(lines) + "\n"
    # ninja recompiles only if a command changes, so a different compiler needs a different path.
    digest = compute_json_digest([script, get_file_signature(program)], _WRAPPER_DIGEST_LENGTH)
    path = plan.build_dir / "bin" / digest / name
    write_if_changed(path, script, mode=0o755)
    return path

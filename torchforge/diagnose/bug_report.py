"""Render the Markdown page of `forge doctor --report`, without home directories, user names or secrets."""

import contextlib
import os
import platform
import pwd
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torchforge import __version__
from torchforge.common import redaction
from torchforge.common.errors import Finding
from torchforge.common.versions import format_version
from torchforge.diagnose.checks.variables import get_build_variables
from torchforge.discovery.host import read_host
from torchforge.resolve.plan import Plan
from torchforge.settings.variables import read_environment_settings

_ANY_HOME_DIRECTORY = r"(?:(?<=-[A-Za-z])|(?<![\w~]))/(?:home|Users)/[^/\s:;'\"]+"
_REPORTED_PACKAGES = ("numpy", "setuptools", "torch")


def render_bug_report(plan: Plan | None, findings: Sequence[Finding], environ: Mapping[str, str]) -> str:
    """Return the redacted page. It lists only those variables of `environ` that affect a build."""
    declared_names = plan.checkout.cmake_identifiers if plan else frozenset()
    settings = read_environment_settings(environ, Path.cwd(), lambda name: name in declared_names)
    shell_variables = get_build_variables(environ) | settings
    shell_variables |= {name: environ[name] for name in ("LD_PRELOAD", "PYTHONPATH") if name in environ}
    table_rows = _describe_system()
    options = {}
    if plan:
        table_rows += _describe_plan(plan)
        options = {name: option.value for name, option in plan.settings.options.items() if name not in shell_variables}

    blocks = ["## forge doctor", _render_table(table_rows), "### Findings", *_render_findings(findings)]
    for title, variables in (("Other settings", options), ("Environment", shell_variables)):
        if variables:
            blocks.append(f"### {title}")
            blocks.append(_render_code_block(f"{name}={value}" for name, value in variables.items()))
    return redact_personal_data("\n\n".join(blocks), environ) + "\n"


def redact_personal_data(text: str, environ: Mapping[str, str]) -> str:
    """Remove secrets from `text`, replace home directories with `~`, and replace the user name in paths with `USER`."""
    text = redaction.redact_secrets(text, environ)
    home_directories = {environ.get("HOME", "")}
    user_names = {environ.get("USER", ""), environ.get("LOGNAME", "")}
    # A container's user ID may have no passwd entry.
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        home_directories.add(account.pw_dir)
        user_names.add(account.pw_name)
    home_directories |= {os.path.realpath(directory) for directory in home_directories if directory}
    home_prefixes = {directory.rstrip("/") for directory in home_directories} - {""}
    for prefix in sorted(home_prefixes, key=len, reverse=True):
        text = re.sub(rf"(?:(?<=-[A-Za-z])|(?<![\w.])){re.escape(prefix)}(?![\w-])", "~", text)
    text = re.sub(_ANY_HOME_DIRECTORY, "~", text)
    for user_name in user_names - {"", "root"}:
        text = re.sub(rf"(?<=/){re.escape(user_name)}(?![\w-])", "USER", text)
    return text


def _describe_system() -> list[tuple[str, str]]:
    """Return (title, value) rows for forge, the operating system and the hardware."""
    host = read_host()
    distribution = ""
    with contextlib.suppress(OSError):
        distribution = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    system_parts = [distribution, f"Linux {platform.release()}", " ".join(platform.libc_ver())]
    return [
        ("forge", __version__),
        ("System", ", ".join(filter(None, system_parts))),
        ("Machine", f"{host.processor}, {host.cores} cores, {host.memory / 2**30:.0f} GiB"),
    ]


def _describe_plan(plan: Plan) -> list[tuple[str, str]]:
    """Return (title, value) rows for the checkout and for the tools and libraries that `plan` selects."""
    configuration = plan.configuration
    machine = plan.machine
    release = f"{configuration.package} {configuration.version}"
    rows = [
        ("Checkout", f"{release} ({configuration.generation} generation), {configuration.root}"),
        ("Preset", f"{plan.name}, {plan.build_type}, {plan.jobs} jobs"),
    ]
    components = {
        "Python": configuration.python,
        "C++": configuration.compiler,
        "CUDA host": configuration.cuda_host_compiler,
        **configuration.dependencies,
    }
    for title, component in components.items():
        if component:
            rows.append((title, f"{component.version or ''} {component.path} (from {component.origin})".strip()))
        elif title in configuration.disabled_reasons:
            rows.append((title, f"off: {configuration.disabled_reasons[title]}"))
    rows.append(("GPU code", configuration.cuda_arch_list or "none"))
    if machine.gpus.gpus:
        rows.append(("GPUs", ", ".join(f"{gpu.name} ({format_version(gpu.capability)})" for gpu in machine.gpus.gpus)))
        rows.append(("Driver", format_version(machine.gpus.driver)))
    tools = {"CMake": machine.tools.cmake, "ninja": machine.tools.ninja, "ccache": machine.tools.ccache}
    for title, tool in tools.items():
        rows.append((title, format_version(tool.version) if tool else "none"))
    distributions = machine.python.distributions
    packages = [f"{name} {distributions[name].version}" for name in _REPORTED_PACKAGES if name in distributions]
    rows.append(("Packages", ", ".join(packages) or "none"))
    return rows


def _render_findings(findings: Sequence[Finding]) -> list[str]:
    blocks = []
    for finding in findings:
        blocks.append(f"**{finding.severity}** `{finding.kind}`: {finding.cause}")
        if finding.evidence:
            blocks.append(_render_code_block(finding.evidence.splitlines()))
        if finding.fix:
            blocks.append(f"Fix: {finding.fix}")
    return blocks or ["None."]


def _render_table(rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"| {title} | {value.replace('|', '&#124;')} |" for title, value in rows)
    return "\n".join(["| | |", "|---|---|", *lines])


def _render_code_block(lines: Iterable[str]) -> str:
    # Four backticks, because the lines may contain a fence of three.
    return "\n".join(["````", *lines, "````"])

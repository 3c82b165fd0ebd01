"""Recreate the headers that CMake configured for the wheel's build and that the wheel does not ship."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.common.files import read_text_if_readable

_DEFINE_DIRECTIVE = re.compile(r"^#(define|cmakedefine(?:01)?) (\w+)(.*)", re.M)
_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}|@(\w+)@")
_UNRESOLVED_DEFINITION = re.compile(r"^#define \w+(?:.*\\\n)*.*(?:\$\{|@\w+@)(?:.*\\\n)*.*", re.M)


def render_configured_headers(
    include_directories: Sequence[Path], package_directory: Path, options: Mapping[str, str]
) -> dict[str, str]:
    """Return the text of each header for the wheel's `options`, by `#include` name."""
    headers = {}
    for name in torch_layout.CONFIGURED_HEADERS:
        directory = find_template_directory(include_directories, name)
        if directory is None or (package_directory / "include" / name).exists():
            continue
        # A system package has no template, only a header that was configured for another build.
        template = read_text_if_readable(directory / f"{name}.in") or read_text_if_readable(directory / name)
        variables = dict(options)
        if name == torch_layout.ONEDNN_VERSION_HEADER:
            variables |= _read_onednn_version(directory.parent)
        headers[name] = _render_template(template, variables)
    return headers


def find_template_directory(include_directories: Sequence[Path], name: str) -> Path | None:
    """Return the first of `include_directories` that contains the header `name` or its template."""
    for directory in include_directories:
        if (directory / f"{name}.in").exists() or (directory / name).exists():
            return directory
    return None


def _read_onednn_version(project_directory: Path) -> dict[str, str]:
    """Return the DNNL_VERSION_* variables, or none if the project's CMakeLists.txt does not state the version."""
    cmake_text = read_text_if_readable(project_directory / "CMakeLists.txt")
    version = re.search(r'PROJECT_VERSION "(\d+)\.(\d+)\.(\d+)"', cmake_text)
    if version is None:
        return {}
    return {"DNNL_VERSION_MAJOR": version[1], "DNNL_VERSION_MINOR": version[2], "DNNL_VERSION_PATCH": version[3]}


def _render_template(template: str, variables: Mapping[str, str]) -> str:
    """Emulate CMake's `configure_file`. A macro whose value is unknown is omitted, so that any use of it fails."""

    def render_directive(match: re.Match[str]) -> str:
        directive, name, value = match.groups()
        if directive == "define":
            # A header from another build can enable an option that is off in the wheel.
            if variables.get(name) == "OFF" and not value.strip():
                return ""
            return match[0]
        is_enabled = variables.get(name, "OFF") != "OFF"
        if directive == "cmakedefine01":
            return f"#define {name} {int(is_enabled)}"
        if is_enabled:
            return f"#define {name}{value}"
        return ""

    text = _DEFINE_DIRECTIVE.sub(render_directive, template)
    text = _VARIABLE_REFERENCE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)
    return _UNRESOLVED_DEFINITION.sub("", text)

"""List and install torch wheels with the target Python's pip or uv.

That applies the user's proxy, certificates and credentials, and the installer knows which wheels fit its Python.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchforge.common.errors import ForgeError
from torchforge.common.redaction import redact_secrets
from torchforge.common.versions import Version
from torchforge.discovery.python import TargetPython
from torchforge.provision.steps import run_reported_command
from torchforge.reporter import Reporter
from torchforge.resolve.environment import get_pip_arguments
from torchforge.tools import process

CPU_VARIANT = "cpu"
INDEX_VARIABLE = "FORGE_NIGHTLY_INDEX"
_PYTORCH_INDEX_PREFIX = "https://download.pytorch.org/whl"
_PYPI_URL = re.compile(r"https://pypi\.org/simple/?")
_NIGHTLY_VERSION = re.compile(
    r"[0-9]+(?:\.[0-9]+)*\.dev(?P<year>[0-9]{4})(?P<month>[0-9]{2})(?P<day>[0-9]{2})(?:\+(?P<variant>[a-z0-9.]+))?"
)
# Both match an index URL, which is the only group, or the setting that disables indexes.
_UV_INDEX_SETTING = re.compile(r"^--index-url (\S+)|^--no-index", re.MULTILINE)
_PIP_INDEX_SETTING = re.compile(r"\.index-url='(.+)'|\.no-index='(?i:1|true|yes|on)'")
_QUERY_TIMEOUT_SECONDS = 300
_MAX_EVIDENCE_LINES = 6


class Nightly(NamedTuple):
    day: date
    version: str
    variant: str
    """`cpu`, or a CUDA version such as `cu126`."""


def parse_nightly(version: str) -> Nightly | None:
    """Parse a version such as `2.7.0.dev20250131+cu126`. Return None if `version` is not that of a nightly."""
    match = _NIGHTLY_VERSION.fullmatch(version)
    if not match:
        return None
    try:
        day = date(int(match["year"]), int(match["month"]), int(match["day"]))
    except ValueError:
        return None
    # The wheels for some platforms have no local version label. They do not support CUDA.
    return Nightly(day, version, match["variant"] or CPU_VARIANT)


def get_variant_name(cuda_version: Version) -> str:
    """Return the wheel variant for `cuda_version`, such as `cu126`, or `cpu` if it is empty."""
    if not cuda_version:
        return CPU_VARIANT
    return f"cu{cuda_version[0]}{cuda_version[1]}"


def get_pytorch_index_url(variant: str, *, nightly: bool = True) -> str:
    if nightly:
        return f"{_PYTORCH_INDEX_PREFIX}/nightly/{variant}"
    return f"{_PYTORCH_INDEX_PREFIX}/{variant}"


@dataclass(frozen=True)
class PackageIndex:
    python: TargetPython
    url: str = ""
    """Empty for the index in the installer's configuration."""

    def __str__(self) -> str:
        return redact_secrets(self.url) or f"the index that {self.installer} is configured to use"

    @property
    def has_custom_url(self) -> bool:
        """Whether `url` is set and is not one of PyTorch's indexes."""
        return bool(self.url) and not self.url.startswith(_PYTORCH_INDEX_PREFIX)

    @property
    def installer(self) -> str:
        """`uv` or `pip`."""
        if get_pip_arguments(self.python, "")[0] == "uv":
            return "uv"
        return "pip"

    def is_user_configured(self) -> bool:
        """Return whether `url` is set, or the installer uses anything but PyPI. forge never overrides that choice."""
        if self.url:
            return True
        if self.installer == "uv":
            urls = _UV_INDEX_SETTING.findall(self._run_uv_compile("", "--emit-index-url").stdout)
        else:
            result = process.run_captured(get_pip_arguments(self.python, "config", "list"))
            self._check_result(result)
            urls = _PIP_INDEX_SETTING.findall(result.stdout)
        return any(not _PYPI_URL.fullmatch(url) for url in urls)

    def iter_nightlies(self) -> Iterator[Nightly]:
        """Iterate over the nightlies that fit the target Python, newest first.

        With uv, each item costs one query of the index, so consume only as many as needed.
        """
        versions = self._iter_versions_with_uv() if self.installer == "uv" else self._pip_versions
        return filter(None, map(parse_nightly, versions))

    def install_torch(self, version: str, reporter: Reporter, options: Sequence[str] = ()) -> None:
        """Install torch `version` and its dependencies. `options` are passed to the installer."""
        command = get_pip_arguments(
            self.python, "install", "--pre", *self._index_options, *options, f"torch=={version}"
        )
        # pip only warns if another package, such as torchvision, requires the replaced version.
        outcome = run_reported_command(
            f"Installing torch {version}",
            command,
            Path.cwd(),
            reporter,
            is_important=lambda line: "which is incompatible" in line,
        )
        if outcome.exit_status:
            raise ForgeError(
                "wheel-not-installed",
                f"{self.installer} could not install torch {version} from {self}.",
                evidence=outcome.output_tail,
                fix=f"Fix the error that {self.installer} reports, and run the command again.",
            )

    @property
    def _index_options(self) -> list[str]:
        if not self.url:
            return []
        return [f"--index-url={self.url}"]

    @cached_property
    def _pip_versions(self) -> list[str]:
        command = get_pip_arguments(self.python, "index", "versions", "--pre", *self._index_options, "torch")
        result = process.run_captured(command, timeout=_QUERY_TIMEOUT_SECONDS)
        # pip prints the same final error whether the index lacks torch or is unreachable.
        is_unreachable = re.search("Retrying|Could not fetch", result.output)
        if "No matching distribution" in result.stderr and not is_unreachable:
            return []
        self._check_result(result)
        match = re.search(r"^Available versions: (.*)", result.stdout, re.MULTILINE)
        if not match:
            return []
        return match[1].split(", ")

    def _iter_versions_with_uv(self) -> Iterator[str]:
        """Resolve torch repeatedly, excluding the earlier results, because uv has no command that lists versions."""
        seen_versions: list[str] = []
        while True:
            requirement = "torch" + ",".join(f"!={version}" for version in seen_versions)
            result = self._run_uv_compile(requirement, *self._index_options)
            if "No solution found" in result.stderr:
                return
            self._check_result(result)
            match = re.search(r"^torch==(\S+)", result.stdout, re.MULTILINE)
            if not match or match[1] in seen_versions:
                return
            seen_versions.append(match[1])
            yield match[1]

    def _run_uv_compile(self, requirement: str, *options: str) -> process.ProcessResult:
        """Run `uv pip compile` on `requirement`. Raise ForgeError only if uv does not start."""
        with tempfile.NamedTemporaryFile("w", suffix=".in") as file:
            file.write(requirement)
            file.flush()
            command = get_pip_arguments(
                self.python, "compile", "--pre", "--no-deps", "--no-header", *options, file.name
            )
            result = process.run_captured(command, timeout=_QUERY_TIMEOUT_SECONDS)
        self._check_installer_started(result)
        return result

    def _check_installer_started(self, result: process.ProcessResult) -> None:
        if result.status == process.SPAWN_FAILURE_STATUS:
            cause = f"{self.python.executable} has no pip, and uv is not on PATH."
            raise ForgeError("installer-missing", cause, fix=f"Run: {self.python.executable} -m ensurepip")

    def _check_result(self, result: process.ProcessResult) -> None:
        self._check_installer_started(result)
        if not result.ok:
            raise ForgeError(
                "index-unreachable",
                f"{self.installer} could not read {self}.",
                evidence=redact_secrets("\n".join(result.output.splitlines()[-_MAX_EVIDENCE_LINES:])),
                fix=f"Check the URL, and {self.installer}'s settings for proxies, certificates and credentials.",
            )

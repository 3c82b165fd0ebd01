"""Runs the preprocessor, and stores its output on disk with each distinct expansion of a file once."""

from __future__ import annotations

import os
import re
import shlex
import zlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine import naming
from torchforge.backends.overlay.engine.analysis.preprocessed import (
    PREPROCESSOR_FLAGS,
    FileExpansion,
    TranslationUnit,
    split_output,
)
from torchforge.runtime import disk_cache
from torchforge.runtime.files import write_if_changed
from torchforge.tools.process import run_captured

_TIMEOUT_SECONDS = 600
_MAX_STUBBED_HEADERS = 40
_MISSING_HEADER = re.compile(r"fatal error: '?([^\s:']+)(?:: No such file|' file not found)")


class PreprocessorJob(NamedTuple):
    """All fields are JSON values, because a job can run in another process."""

    key: str
    """The digest of everything that the result depends on."""
    result_path: str
    store_directory: str
    commands: Sequence[Sequence[str]]
    """A compile command for each variant, without `-c` or an output. The last argument is the source."""
    path_prefixes: Sequence[Sequence[str]]
    """Pairs of a file name's prefix and its replacement, which give the base's and the checkout's files equal names."""


class ExpansionStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._expansions: dict[str, FileExpansion] = {}

    def load_units(self, job: PreprocessorJob) -> list[TranslationUnit] | None:
        """Return the stored result of `job`, which is empty if the preprocessor failed, or None if there is none."""
        entries = disk_cache.load_entry(job.result_path, job.key)
        if entries is None:
            return None
        units = []
        for digests, parents in entries:
            if not all(digest in self._expansions or self._load_expansion(digest) for digest in digests):
                return None
            units.append(TranslationUnit([self._expansions[digest] for digest in digests], parents))
        return units

    def _load_expansion(self, digest: str) -> bool:
        entry = disk_cache.load_entry(self._directory / digest, digest)
        if entry is None:
            # `run_job` writes only the expansions that have no file.
            (self._directory / digest).unlink(missing_ok=True)
            return False
        path, index_terms, compressed_text = entry
        self._expansions[digest] = FileExpansion(digest, path, partial(_decompress, compressed_text), index_terms)
        return True


def run_job(job: PreprocessorJob) -> None:
    """Preprocess the source of `job`, and store the result."""
    expansions: dict[str, FileExpansion] = {}
    resolve_path = partial(_resolve_path, tuple(map(tuple, job.path_prefixes)))
    outputs = [_run_preprocessor(command, job) for variant in job.commands for command in _list_passes(variant)]
    entries = []
    if outputs and all(outputs):
        for output in outputs:
            unit = split_output(output, resolve_path, expansions)
            entries.append(([file.digest for file in unit.files], unit.parents))
    for digest, file in expansions.items():
        path = Path(job.store_directory, digest)
        if not path.exists():
            compressed_text = zlib.compress(file.text.encode("utf-8", "surrogateescape"), 1)
            disk_cache.save_entry(path, digest, (file.path, file.index_terms, compressed_text))
    disk_cache.save_entry(job.result_path, job.key, entries)


def _list_passes(command: Sequence[str]) -> list[list[str]]:
    """Return the host compiler's commands that preprocess the source. nvcc has a host pass and device passes."""
    if not command[-1].endswith(".cu"):
        return [list(command)]
    dry_run = run_captured([*command, "-c", "--dryrun", "-o", os.devnull])
    passes = []
    for line in dry_run.stderr.splitlines():
        if " -E " in line:
            arguments = shlex.split(line.removeprefix("#$ "))
            passes.append(arguments[: arguments.index("-o")])
    return passes


def _run_preprocessor(command: Sequence[str], job: PreprocessorJob) -> str:
    """Return the output, or "" on failure. A missing third-party header counts as empty."""
    stub_directory = Path(f"{job.result_path}.stubs")
    environment = {**os.environ, "LC_ALL": "C"}
    for _ in range(_MAX_STUBBED_HEADERS):
        arguments = [*command, *PREPROCESSOR_FLAGS, "-idirafter", str(stub_directory)]
        result = run_captured(arguments, env=environment, timeout=_TIMEOUT_SECONDS)
        if result.ok:
            return result.stdout
        missing_header = _MISSING_HEADER.search(result.stderr)
        if (
            not missing_header
            or missing_header[1].startswith(("/", "."))
            or naming.get_header_generator(missing_header[1])
        ):
            break
        write_if_changed(stub_directory / missing_header[1], "")
    return ""


@cache
def _resolve_path(prefixes: tuple[tuple[str, ...], ...], file_name: str) -> str:
    # A line marker escapes backslashes and quotes, and Clang also escapes each byte of a non-ASCII character.
    file_name = re.sub(rb"\\([0-7]{3}|.)", _unescape, os.fsencode(file_name)).decode("utf-8", "surrogateescape")
    for path in (os.path.normpath(file_name), os.path.realpath(file_name)):
        for prefix, replacement in prefixes:
            if path.startswith(prefix):
                return replacement + path.removeprefix(prefix)
    return file_name


def _unescape(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)]) if len(escape[1]) == 3 else escape[1]


def _decompress(data: bytes) -> str:
    return zlib.decompress(data).decode("utf-8", "surrogateescape")

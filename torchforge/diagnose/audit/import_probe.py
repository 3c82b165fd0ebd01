"""Import the built package in a child process and compare the features that it reports with the configuration."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.errors import Finding
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.common.versions import format_version, parse_version
from torchforge.diagnose.catalog import create_finding, diagnose_output
from torchforge.resolve.configuration import Configuration
from torchforge.tools.process import Command, run_captured

_PROBE_SCRIPT = TARGET_SCRIPTS_DIRECTORY / "probes/build_info.py"
_IMPORT_TIMEOUT_SECONDS = 600
_MAX_EVIDENCE_LENGTH = 300


class ImportResult(NamedTuple):
    build_info: Mapping[str, Any]
    """The JSON that `build_info.py` printed. It is empty if the import failed."""
    error_output: str = ""

    @property
    def mapped_files(self) -> list[Path]:
        return [Path(path) for path in self.build_info.get("mapped_files", ())]


class _FeatureComparison(NamedTuple):
    title: str
    reported: str
    planned: str


def run_import_probe(configuration: Configuration, environ: Mapping[str, str], cwd: Path) -> ImportResult:
    command: Command = [configuration.python.path, "-X", "faulthandler", _PROBE_SCRIPT, configuration.package]
    result = run_captured(command, cwd=cwd, env=environ, timeout=_IMPORT_TIMEOUT_SECONDS)
    # The package may print other lines while it is imported.
    json_line = re.search(r'^\{.*"mapped_files".*\}$', result.stdout, re.MULTILINE)
    if json_line:
        return ImportResult(json.loads(json_line[0]))
    return ImportResult({}, result.output or f"{configuration.python.path} exited with status {result.status}.")


def check_import_result(result: ImportResult, configuration: Configuration) -> Iterator[Finding]:
    if result.error_output:
        last_line = result.error_output.splitlines()[-1][:_MAX_EVIDENCE_LENGTH]
        fallback = create_finding("import-failed", last_line, package=configuration.package)
        yield diagnose_output(result.error_output, fallback)
    for title, reported, planned in _compare_features(result.build_info, configuration):
        if reported != planned:
            yield create_finding("build-differs-from-plan", title=title, reported=reported, planned=planned)
    yield from _check_cudnn_version(result.build_info)


def _check_cudnn_version(build_info: Mapping[str, Any]) -> Iterator[Finding]:
    """Require the loaded cuDNN to have the major version of the headers, and at least their minor version."""
    compiled_version = tuple(build_info.get("cudnn_compiled", ()))
    loaded_version = tuple(build_info.get("cudnn_loaded", ()))
    if not compiled_version or not loaded_version:
        return
    if loaded_version[0] != compiled_version[0] or loaded_version[:2] < compiled_version[:2]:
        yield create_finding(
            "cudnn-header-library-mismatch",
            compiled=format_version(compiled_version),
            loaded=format_version(loaded_version),
        )


def _compare_features(build_info: Mapping[str, Any], configuration: Configuration) -> Iterator[_FeatureComparison]:
    """Yield the reported and the planned value of each feature that `build_info` contains."""
    dependencies = configuration.dependencies
    if "cuda" in build_info:
        cuda = dependencies["cuda"]
        planned_cuda = cuda.version if cuda else None
        yield _FeatureComparison("CUDA", _format_major_minor(build_info["cuda"]), _format_major_minor(planned_cuda))
    if build_info.get("architectures") and configuration.cuda_arch_list:
        sm_numbers = re.findall(r"sm_([0-9]+)", build_info["architectures"])
        built_capabilities = {divmod(int(number), 10) for number in sm_numbers}
        planned_capabilities = set(map(parse_version, configuration.cuda_arch_list.split(";")))
        yield _FeatureComparison(
            "its GPU architectures",
            ";".join(map(format_version, sorted(built_capabilities))),
            ";".join(map(format_version, sorted(planned_capabilities))),
        )
    for name in ("cudnn", "magma", "mkl"):
        if name in build_info:
            title = LIBRARY_SPECS[name].title
            yield _FeatureComparison(title, _format_on_off(build_info[name]), _format_on_off(dependencies[name]))
    cudnn = dependencies["cudnn"]
    if build_info.get("cudnn_compiled") and cudnn and cudnn.version:
        compiled_version = format_version(build_info["cudnn_compiled"])
        yield _FeatureComparison("cuDNN", _format_major_minor(compiled_version), _format_major_minor(cudnn.version))
    if "lapack" in build_info and (dependencies["mkl"] or dependencies["openblas"]):
        yield _FeatureComparison("LAPACK", _format_on_off(build_info["lapack"]), "on")


def _format_major_minor(version: str | None) -> str:
    if not version:
        return "off"
    return format_version(parse_version(version)[:2])


def _format_on_off(value: object) -> str:
    return "on" if value else "off"

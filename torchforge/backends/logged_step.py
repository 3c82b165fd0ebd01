"""Runs the configure or build step with a complete log, and diagnoses a failure from that log."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.redaction import redact_secrets
from torchforge.reports.timings import get_ccache_log_path, get_farm_log_path
from torchforge.runtime.files import read_text_or_empty
from torchforge.tools import process
lazy from torchforge.diagnose.explain import explain_stream

_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_EVIDENCE_LINE_COUNT = 5
_MAX_EVIDENCE_LINE_LENGTH = 200


def parse_outage_warning(line: str) -> Finding | None:
    """Parse the warning that the compiler launcher prints when it cannot use the cache, the farm or nvcc's stages."""
    match = re.fullmatch(r"forge: warning: (?P<cause>.+) \[(?P<kind>[a-z-]+)\]", line)
    if not match:
        return None
    if match["kind"] == "nvcc-stages-unknown":
        fix = "Upgrade forge, or configure with `-D FORGE_CUDA_STAGES=0`, which always runs plain nvcc."
        return Finding("nvcc-stages-unknown", "warning", match["cause"], fix=fix)
    return Finding(match["kind"], "warning", match["cause"], fix="`forge doctor` checks the connection.")


def strip_color_codes(line: str) -> str:
    return _COLOR_CODE.sub("", line)


def run_logged_step(
    step_name: str,
    command: list[str],
    on_line: Callable[[str], None],
    *,
    cwd: Path,
    env: Mapping[str, str],
    log_directory: Path,
    source_build_dir: Path | None = None,
) -> None:
    """Run `command`, passing each output line to `on_line` and to `<step_name>.log` in `log_directory`.

    `step_name` is `configure` or `build`. If the command fails, raise ForgeError with a diagnosis, which is checked
    against the checkout `cwd` and against `source_build_dir`.
    """
    log_path = log_directory / f"{step_name}.log"
    log_directory.mkdir(parents=True, exist_ok=True)
    # The paths are relative to ninja's working directory, because ccache would expand a `$` in an absolute path.
    env = {
        **env,
        "CCACHE_STATSLOG": str(get_ccache_log_path(Path())),
        "FORGE_REMOTE_LOG": str(get_farm_log_path(Path())),
    }
    with log_path.open("w", encoding="utf-8", errors="replace", buffering=1) as log_file:

        def handle_line(line: str) -> None:
            log_file.write(redact_secrets(strip_color_codes(line)) + "\n")
            on_line(line)

        log_file.write(f"$ {shlex.join(command)}\n")
        exit_status = process.run_streamed(command, handle_line, cwd=cwd, env=env)
    if exit_status:
        findings = _read_plan_differences(log_directory) or _diagnose_log(step_name, log_path, cwd, source_build_dir)
        raise ForgeError.from_findings(findings, log=log_path)


def _read_plan_differences(log_directory: Path) -> list[Finding]:
    """Return an error for each setting that CMake resolved differently from the plan."""
    fix = (
        "Search the log for that name: CMake usually reports what it could not find. "
        "Install that, or disable the option with `-D`."
    )
    differences = read_text_or_empty(log_directory / "differences.txt").splitlines()
    return [Finding("plan-not-met", "error", difference, fix=fix) for difference in differences]


def _diagnose_log(step_name: str, log_path: Path, root: Path, build_dir: Path | None) -> list[Finding]:
    """Return the errors in `log_path` with the note on their upstream fix, or else one that quotes the last lines."""
    with log_path.open("rb") as log_file:
        findings = explain_stream(log_file, root, build_dir)
    if has_error(findings):
        return [finding for finding in findings if finding.severity != "warning"]
    last_lines = log_path.read_text(encoding="utf-8").splitlines()[-_EVIDENCE_LINE_COUNT:]
    evidence = "\n".join(line[:_MAX_EVIDENCE_LINE_LENGTH] for line in last_lines)
    return [Finding("unknown-failure", "error", f"The {step_name} failed.", evidence)]

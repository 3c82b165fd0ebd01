"""Check the diagnoses of a log against the checkout and the build that produced it.

`missing_header` and `undefined_symbol` correct or confirm a cause. `upstream_fix` searches the clone's history.
"""

import contextlib
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.diagnose.investigation.missing_header import check_missing_header
from torchforge.diagnose.investigation.undefined_symbol import check_undefined_symbol
from torchforge.diagnose.investigation.upstream_fix import find_upstream_fix

_BUILD_TOOLS = ("compiler", "nvcc", "assembler", "linker", "loader", "cmake")


def investigate_diagnoses(diagnoses: list[Diagnosis], root: Path, build_dir: Path | None) -> list[Finding]:
    """Return the findings of `diagnoses` after checking them against `build_dir`, and a note on an upstream fix."""
    findings = [_check_against_build(diagnosis, root, build_dir).to_finding() for diagnosis in diagnoses]
    first_error = next((diagnosis for diagnosis in diagnoses if diagnosis.finding.severity == "error"), None)
    if first_error and (first_error.facts.get("tool") in _BUILD_TOOLS or "program" in first_error.facts):
        # A damaged repository must not mask the failure of the build.
        with contextlib.suppress(ForgeError):
            if note := find_upstream_fix(root, first_error):
                findings.append(note)
    return findings


def _check_against_build(diagnosis: Diagnosis, root: Path, build_dir: Path | None) -> Diagnosis:
    if build_dir is None or diagnosis.finding.severity != "error":
        return diagnosis
    # compile_commands.json is missing or truncated if CMake did not finish.
    with contextlib.suppress(OSError, ValueError):
        if "header" in diagnosis.facts:
            return check_missing_header(build_dir, diagnosis)
        if "symbol" in diagnosis.facts:
            return check_undefined_symbol(root, build_dir, diagnosis)
    return diagnosis

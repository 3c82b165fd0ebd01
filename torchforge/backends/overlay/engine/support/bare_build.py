"""usage: bare_build.py BUILD_DIR [LIBRARY]

Builds the overlay for `cmake --build --preset wheel`, without forge. It imports the copy of the engine that it is in.
With LIBRARY, it builds that library of the tests instead, and prints its path if there is one.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path


def _log_message(text: str) -> None:
    sys.stderr.write(f"{text}\n")


def main(build_dir: Path, library_name: str = "") -> int:
    sys.path.insert(0, str(Path(__file__).parents[5]))
    from torchforge.backends.overlay.engine.config import OverlayConfig
    from torchforge.backends.overlay.engine.driver import build_overlay
    from torchforge.backends.overlay.engine.helper_libraries import build_helper_library
    from torchforge.common.errors import Finding, ForgeError
    from torchforge.runtime.locks import lock_checkout
    from torchforge.runtime.workspace import read_cmake_cache

    cache = read_cmake_cache(build_dir)
    config = OverlayConfig.from_cmake_cache(Path(cache["CMAKE_HOME_DIRECTORY"]), build_dir, cache)

    def run_ninja(directory: Path, targets: Sequence[str], _outdated_steps: object) -> int:
        command = [config.get_value("CMAKE_MAKE_PROGRAM"), "-j", config.get_value("FORGE_JOBS"), *targets]
        ninja_status = subprocess.call(command, cwd=directory, stdout=sys.stderr if library_name else None)
        if ninja_status != 0:
            cause = f"ninja failed with exit status {ninja_status} in {directory}."
            raise ForgeError("compile-failed", cause, fix="")
        # Only forge reports the number of steps.
        return 0

    exit_status = 0
    findings: Sequence[Finding] = ()
    try:
        if library_name:
            library = build_helper_library(config, library_name, lambda directory: partial(run_ninja, directory))
            sys.stdout.write(str(library or ""))
        else:
            with lock_checkout(config.root, _log_message):
                findings = build_overlay(config, partial(run_ninja, config.work_directory), os.environ).findings
    except ForgeError as error:
        findings = error.findings
        exit_status = error.exit_code
    for finding in findings:
        lines = [f"{finding.severity}: {finding.cause}", finding.evidence, finding.fix]
        _log_message("\n".join(line for line in lines if line))
    return exit_status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))

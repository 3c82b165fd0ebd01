"""usage: python -m torchforge.backends.overlay.preparation.worker BUILD_DIR SCRATCH_DIRECTORY

Creates each shared result that is missing. It does not hold the checkout's lock, so the engine runs with
SCRATCH_DIRECTORY as its build directory.
"""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.build_context import BuildContext
from torchforge.backends.overlay.engine.codegen.generators import CodeGenerator
from torchforge.backends.overlay.engine.codegen.inputs import Revision
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.backends.overlay.engine.stages.analyze import Analysis, analyze_edits
from torchforge.backends.overlay.preparation.samples import precompile_sample_headers
from torchforge.runtime.launcher.invocation import run_command
from torchforge.runtime.work_locks import INTERRUPT_FILE_VARIABLE
from torchforge.runtime.workspace import read_cmake_cache

_LOWEST_PRIORITY = 19


def _lower_priority() -> None:
    os.nice(_LOWEST_PRIORITY)
    # With autogroups, Linux compares the nice values of processes only within a session, and this one is new.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_LOWEST_PRIORITY), encoding="ascii")


def _analyze_checkout(config: OverlayConfig) -> Analysis:
    return analyze_edits(BuildContext.from_tree(read_tree(config)))


def _generate_base_code(analysis: Analysis) -> None:
    context = analysis.context
    for name, rule in context.baseline.cmake_model["generators"].items():
        generator = CodeGenerator(context.tree, analysis.scope.generator_inputs, name, rule)
        if name in torch_layout.CXX_GENERATORS and not generator.get_shared_stamp_path().exists():
            generator.write_request(Revision.BASE)
            if run_command(list(generator.create_step(Revision.BASE).command)) != 0:
                sys.exit(f"The generator {name} failed.")


def main(build_dir: Path, scratch_directory: Path) -> None:
    # Only stderr is logged.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if INTERRUPT_FILE_VARIABLE in os.environ:
        _lower_priority()
    cache = read_cmake_cache(build_dir)
    config = OverlayConfig.from_cmake_cache(Path(cache["CMAKE_HOME_DIRECTORY"]), build_dir, cache)
    scratch_config = replace(config, build_dir=scratch_directory)
    # Nearly every edit needs the precompiled headers, and the fewest need the index.
    precompile_sample_headers(read_tree(scratch_config), config, scratch_directory)
    _generate_base_code(_analyze_checkout(scratch_config))
    _analyze_checkout(scratch_config).scope.identifier_index.load_base_index()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

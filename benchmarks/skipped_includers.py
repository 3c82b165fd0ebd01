"""Checks that the includers which forge skips after a header edit compile to the same code. `replay.py` runs it.

Sources are compiled without optimization, so that the assembly has each inline function that they use. An includer
that forge selects is the positive control: its code is expected to change.
"""

import hashlib
import re
import subprocess
from pathlib import Path

from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.compiler_commands import CommandFactory
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.backends.overlay.engine.pipeline import preview_plan
from torchforge.backends.state import load_state

# A skipped source keeps the old line numbers in its error messages.
ASSEMBLY_FLAGS = ["-O0", "-g0", "-w", "-U__LINE__", "-D__LINE__=0", "-S", "-o", "-"]


def read_plan(root: Path) -> CompilePlan:
    configuration = load_state(root).configuration
    config = OverlayConfig.from_cmake_cache(root, configuration.build_dir, configuration.variables)
    return preview_plan(read_tree(config))


def digest_assembly(plan: CompilePlan, path: str) -> str | None:
    """Return a digest of the code of the source `path`, or None if it does not compile."""
    plan.analysis.header_search.update_generated_includes()
    library = plan.analysis.library_selector.find_for_existing_source(path)
    unit = CompileUnit(path, library, plan.context.get_initial_variants(path)[0])
    result = subprocess.run([*CommandFactory(plan).create_command(unit), *ASSEMBLY_FLAGS], capture_output=True)
    if result.returncode:
        return None
    # The numbers of local labels, and the order of definitions, depend on the declarations that were parsed.
    lines = re.sub(rb"\.L[\w.]+|\s# [^\n\"]*", b".L", result.stdout).splitlines()
    return hashlib.sha256(b"\n".join(sorted(lines))).hexdigest()


def sample_skipped_includers(plan: CompilePlan, count: int, seed: int) -> list[str]:
    """Return `count` skipped includers. All commits use one random order, so a base version is often compiled once."""
    analysis = plan.analysis
    includers = set()
    for header in analysis.changed_headers:
        includers |= analysis.scope.include_graph.get_unconditional_includers(header)
    paths = [
        path
        for path in (includers & plan.context.baseline.built_sources) - plan.source_reasons.keys()
        if path.endswith(".cpp")
        and analysis.library_selector.find_for_existing_source(path)
        and not analysis.header_search.get_missing_headers(path)
    ]
    return sorted(paths, key=lambda path: hashlib.sha256(f"{seed} {path}".encode()).digest())[:count]


def select_controls(plan: CompilePlan) -> list[str]:
    """Return at most one unedited source that forge compiles because it uses a changed declaration."""
    generated_files = plan.context.tree.generated_files
    reasons = plan.overlaid_sources
    return [path for path in reasons if reasons[path].startswith("uses ") and path not in generated_files][:1]

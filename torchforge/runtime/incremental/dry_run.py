"""Let `ninja -n` list the whole next build. On its own it stops at the first step that may regenerate the graph."""

from __future__ import annotations

from collections import namedtuple

from torchforge.runtime.incremental.graph import RECONFIGURE_MESSAGE, GraphTracker
from torchforge.runtime.incremental.manifest import read_edges, write_manifest_alias
from torchforge.runtime.incremental.steps import StepTracker

DryRunInputs = namedtuple("DryRunInputs", ["manifest_path", "reconfigure_step"])
"""The file for `ninja -f`, and the description of the CMake run that precedes its steps, or "" if there is none."""


def prepare_dry_run(graph: GraphTracker) -> DryRunInputs:
    """Invalidate stale steps without running CMake, and write the manifest for `ninja -n`."""
    reason = graph.get_reconfigure_reason()
    reconfigure_step = ""
    missing_sources = []
    if reason is None:
        graph.save_state()
    else:
        reconfigure_step = f"{RECONFIGURE_MESSAGE}, because {reason.description}"
        missing_sources = graph.find_missing_sources()
    if missing_sources:
        # ninja rejects a second `build` statement for the same output.
        declared_outputs = {output for edge in read_edges(graph.build_dir) for output in edge.outputs}
        missing_sources = [path for path in missing_sources if path not in declared_outputs]

    steps = StepTracker(graph.build_dir)
    # A new graph that needs a reconfigure may be truncated, which would make valid outputs look obsolete.
    if reason is None or steps.is_graph_summary_current:
        steps.invalidate_stale_outputs()
    return DryRunInputs(write_manifest_alias(graph.build_dir, missing_sources), reconfigure_step)

"""Runs the stages in order. Each takes the result of the previous one and returns its own:

    BuildContext -analyze-> Analysis -generate-> CompilePlan -compile-> CompiledObjects -link-> Manifest

The symbols of the compiled objects can show that more has to be compiled. The link stage reports this as
`LinkRequirements`, and the generate and compile stages run again with them.
"""

from __future__ import annotations

from collections.abc import Mapping

from torchforge.backends.overlay.engine.build_context import BuildContext
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.incremental.steps import start_background_preparation
from torchforge.backends.overlay.engine.link.binder import bind_symbols
from torchforge.backends.overlay.engine.link.binding import Binding
from torchforge.backends.overlay.engine.manifest import Manifest
from torchforge.backends.overlay.engine.ninja_file import RunSteps
from torchforge.backends.overlay.engine.stages.analyze import analyze_edits
from torchforge.backends.overlay.engine.stages.compile import CompiledObjects, compile_units, recompile_units
from torchforge.backends.overlay.engine.stages.generate import extend_plan, generate_plan
from torchforge.backends.overlay.engine.stages.link import link_overlay
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.common.errors import ForgeError, has_error


def preview_plan(tree: SourceTree) -> CompilePlan:
    """Return the plan without running a generator or a compiler. Refusals are in its findings, and are not raised."""
    return generate_plan(analyze_edits(BuildContext.from_tree(tree)), run_steps=None)


def compile_edits(tree: SourceTree, run_steps: RunSteps) -> CompiledObjects:
    """Run the stages analyze, generate and compile. Raise ForgeError if an edit is refused or a step fails."""
    analysis = analyze_edits(BuildContext.from_tree(tree))
    plan = generate_plan(analysis, run_steps)
    _raise_refusals(plan)
    return compile_units(plan, run_steps)


def build_edits(tree: SourceTree, fingerprint: str, run_steps: RunSteps, environment: Mapping[str, str]) -> Manifest:
    """Run all stages, and return the manifest of the overlay without writing it."""
    compiled = compile_edits(tree, run_steps)
    binding = Binding()
    while compiled.plan.units:
        binding = bind_symbols(compiled.plan)
        plan = extend_plan(compiled.plan, binding.requirements, binding.findings, run_steps)
        _raise_refusals(plan)
        previous = compiled
        compiled = recompile_units(plan, previous, run_steps)
        if compiled.has_same_objects(previous):
            break
    manifest = link_overlay(compiled, binding, fingerprint, environment)
    start_background_preparation(tree.config, compiled.steps, environment)
    return manifest


def _raise_refusals(plan: CompilePlan) -> None:
    if has_error(plan.findings):
        raise ForgeError.from_findings(plan.findings)

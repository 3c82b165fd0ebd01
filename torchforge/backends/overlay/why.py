"""`forge why` for an overlay."""

import os
from collections.abc import Sequence
from pathlib import Path

from torchforge.backends.overlay.cost_history import CostHistory
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.costs import LINK_SECONDS
from torchforge.backends.overlay.engine.driver import read_current_manifest, read_tree
from torchforge.backends.overlay.engine.ninja_file import OverlayStep, select_outdated_steps, write_ninja_file
from torchforge.backends.overlay.engine.pipeline import preview_plan
from torchforge.backends.overlay.engine.predictions import predict_findings
from torchforge.backends.overlay.engine.routes import Route, RouteFinder, RouteKind
from torchforge.backends.overlay.engine.stages.compile import bundle_slices, preview_compile_steps
from torchforge.common.errors import has_error
from torchforge.common.units import format_count, format_duration
from torchforge.reporter import CommandOutput

_PREVIEW_FILE_NAME = "preview.ninja"
_MAX_LISTED_CAUSES = 10
_MAX_LISTED_OBJECTS = 5


def explain_overlay(config: OverlayConfig, file_names: Sequence[str], working_directory: Path) -> CommandOutput:
    """Report what the next build does, and the route of each of `file_names`, relative to `working_directory`."""
    tree = read_tree(config)
    plan = preview_plan(tree)
    steps: list[OverlayStep] = []
    objects_by_cause: dict[str, list[str]] = {}
    is_built = read_current_manifest(tree) is not None
    findings = plan.get_user_findings() if is_built else predict_findings(plan)
    if not (is_built or has_error(findings)):
        plan = bundle_slices(plan)
        for generator in plan.pending_generators:
            steps += generator.create_steps()
        compile_steps = preview_compile_steps(plan)
        if not plan.pending_generators:
            write_ninja_file(config, compile_steps, _PREVIEW_FILE_NAME)
            compile_steps = select_outdated_steps(config, compile_steps, _PREVIEW_FILE_NAME)
        steps += compile_steps
        objects_by_cause = _group_objects_by_cause(plan, {step.output for step in compile_steps})
    history = CostHistory(config)
    seconds = sum(step.estimated_seconds for step in history.correct_estimates(steps))
    if steps:
        seconds = round(seconds + LINK_SECONDS, 1)
    output = CommandOutput({"steps": [step.output for step in steps], "seconds": seconds, "causes": objects_by_cause})
    output.document["findings"] = [finding.to_json() for finding in findings]
    if has_error(findings):
        output.document["seconds"] = None
        output.text.append("The next build will be refused.")
    elif steps:
        step_count = format_count(len(steps), "step")
        output.text.append(f"The next build runs up to {step_count}: about {format_duration(seconds)} of one core.")
        if plan.pending_generators:
            output.text.append("  Generated code may add to them.")
        for cause, object_paths in list(objects_by_cause.items())[:_MAX_LISTED_CAUSES]:
            output.text.append(f"  {cause}: {_format_object_names(object_paths)}")
    elif not file_names:
        output.text.append("There is nothing to compile.")

    finder = RouteFinder(plan)
    routes = {name: _find_file_route(finder, config.root, working_directory / name) for name in file_names}
    for name, route in routes.items():
        routes[name] = route._replace(seconds=round(route.seconds * history.get_compile_factor(), 1))
    output.document["files"] = {name: route.to_json() for name, route in routes.items()}
    if routes:
        rows = [(name, route.kind.value, _format_cost(route), route.reason) for name, route in routes.items()]
        output.text.append(rows)
    output.text.extend(findings)
    return output


def _group_objects_by_cause(plan: CompilePlan, object_paths: set[str]) -> dict[str, list[str]]:
    objects_by_cause: dict[str, list[str]] = {}
    for unit in plan.units:
        if not unit.is_secondary and unit.object_path in object_paths:
            objects_by_cause.setdefault(plan.source_reasons[unit.path], []).append(unit.object_path)
    return objects_by_cause


def _format_object_names(object_paths: list[str]) -> str:
    names = ", ".join(Path(path).stem for path in object_paths[:_MAX_LISTED_OBJECTS])
    if len(object_paths) > _MAX_LISTED_OBJECTS:
        return f"{names} and {len(object_paths) - _MAX_LISTED_OBJECTS} more"
    return names


def _find_file_route(finder: RouteFinder, root: Path, path: Path) -> Route:
    real_path = Path(os.path.realpath(path))
    if not real_path.is_relative_to(root):
        return Route(RouteKind.NONE, "it is outside the checkout")
    return finder.find_route(str(real_path.relative_to(root)))


def _format_cost(route: Route) -> str:
    if route.kind != RouteKind.OVERLAY or not route.step_count:
        return ""
    return f"up to {format_count(route.step_count, 'step')}, {format_duration(route.seconds)}"

"""For `forge why`: how an edit of a file would reach the running torch, and its maximum cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.changes import SOURCE_BUILD_REASONS, find_submodule_users
from torchforge.backends.overlay.engine.analysis.include_graph import get_generator_node
from torchforge.backends.overlay.engine.analysis.roles import Role, get_role, is_source
from torchforge.backends.overlay.engine.codegen.generators import GENERATOR_SECONDS
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.config import REFUSAL_PHRASE
from torchforge.backends.overlay.engine.costs import (
    GENERATED_SOURCE_COUNTS,
    SOURCE_BUILD_SECONDS_PER_STEP,
    estimate_compile_seconds,
    estimate_generated_code_seconds,
)
from torchforge.common.units import format_count


class RouteKind(Enum):
    LIVE = "live"
    OVERLAY = "overlay"
    NONE = "none"
    SOURCE_BUILD = "source"


class Route(NamedTuple):
    kind: RouteKind
    reason: str
    step_count: int = 0
    seconds: float = 0
    """The time on one core, without cache hits."""

    def to_json(self) -> dict[str, object]:
        return {"route": self.kind.value, "steps": self.step_count, "seconds": self.seconds, "reason": self.reason}


_MISSING_TOOLKIT_REASON = (
    "it is CUDA code, and this preset has no CUDA toolkit, so a build omits it and hides the GPUs. "
    "To compile it, configure for a GPU, for example: `forge configure --preset wheel-sm90`"
)
_NOT_IN_WHEEL = Route(RouteKind.NONE, "the wheel was built without it")


class RouteFinder:
    def __init__(self, plan: CompilePlan) -> None:
        self._plan = plan
        self._analysis = plan.analysis
        self._context = plan.context
        self._baseline = plan.context.baseline
        self._include_graph = plan.analysis.scope.include_graph
        self._source_routes: dict[str, Route] = {}

    def find_route(self, path: str) -> Route:
        """Return the route of `path`, which is relative to the checkout and need not exist."""
        direct_route = self._get_role_route(path)
        refusal_prefix = f"{path} {REFUSAL_PHRASE}"
        for finding in self._plan.findings:
            if finding.cause.startswith(refusal_prefix) and direct_route.kind != RouteKind.SOURCE_BUILD:
                return self._create_source_build_route(finding.cause.removeprefix(refusal_prefix).removesuffix("."))
        generators = self._analysis.scope.generator_inputs.get_dependent_generators(path)
        if not generators or direct_route.kind == RouteKind.SOURCE_BUILD:
            return direct_route
        generated_route = self._get_generator_route(generators)
        if direct_route.kind == RouteKind.NONE or generated_route.kind == RouteKind.SOURCE_BUILD:
            return generated_route
        return Route(
            RouteKind.OVERLAY,
            f"{direct_route.reason}; also, {generated_route.reason}",
            direct_route.step_count + generated_route.step_count,
            direct_route.seconds + generated_route.seconds,
        )

    def _get_generator_route(self, generators: list[str]) -> Route:
        if generators == [torch_layout.STUBS]:
            seconds = GENERATOR_SECONDS[torch_layout.STUBS]
            return Route(RouteKind.OVERLAY, "the type stubs are generated from it", 1, seconds)
        reason = "code is generated from it, and only the generated functions that change are compiled"
        return self._combine_routes([], generators, reason)

    def _get_role_route(self, path: str) -> Route:
        role = get_role(path)
        if role in SOURCE_BUILD_REASONS:
            return self._create_source_build_route(SOURCE_BUILD_REASONS[role])
        if role == Role.SOURCE:
            route = self._get_source_route(path)
            # A source that is not compiled by itself may be included by other sources.
            if route.kind != RouteKind.NONE or path not in self._include_graph:
                return route
        if role == Role.BUILD_FILE:
            reason = "changes to source lists, macros, warnings and code for other platforms are supported"
            route = self._combine_routes(self._baseline.built_sources, torch_layout.CXX_GENERATORS, reason)
            return route._replace(reason=f"{reason}; any other change in it needs a source build")
        if role == Role.HEADER_ONLY_SUBMODULE:
            includers = find_submodule_users(self._include_graph, self._baseline, path)
            return self._combine_routes(includers, [], "the sources that include it are compiled")
        if role == Role.HEADER or any(map(is_source, self._include_graph.get_transitive_includers(path) - {path})):
            return self._get_header_route(path, role)
        if role == Role.LIVE:
            return Route(RouteKind.LIVE, "Python reads it from the checkout")
        if role == Role.OTHER_BACKEND:
            return Route(RouteKind.NONE, "it is for a backend that the wheel lacks")
        return Route(RouteKind.NONE, "it is not part of the build")

    def _get_header_route(self, path: str, role: Role) -> Route:
        if role == Role.HEADER and path not in self._context.tree.base_files:
            return Route(RouteKind.OVERLAY, "it is new, and is compiled with the sources that include it")
        missing_headers = self._analysis.header_search.get_missing_headers(path)
        if missing_headers:
            if self._include_graph.get_unconditional_includers(path).isdisjoint(self._baseline.built_sources):
                return Route(RouteKind.NONE, "it is for a backend or a library that the wheel lacks")
            return self._create_missing_header_route(missing_headers)
        includers = self._include_graph.get_transitive_includers(path)
        generators = [name for name in torch_layout.CXX_GENERATORS if get_generator_node(name) in includers]
        route = self._combine_routes(includers, generators, "only the sources that an edit can affect are compiled")
        if route.kind == RouteKind.NONE and role == Role.HEADER:
            return Route(RouteKind.LIVE, "the wheel was built without it, and extensions get it from the checkout")
        return route

    def _get_source_route(self, path: str) -> Route:
        if path not in self._source_routes:
            self._source_routes[path] = self._compute_source_route(path)
        return self._source_routes[path]

    def _compute_source_route(self, path: str) -> Route:
        context = self._context
        if path in context.tree.base_files:
            library = self._analysis.library_selector.find_for_existing_source(path)
        else:
            library = self._analysis.library_selector.find_for_new_source(path)
        if library is None:
            return _NOT_IN_WHEEL
        unsupported_reason = context.get_unsupported_reason(library)
        if unsupported_reason:
            return self._create_source_build_route(unsupported_reason)
        if self._analysis.is_toolkit_missing(path, library):
            return self._create_source_build_route(_MISSING_TOOLKIT_REASON)
        missing_headers = self._analysis.header_search.get_missing_headers(path)
        if missing_headers:
            return self._create_missing_header_route(missing_headers)
        units = [CompileUnit(path, library, variant) for variant in context.get_initial_variants(path)]
        seconds = sum(estimate_compile_seconds(self._plan, unit) for unit in units)
        reason = f"it is compiled and overlaid on {context.libraries[library].file_name}"
        return Route(RouteKind.OVERLAY, reason, len(units), seconds)

    def _combine_routes(self, paths: Iterable[str], generators: Sequence[str], reason: str) -> Route:
        """Return the route of an edit that affects all sources among `paths` and all output of `generators`."""
        routes = [self._get_source_route(path) for path in paths if path in self._baseline.built_sources]
        overlay_routes = [route for route in routes if route.kind == RouteKind.OVERLAY]
        source_build_routes = [route for route in routes if route.kind == RouteKind.SOURCE_BUILD]
        if generators:
            unsupported_reason = self._context.get_unsupported_reason(torch_layout.CPU)
            if unsupported_reason:
                return self._create_source_build_route(unsupported_reason)
        elif not overlay_routes:
            return next(iter(source_build_routes), _NOT_IN_WHEEL)
        step_count = sum(route.step_count for route in overlay_routes)
        seconds = sum(route.seconds for route in overlay_routes)
        for name in generators:
            step_count += 1 + GENERATED_SOURCE_COUNTS[name]
            seconds += GENERATOR_SECONDS[name] + estimate_generated_code_seconds(self._context.config, name)
        # A source that needs a missing CUDA toolkit is omitted from a build, and does not cause a refusal.
        refused_count = sum(route.reason != _MISSING_TOOLKIT_REASON for route in source_build_routes)
        if refused_count:
            sources = format_count(refused_count, "source")
            reason += f"; an edit that affects one of {sources} with missing headers is refused"
        return Route(RouteKind.OVERLAY, reason, step_count, round(seconds))

    def _create_missing_header_route(self, missing_headers: list[str]) -> Route:
        reason = f"it needs {missing_headers[0]}, which neither the checkout nor the wheel has"
        packages = {self._analysis.header_search.get_missing_package(name) for name in missing_headers}
        if all(packages):
            package_list = " and ".join(sorted(packages))
            reason += f". After your edit, `forge setup` installs {package_list}, and it can be overlaid"
        return self._create_source_build_route(reason)

    def _create_source_build_route(self, reason: str) -> Route:
        step_count = len(self._baseline.built_sources) + sum(GENERATED_SOURCE_COUNTS.values())
        return Route(RouteKind.SOURCE_BUILD, reason, step_count, step_count * SOURCE_BUILD_SECONDS_PER_STEP)

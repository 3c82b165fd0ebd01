"""Estimates of compile times on one core, so that the cost of a build can be reported before it starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.ninja_file import GENERATE_RULE, PREPROCESS_RULE, OverlayStep
from torchforge.common.errors import ForgeError
from torchforge.common.units import format_count, format_duration

if TYPE_CHECKING:
    from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
    from torchforge.backends.overlay.engine.config import OverlayConfig
    from torchforge.reporter import Reporter

SOURCE_BUILD_SECONDS_PER_STEP = 25
PARTIAL_COMPILE_SECONDS = 2.5
LINK_SECONDS = 2
"""For the analysis, the link and the load check of a build that compiles something."""
GENERATED_SOURCE_COUNTS = {torch_layout.ATEN: 40, torch_layout.AUTOGRAD: 36, torch_layout.STUBS: 0}
"""The approximate number of sources that each generator writes."""

_ORDINARY_SOURCE_SECONDS = 12
_PYTHON_BINDING_SECONDS = 20
_CPU_KERNEL_SECONDS = 20
_CUDA_SECONDS_PER_ARCHITECTURE = 45
_SLICE_SECONDS = 9
_LARGE_GENERATED_SOURCE_SECONDS = 100
_LARGE_SOURCE_LINE_COUNT = 5000
_UNOPTIMIZED_TIME_FACTOR = 0.6
_CLANG_TIME_FACTOR = 0.7
_PRECOMPILED_CLANG_TIME_FACTOR = 0.4
_MIN_UNITS_FOR_PRECOMPILED_HEADERS = 10
_MAX_UNREPORTED_STEPS = 2
_MAX_UNCONFIRMED_SECONDS = 600


def estimate_compile_seconds(plan: CompilePlan, unit: CompileUnit) -> float:
    seconds = _estimate_gcc_seconds(plan, unit)
    if not plan.config.get_value("FORGE_CLANG") or unit.path.endswith(".cu"):
        return seconds
    # A source whose headers few others share in this build gets no precompiled header.
    if len(plan.units) < _MIN_UNITS_FOR_PRECOMPILED_HEADERS or unit.path in plan.context.tree.generated_files:
        return seconds * _CLANG_TIME_FACTOR
    return seconds * _PRECOMPILED_CLANG_TIME_FACTOR


def _estimate_gcc_seconds(plan: CompilePlan, unit: CompileUnit) -> float:
    context = plan.context
    if unit.path.endswith(".cu"):
        architectures = context.config.get_value("TORCH_CUDA_ARCH_LIST").replace(";", " ").split()
        return _CUDA_SECONDS_PER_ARCHITECTURE * max(1, len(architectures))
    if unit.path in plan.slices:
        return _SLICE_SECONDS
    seconds = _ORDINARY_SOURCE_SECONDS
    if unit.path in context.tree.generated_files:
        if context.tree.read_current_text(unit.path).count("\n") > _LARGE_SOURCE_LINE_COUNT:
            seconds = _LARGE_GENERATED_SOURCE_SECONDS
    elif unit.variant:
        seconds = _CPU_KERNEL_SECONDS
    elif context.libraries.uses_python(unit.library):
        seconds = _PYTHON_BINDING_SECONDS
    if unit.is_base_version or not context.config.is_optimized(unit.path):
        return seconds * _UNOPTIMIZED_TIME_FACTOR
    return seconds


def estimate_generated_code_seconds(config: OverlayConfig, generator: str) -> float:
    """Return the time to compile all sources that `generator` writes, without slicing."""
    seconds = GENERATED_SOURCE_COUNTS[generator] * _LARGE_GENERATED_SOURCE_SECONDS
    if config.is_optimized(""):
        return seconds
    return seconds * _UNOPTIMIZED_TIME_FACTOR


def confirm_build_cost(outdated_steps: Sequence[OverlayStep], jobs: int, reporter: Reporter) -> None:
    """Log the estimated time unless the build is small. Before a long build, raise ForgeError if the user declines."""
    steps = [step for step in outdated_steps if step.estimated_seconds]
    durations = [step.estimated_seconds for step in steps]
    seconds = max([sum(durations) / jobs, *durations])
    needs_confirmation = seconds > _MAX_UNCONFIRMED_SECONDS
    estimate = f"about {format_duration(seconds)} with {format_count(jobs, 'job')}, without cache hits"
    if any(step.rule == GENERATE_RULE for step in steps):
        reporter.log_info(f"Running {format_count(len(steps), 'code generator')}: {estimate}.")
    elif any(step.rule == PREPROCESS_RULE for step in steps):
        reporter.log_info(f"Preprocessing {format_count(len(steps), 'file')} to see which are affected: {estimate}.")
    elif len(steps) > _MAX_UNREPORTED_STEPS or needs_confirmation:
        reporter.log_info(f"Compiling {format_count(len(steps), 'file')}: {estimate}.")
    # The response is None where there is no terminal to prompt on.
    if needs_confirmation and reporter.request_confirmation("Continue?") is False:
        cause = "The build was not started, so torch cannot be imported with these edits."
        raise ForgeError("not-confirmed", cause, fix="`forge status` shows which edit requires each source.")

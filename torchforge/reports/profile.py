"""Renders the last build as a self-contained HTML timeline, and as a trace for Chrome's or Perfetto's viewer."""

import html
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

from torchforge.common.errors import ForgeError
from torchforge.common.units import format_duration
from torchforge.reports.step_graph import StepGraph
from torchforge.reports.timings import TimedStep, load_timings
from torchforge.resolve.configuration import Configuration

_TEMPLATE_FILE = Path(__file__).with_name("profile.html")
_SLOWEST_STEP_COUNT = 20
_AXIS_INTERVAL_COUNT = 5
# A bar that is narrower than this fraction of the timeline has no room for a label.
_MIN_LABELED_FRACTION = 0.03


@dataclass(frozen=True)
class BuildProfile:
    preset: str
    steps: list[TimedStep]
    """Sorted by decreasing duration."""
    critical_path: list[TimedStep]

    @property
    def wall_seconds(self) -> float:
        return max(step.end for step in self.steps)

    @property
    def summary(self) -> str:
        """One sentence with the step count, the durations and the cache hits."""
        hit_count = sum(step.cache_result == "hit" for step in self.steps)
        miss_count = sum(step.cache_result == "miss" for step in self.steps)
        if hit_count or miss_count:
            cache_summary = f"{hit_count} of {hit_count + miss_count} compiles came from the cache"
        else:
            cache_summary = "no cache was used"
        total_seconds = sum(step.seconds for step in self.steps)
        critical_seconds = sum(step.seconds for step in self.critical_path)
        return (
            f"{len(self.steps)} steps in {format_duration(self.wall_seconds)}: "
            f"{format_duration(total_seconds)} of work, "
            f"{format_duration(critical_seconds)} on the critical path; {cache_summary}."
        )

    def render_trace(self) -> str:
        """Return the steps as JSON in Chrome's trace event format, with one thread for each lane."""
        events = [
            {
                "name": get_display_name(step),
                "cat": step.kind,
                "ph": "X",
                "pid": 0,
                "tid": lane,
                "ts": round(step.start * 1e6),
                "dur": round(step.seconds * 1e6),
                "args": {"output": step.output, "cache": step.cache_result},
            }
            for lane, step in assign_lanes(self.steps)
        ]
        return json.dumps({"traceEvents": events})

    def render_html(self) -> str:
        timeline_seconds = self.wall_seconds or 1
        critical_steps = set(self.critical_path)
        bars_by_lane: dict[int, list[str]] = {}
        for lane, step in assign_lanes(self.steps):
            bars_by_lane.setdefault(lane, []).append(_render_bar(step, timeline_seconds, step in critical_steps))
        tick_seconds = [timeline_seconds * index / _AXIS_INTERVAL_COUNT for index in range(_AXIS_INTERVAL_COUNT + 1)]
        return Template(_TEMPLATE_FILE.read_text(encoding="utf-8")).substitute(
            preset=html.escape(self.preset),
            summary=self.summary,
            ticks="".join(f"<span>{format_duration(seconds)}</span>" for seconds in tick_seconds),
            lanes="\n".join(f'<div class="lane">{"".join(bars)}</div>' for bars in bars_by_lane.values()),
            slowest=_render_table_rows(self.steps[:_SLOWEST_STEP_COUNT]),
            critical=_render_table_rows(self.critical_path),
        )


def load_last_profile(configuration: Configuration) -> BuildProfile:
    """Return the profile of the last recorded build of `configuration`. Raise ForgeError if there is none."""
    steps_by_output = {step.output: step for step in load_timings(configuration.build_dir).last_build}
    if not steps_by_output or not (configuration.build_dir / "build.ninja").exists():
        raise ForgeError(
            "nothing-built", f"No build of {configuration.preset} has been recorded.", fix="Run `forge build`."
        )
    seconds_by_output = {output: step.seconds for output, step in steps_by_output.items()}
    critical_outputs = StepGraph(configuration.build_dir).find_critical_path(seconds_by_output)
    return BuildProfile(
        preset=configuration.preset,
        steps=sorted(steps_by_output.values(), key=lambda step: step.seconds, reverse=True),
        critical_path=[steps_by_output[output] for output in critical_outputs],
    )


def get_display_name(step: TimedStep) -> str:
    """Return the file name of the output of `step`; for an object file, that of its source."""
    return os.path.basename(step.output).removesuffix(".o")


def assign_lanes(steps: list[TimedStep]) -> Iterator[tuple[int, TimedStep]]:
    """Yield each of `steps`, in order of start time, with the index of the first timeline lane that was free."""
    lane_end_times: list[float] = []
    for step in sorted(steps, key=lambda step: step.start):
        lane = next((index for index, end in enumerate(lane_end_times) if end <= step.start), None)
        if lane is None:
            lane = len(lane_end_times)
            lane_end_times.append(step.end)
        else:
            lane_end_times[lane] = step.end
        yield lane, step


def _get_category(step: TimedStep) -> str:
    if step.cache_result == "hit":
        return "cached"
    return step.kind


def _render_bar(step: TimedStep, timeline_seconds: float, is_critical: bool) -> str:
    css_classes = _get_category(step)
    if is_critical:
        css_classes += " critical"
    label = ""
    if step.seconds / timeline_seconds > _MIN_LABELED_FRACTION:
        label = html.escape(get_display_name(step))
    style = f"left:{100 * step.start / timeline_seconds:.3f}%;width:{100 * step.seconds / timeline_seconds:.3f}%"
    tooltip = html.escape(f"{step.output}: {format_duration(step.seconds)}")
    return f'<i class="{css_classes}" style="{style}" title="{tooltip}">{label}</i>'


def _render_table_rows(steps: list[TimedStep]) -> str:
    return "\n".join(
        f'<tr><td class="time">{format_duration(step.seconds)}<td>{_get_category(step)}'
        f'<td title="{html.escape(step.output)}">{html.escape(get_display_name(step))}'
        for step in steps
    )

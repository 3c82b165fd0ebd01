"""The output of `forge why` for a source build."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from torchforge.backends.source.targets import resolve_targets
from torchforge.common.units import format_count, format_duration
from torchforge.reporter import CommandOutput
from torchforge.reports.forecast import BuildForecast, forecast_build, forecast_edit
from torchforge.resolve.configuration import Configuration
from torchforge.tools.ninja import ALL_TARGET

_MAX_LISTED_CAUSES = 10
_MAX_LISTED_OUTPUTS = 5


def create_rebuild_report(
    configuration: Configuration, arguments: Sequence[str], base_directory: Path, *, is_verbose: bool
) -> CommandOutput:
    """Report the pending steps for the targets or files in `arguments`, or else the cost of editing those files."""
    targets = resolve_targets(configuration, arguments, base_directory)
    pending_build = forecast_build(configuration, targets or [ALL_TARGET])
    output = CommandOutput(asdict(pending_build))
    if pending_build.steps:
        output.text += _format_forecast(pending_build, "The next build runs up to", is_verbose=is_verbose)
        return output
    output.text += [f"{subject} is up to date." for subject in arguments or ["Everything"]]
    paths = [Path(os.path.realpath(base_directory / argument)) for argument in arguments]
    files = [path for path in paths if path.is_file()]
    if files:
        build_after_edit = forecast_edit(configuration, files, targets)
        output.document["if_edited"] = asdict(build_after_edit)
        output.text += _format_forecast(build_after_edit, "An edit would cost, links aside,", is_verbose=is_verbose)
    return output


def _format_forecast(build_forecast: BuildForecast, prefix: str, *, is_verbose: bool) -> Iterator[str]:
    """Yield a summary line that starts with `prefix`, then the causes in order of the number of affected outputs."""
    summary = f"{prefix} {format_count(len(build_forecast.steps), 'step')}"
    if build_forecast.seconds is not None:
        summary += f": about {format_duration(build_forecast.seconds)} in all, without cache hits"
    yield f"{summary}."
    causes = sorted(build_forecast.causes.items(), key=lambda item: -len(item[1]))
    listed_causes = causes if is_verbose else causes[:_MAX_LISTED_CAUSES]
    for cause, outputs in listed_causes:
        yield f"  {cause}: {_format_outputs(outputs, is_verbose=is_verbose)}"
    if len(listed_causes) < len(causes):
        yield f"  and {format_count(len(causes) - len(listed_causes), 'more change')}; -v lists them"


def _format_outputs(outputs: Sequence[str], *, is_verbose: bool) -> str:
    names = [os.path.basename(output).removesuffix(".o") for output in outputs]
    if is_verbose or len(names) <= _MAX_LISTED_OUTPUTS:
        return ", ".join(names)
    return f"{', '.join(names[:_MAX_LISTED_OUTPUTS])} and {len(names) - _MAX_LISTED_OUTPUTS} more"

"""Format kernel comparisons as tables and as JSON."""

from itertools import groupby

from torchforge.common.units import format_count
from torchforge.reporter import Table
from torchforge.workflows.inspection.comparison import KernelComparison
from torchforge.workflows.inspection.object_code import CompiledFunction

MAX_NAME_LENGTH = 150
# The heading of each metric's column.
_HOST_COLUMNS = {"code": "code"}
_CUDA_COLUMNS = {
    "registers": "registers",
    "spill_stores": "spilled",
    "stack": "stack",
    "shared": "shared",
    "code": "code",
}


def serialize_kernel(kernel: KernelComparison) -> dict[str, object]:
    """Return the `--json` entry for `kernel`."""
    function = kernel.after or kernel.before
    return {
        "number": kernel.number,
        "file": kernel.unit.source,
        "target": kernel.unit.target,
        "name": kernel.name,
        "symbol": function and function.symbol,
        "before": kernel.before and kernel.before.metrics,
        "after": kernel.after and kernel.after.metrics,
    }


def format_tables(kernels: list[KernelComparison], commit: str, *, full_names: bool) -> list[str | Table]:
    """Return one table for each source and target, followed by a summary of the changes since `commit`."""
    text: list[str | Table] = []
    for (source, target), group in groupby(kernels, key=lambda kernel: (kernel.unit.source, kernel.unit.target)):
        text += ["", f"{source}, {target}:", _format_table(list(group), full_names)]
    return [*text, "", _format_summary(kernels, commit)]


def _format_table(kernels: list[KernelComparison], full_names: bool) -> Table:
    columns = _HOST_COLUMNS
    if kernels[0].unit.is_cuda:
        columns = _CUDA_COLUMNS
    table = [["", *columns.values(), "name"]]
    # The changed kernels come last, where they stay visible in a terminal.
    for kernel in sorted(kernels, key=lambda kernel: kernel.has_changed):
        name = kernel.name
        if not full_names and len(name) > MAX_NAME_LENGTH:
            name = f"{name[:MAX_NAME_LENGTH]}..."
        cells = [_format_cell(kernel, metric) for metric in columns]
        table.append([str(kernel.number), *cells, name])
    return table


def _format_cell(kernel: KernelComparison, metric: str) -> str:
    before = _format_metric(kernel.before, metric)
    after = _format_metric(kernel.after, metric)
    if before == after:
        return after
    return f"{before} -> {after}"


def _format_metric(function: CompiledFunction | None, metric: str) -> str:
    if function is None:
        return "none"
    return str(function.metrics[metric])


def _format_summary(kernels: list[KernelComparison], commit: str) -> str:
    changes = f"{sum(kernel.has_changed for kernel in kernels)} changed since {commit[:10]}"
    if not any(kernel.unit.is_cuda for kernel in kernels):
        return f"{format_count(len(kernels), 'function')}, {changes}. Sizes are in bytes."
    spilling_kernels = [kernel for kernel in kernels if kernel.after and kernel.after.metrics.get("spill_stores")]
    return f"{format_count(len(kernels), 'kernel')}, {changes}, {len(spilling_kernels)} spilling. Sizes are in bytes."

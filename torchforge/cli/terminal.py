"""Prints messages, findings and tables as plain text, with color only on a terminal."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from torchforge.cli.progress import BarProgress, LineProgress
from torchforge.common.errors import Finding
from torchforge.common.redaction import redact_secrets
lazy from torchforge.common.libraries import DEPENDENCY_TITLES
lazy from torchforge.reporter import Activity
lazy from torchforge.resolve.configuration import Configuration, SelectedComponent
lazy from torchforge.resolve.plan import Plan

_ANSI_STYLE_BY_SEVERITY = {"error": "1;31", "warning": "1;33", "note": "1;36"}
# Each step that encounters an outage describes it differently, so these warnings are deduplicated by kind.
_OUTAGE_KINDS = ("farm-unavailable", "remote-cache-unavailable")


class Terminal:
    """The command line's `Reporter`. It redacts secrets from the text that it prints."""

    def __init__(self, stream: TextIO, verbose: bool, quiet: bool) -> None:
        self.is_verbose = verbose
        self._stream = stream
        self._is_quiet = quiet
        self._reported_findings: set[Finding | str] = set()

    def log_info(self, text: str) -> None:
        if not self._is_quiet:
            print(redact_secrets(text), file=self._stream)

    def report_findings(self, findings: Iterable[Finding], *, as_result: bool = False) -> None:
        """Print the `findings` that have not been printed yet: to the output if `as_result`, else to standard error."""
        stream = self._stream if as_result else sys.stderr
        for finding in findings:
            key = _get_deduplication_key(finding)
            if key in self._reported_findings or (self._is_quiet and finding.severity == "note"):
                continue
            self._reported_findings.add(key)
            use_color = is_interactive_terminal(stream) and not os.environ.get("NO_COLOR")
            print(redact_secrets(_format_finding(finding, use_color)), file=stream)

    def reset_reported_findings(self) -> None:
        """Allow `report_findings` to print again the findings that it has printed."""
        self._reported_findings.clear()

    def print_table(self, rows: Sequence[Sequence[str]]) -> None:
        """Print `rows` in columns. The last column is never padded or truncated, so a path in it can be copied."""
        if not rows:
            return
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
        for row in rows:
            padded_cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=False)]
            self.log_info(("  " + "  ".join([*padded_cells, row[-1]])).rstrip())

    def print_command(self, command_line: str) -> None:
        print(f"+ {redact_secrets(command_line)}", file=sys.stderr)

    def request_confirmation(self, question: str) -> bool | None:
        """Return whether the user answers yes to `question`, or None if standard input is not a terminal."""
        if not sys.stdin.isatty():
            return None
        print(f"{question} [y/N] ", end="", file=self._stream, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def print_configuration(self, configuration: Configuration) -> None:
        self.log_info(
            f"{configuration.package} {configuration.version} ({configuration.generation} generation): "
            f"preset {configuration.preset}, {configuration.build_type}, {configuration.jobs} jobs, "
            f"{configuration.linker} linker"
        )
        self.print_table(list(_iterate_configuration_rows(configuration)))

    def print_plan(self, plan: Plan) -> None:
        self.print_configuration(plan.configuration)
        if self.is_verbose and plan.rejected_candidates:
            self.log_info("Not chosen:")
            rows = [
                (candidate.dependency, f"{candidate.root} ({candidate.origin})", candidate.reason)
                for candidate in plan.rejected_candidates
            ]
            self.print_table(rows)

    @contextmanager
    def start_activity(self, title: str) -> Iterator[Activity]:
        activity_class = BarProgress if is_interactive_terminal(self._stream) and not self._is_quiet else LineProgress
        activity = activity_class(title, self._stream, self.is_verbose, self._is_quiet)
        try:
            yield activity
        finally:
            activity.close()


def is_interactive_terminal(stream: TextIO) -> bool:
    """Return whether `stream` supports color and a progress bar."""
    return stream.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("CI")


def _get_deduplication_key(finding: Finding) -> Finding | str:
    if finding.severity == "warning" and finding.kind in _OUTAGE_KINDS:
        return finding.kind
    return finding


def _format_finding(finding: Finding, use_color: bool) -> str:
    label = f"{finding.severity}:"
    if use_color:
        label = f"\x1b[{_ANSI_STYLE_BY_SEVERITY[finding.severity]}m{label}\x1b[0m"
    lines = [f"{label} {finding.cause} [{finding.kind}]"]
    lines += [f"  | {line}" for line in finding.evidence.splitlines()]
    fix_lines = finding.fix.splitlines()
    lines += [f"  fix: {line}" for line in fix_lines[:1]]
    lines += [f"       {line}" for line in fix_lines[1:]]
    return "\n".join(lines)


def _iterate_configuration_rows(configuration: Configuration) -> Iterator[Sequence[str]]:
    yield "", "version", "from", "where"
    wheel = configuration.wheel
    if wheel:
        yield "Wheel", wheel.version, "the target Python", wheel.root
        yield "Its commit", wheel.base[:10], wheel.base_origin, ""
    yield _create_component_row("Python", configuration.python)
    if configuration.compiler:
        yield _create_component_row("C++", configuration.compiler)
    if configuration.cuda_host_compiler and configuration.cuda_host_compiler != configuration.compiler:
        yield _create_component_row("CUDA host", configuration.cuda_host_compiler)
    for name, component in configuration.dependencies.items():
        title = DEPENDENCY_TITLES.get(name, name)
        if component:
            yield _create_component_row(title, component)
        elif name in configuration.disabled_reasons:
            yield title, "off", "", configuration.disabled_reasons[name]
        if name == "cuda" and configuration.cuda_arch_list:
            yield "GPU code", configuration.cuda_arch_list, configuration.cuda_arch_origin or "", ""
    cache = configuration.remote_cache
    if cache:
        yield "Shared cache", "read-only" if cache.read_only else "-", cache.origin, cache.url
    farm = configuration.farm
    if farm:
        yield "Farm", f"sccache {farm.sccache or 'missing'}", farm.origin, farm.url


def _create_component_row(title: str, component: SelectedComponent) -> Sequence[str]:
    return title, component.version or "-", component.origin, str(component.path)

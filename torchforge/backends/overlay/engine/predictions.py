"""Predicts the refusals that compiling a plan would cause, for `forge why`, `forge status` and `--dry-run`."""

from __future__ import annotations

from dataclasses import replace

from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.compiler_commands import CommandFactory
from torchforge.common.errors import Finding
from torchforge.tools.process import run_captured


def predict_findings(plan: CompilePlan) -> list[Finding]:
    """Return the user's findings of `plan`, with a refusal for each missing header that a unit needs."""
    units_by_header: dict[str, CompileUnit] = {}
    for unit in plan.units:
        headers = plan.analysis.header_search.get_missing_headers(unit.path)
        if headers and not (unit.is_base_version or unit.path in plan.slices):
            units_by_header.setdefault(headers[0], unit)
    refusals = [
        plan.create_missing_header_refusal(unit.path, header)
        for header, unit in units_by_header.items()
        if _confirm_include(plan, unit, header)
    ]
    return replace(plan, findings=(*plan.findings, *refusals)).get_user_findings()


def _confirm_include(plan: CompilePlan, unit: CompileUnit, header: str) -> bool:
    """Ask the preprocessor, because the include graph does not know the macros that other headers define."""
    header_search = plan.analysis.header_search
    if unit.path.endswith(".cu") or header in header_search.stubbed_headers:
        return True
    header_search.update_generated_includes()
    command = CommandFactory(plan).create_command(unit, allow_clang=False)
    return header in run_captured([*command, "-M", "-MG"]).stdout.split()

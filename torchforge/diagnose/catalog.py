"""Create findings from the message templates in `findings.toml`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
lazy import tomllib

from torchforge.common.errors import Finding, Severity
lazy from torchforge.diagnose.explain import diagnose_text
lazy from torchforge.diagnose.explain.rules import Level, load_rules

# explain infers these kinds from the owner of the failing file, so they have no signature of level CAUSE.
_TOOLCHAIN_KINDS = {
    "toolkit-header-bug",
    "host-compiler-incompatible",
    "system-header-error",
    "broken-host-installation",
}


@dataclass(frozen=True)
class FindingTemplate:
    """One table of `findings.toml`. `cause` and `fix` are `str.format` templates."""

    kind: str
    severity: Severity
    cause: str
    fix: str


@cache
def load_finding_templates() -> dict[str, FindingTemplate]:
    """Return the templates by name, which is `kind` or `kind/variant`."""
    tables = tomllib.loads(Path(__file__).with_name("findings.toml").read_text(encoding="utf-8"))
    return {name: FindingTemplate(kind=name.partition("/")[0], **table) for name, table in tables.items()}


def create_finding(
    template_name: str, evidence: str = "", /, *, severity: Severity | None = None, **fields: object
) -> Finding:
    """Format the template `template_name` with `fields`. `severity` overrides the template's severity."""
    template = load_finding_templates()[template_name]
    return Finding(
        kind=template.kind,
        severity=severity or template.severity,
        cause=template.cause.format(**fields),
        evidence=evidence,
        fix=template.fix.format(**fields),
    )


def diagnose_output(output: str, fallback: Finding) -> Finding:
    """Return the root cause that `forge explain` recognizes in a tool's `output`, or `fallback` if there is none.

    A recognized cause takes the severity of `fallback`, and quotes the cause of `fallback` in its evidence.
    """
    root_cause_kinds = set(_TOOLCHAIN_KINDS)
    for rule in load_rules():
        if any(signature.level == Level.CAUSE for signature in rule.signatures):
            root_cause_kinds.add(rule.kind)
    for diagnosis in diagnose_text(output):
        finding = diagnosis.finding
        if finding.severity == "error" and finding.kind in root_cause_kinds:
            return replace(finding, severity=fallback.severity, evidence=f"{fallback.cause}\n{finding.evidence}")
    return fallback


def format_evidence(lines: Sequence[str], max_lines: int = 6) -> str:
    """Join the first `max_lines` of `lines`, followed by the count of the omitted ones."""
    shown_lines = list(lines[:max_lines])
    if len(lines) > max_lines:
        shown_lines.append(f"and {len(lines) - max_lines} more")
    return "\n".join(shown_lines)

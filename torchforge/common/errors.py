"""`Finding`, the record of a problem that forge reports, and the exceptions that carry findings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    cause: str
    evidence: str = ""
    fix: str = ""

    def to_json(self) -> dict[str, str]:
        return asdict(self)


class ForgeError(Exception):
    """An expected failure. The CLI prints its findings, root cause first, and no traceback."""

    exit_code = 1
    log: Path | None = None
    """The full log of the step that failed."""

    def __init__(self, kind: str, cause: str, *, fix: str, evidence: str = "") -> None:
        super().__init__(cause)
        self.findings: tuple[Finding, ...] = (Finding(kind, "error", cause, evidence, fix),)

    @classmethod
    def from_findings(cls, findings: Iterable[Finding], *, log: Path | None = None) -> ForgeError:
        """Create an exception from `findings`, at least one of which has severity `error`."""
        ordered = sort_by_severity(findings)
        error = cls(ordered[0].kind, ordered[0].cause, fix=ordered[0].fix)
        error.findings = tuple(ordered)
        error.log = log
        return error


class UsageError(ForgeError):
    exit_code = 2


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` without duplicates, errors first. The sort is stable."""
    return sorted(dict.fromkeys(findings), key=lambda finding: ("error", "warning", "note").index(finding.severity))


def suggest_closest(value: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a trailing space, that suggests the choice closest to `value`, or "" if none is close."""
    import difflib

    matches = difflib.get_close_matches(value, list(choices), n=1, cutoff=0.5)
    if not matches:
        return ""
    return f"Did you mean '{matches[0]}'? "

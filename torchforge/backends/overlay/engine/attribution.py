"""Distinguish upstream's changes from the user's. Both differ from the wheel, but the user reverts only their own."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.units import format_count
from torchforge.tools.git_upstream import compute_upstream_drift

_MAX_LISTED_CAUSES = 4


def collapse_upstream_findings(root: Path, base_commit: str, findings: Iterable[Finding]) -> list[Finding]:
    """Merge the errors about files that only upstream changed into one finding, and drop the warnings about them.

    A finding is about the path at the start of its cause.
    """
    all_findings = list(findings)
    if not all_findings:
        return []
    drift = compute_upstream_drift(root, base_commit)
    user_findings = []
    upstream_causes = []
    for finding in all_findings:
        path = re.split(r",? ", finding.cause)[0]
        if path not in drift.paths:
            user_findings.append(finding)
        elif finding.severity == "error" and finding.cause not in upstream_causes:
            upstream_causes.append(finding.cause)
    if not upstream_causes:
        return user_findings

    cause = (
        f"The wheel is {format_count(drift.commit_count, 'upstream commit')} away from the fork point of your branch, "
        "and some of upstream's changes cannot be overlaid. These changes are not yours."
    )
    evidence_lines = upstream_causes[:_MAX_LISTED_CAUSES]
    if len(upstream_causes) > _MAX_LISTED_CAUSES:
        evidence_lines.append(f"and {len(upstream_causes) - _MAX_LISTED_CAUSES} more")
    fix = "Run `forge sync`, which installs a nightly wheel and rebases your branch onto its commit."
    return [Finding("cannot-overlay", "error", cause, "\n".join(evidence_lines), fix), *user_findings]


def format_upstream_count(root: Path, base_commit: str, paths: Iterable[str]) -> str:
    """Return a clause that counts the `paths` which only upstream changed, or "" if there are none."""
    upstream_count = len(compute_upstream_drift(root, base_commit).paths.intersection(paths))
    if not upstream_count:
        return ""
    return f", {upstream_count} changed by upstream and not by you (`forge sync` saves those)"


def mark_upstream_changes(root: Path, base_commit: str, rows: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Replace the reason in each (path, reason) of `rows` whose path only upstream changed."""
    upstream_paths = compute_upstream_drift(root, base_commit).paths
    return [(path, "changed by upstream" if path in upstream_paths else reason) for path, reason in rows]

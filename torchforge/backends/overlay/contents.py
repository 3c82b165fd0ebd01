"""The contents of the overlay, for `forge status` and `forge build --dry-run`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchforge.backends.overlay.engine.analysis.roles import Role, get_role
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_current_manifest, read_tree
from torchforge.backends.overlay.engine.pipeline import preview_plan
from torchforge.common.errors import Finding, has_error


class OverlayContents(NamedTuple):
    """What the overlay contains if `is_current`, or else what it will contain after the next build."""

    is_current: bool
    sources: Mapping[str, str]
    """The reason why each source is compiled, by path."""
    headers: list[str]
    python_files: list[str]
    pending_generators: list[str]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        return {
            "current": self.is_current,
            "sources": self.sources,
            "headers": self.headers,
            "python": self.python_files,
            "generators": self.pending_generators,
            "findings": [finding.to_json() for finding in self.findings],
        }


def read_overlay_contents(config: OverlayConfig) -> OverlayContents:
    tree = read_tree(config)
    plan = preview_plan(tree)
    manifest = read_current_manifest(tree)
    headers = sorted(path for path in plan.analysis.changed_headers if path not in tree.generated_files)
    python_files = [path for path in tree.differences if get_role(path) == Role.LIVE]
    if manifest and not has_error(plan.findings):
        return OverlayContents(
            is_current=True,
            sources=manifest["sources"],
            headers=headers,
            python_files=python_files,
            pending_generators=[],
            findings=[Finding(**fields) for fields in manifest["findings"]],
        )
    return OverlayContents(
        is_current=False,
        sources=plan.overlaid_sources,
        headers=headers,
        python_files=python_files,
        pending_generators=[generator.name for generator in plan.pending_generators],
        findings=plan.predict_findings(),
    )

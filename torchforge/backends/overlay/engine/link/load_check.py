"""Loads a new overlay in a child process, so that a failure is reported by the build and not by the next import."""

from __future__ import annotations

import json
from collections.abc import Mapping

from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.link.binding import Binding
from torchforge.backends.overlay.engine.manifest import Manifest
from torchforge.backends.overlay.engine.syntax import heads
from torchforge.common.errors import Finding, ForgeError
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_file_signature, read_text_or_empty, write_if_changed
from torchforge.runtime.sanitizers import create_sanitizer_environment
from torchforge.tools.process import ProcessResult, run_captured

_LOAD_TIMEOUT_SECONDS = 600
_MAX_LISTED_SOURCES = 4
_MAX_EVIDENCE_LINES = 6
_MAX_EVIDENCE_LINE_LENGTH = 400


def check_overlay_loads(
    plan: CompilePlan, binding: Binding, manifest: Manifest, environment: Mapping[str, str]
) -> None:
    """Raise ForgeError if the libraries of `manifest` do not load.

    The check is skipped if only function bodies have changed since it last passed. That is safe, because every import
    of torch repeats it.
    """
    config = plan.config
    stamp_path = config.work_directory / "loaded.stamp"
    key = _compute_check_key(plan, binding, manifest)
    if read_text_or_empty(stamp_path) == key:
        return
    manifest_path = config.work_directory / "trial.json"
    write_if_changed(manifest_path, json.dumps(manifest))
    import_hook = config.hook_directory / "sitecustomize.py"
    result = run_captured(
        [config.get_value("FORGE_PYTHON"), "-I", "-S", str(import_hook), str(manifest_path)],
        cwd=config.work_directory,
        env=create_sanitizer_environment(environment, config.variables),
        timeout=_LOAD_TIMEOUT_SECONDS,
    )
    if not result.ok:
        raise ForgeError.from_findings([_create_load_refusal(plan, result)])
    write_if_changed(stamp_path, key)


def _compute_check_key(plan: CompilePlan, binding: Binding, manifest: Manifest) -> str:
    # The linker has checked the undefined symbols, unless the overlay needs the interpreter's.
    unchecked_symbols = []
    if any(plan.context.libraries.uses_python(unit.library) for unit in plan.units):
        unchecked_symbols = sorted(binding.undefined)
    summaries = [_summarize_unit(plan, unit) for unit in plan.units]
    return compute_json_digest([summaries, manifest["interposed"], unchecked_symbols])


def _summarize_unit(plan: CompilePlan, unit: CompileUnit) -> list[str]:
    """Return an edited source's declarations without function bodies, or the signature of another source's object."""
    tree = plan.context.tree
    if plan.source_reasons[unit.path] not in (EDITED, NEW) or unit.path in tree.generated_files:
        return [get_file_signature(plan.config.work_directory / unit.object_path)]
    return [
        declaration.head_text if declaration.kind == heads.FUNCTION else declaration.text
        for declaration in tree.get_outline(unit.path).declarations
    ]


def _create_load_refusal(plan: CompilePlan, result: ProcessResult) -> Finding:
    sources = list(plan.overlaid_sources)
    suspected_sources = [path for path in sources if path in result.output] or sources[:_MAX_LISTED_SOURCES]
    lines = [line[:_MAX_EVIDENCE_LINE_LENGTH] for line in result.output.splitlines() if line.strip()]
    evidence = "\n".join(lines[:_MAX_EVIDENCE_LINES]) or f"Exit status {result.status}."
    return plan.config.create_refusal(", ".join(suspected_sources), "torch's libraries do not load with it", evidence)

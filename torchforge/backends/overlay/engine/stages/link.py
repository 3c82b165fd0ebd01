"""Stage 4: links the overlay's libraries, describes them in a manifest, and checks that they load.

The docstring of the `link` package explains how they replace the wheel's code.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from torchforge.backends.overlay.engine import naming
from torchforge.backends.overlay.engine.compile_plan import CompilePlan
from torchforge.backends.overlay.engine.link.binding import Binding
from torchforge.backends.overlay.engine.link.extension_guard import prepare_extension_guard
from torchforge.backends.overlay.engine.link.linker import link_libraries
from torchforge.backends.overlay.engine.link.load_check import check_overlay_loads
from torchforge.backends.overlay.engine.manifest import MANIFEST_FORMAT, Manifest
from torchforge.backends.overlay.engine.ninja_file import SUPPORT_DIRECTORY
from torchforge.backends.overlay.engine.stages.compile import CompiledObjects
from torchforge.runtime.files import get_file_signature, get_output_signature


def link_overlay(
    compiled: CompiledObjects, binding: Binding, fingerprint: str, environment: Mapping[str, str]
) -> Manifest:
    """Link the objects as `binding` specifies. A plan without units has a manifest but no libraries."""
    plan = compiled.plan
    if not plan.units:
        return _create_manifest(plan, binding, [], fingerprint)
    libraries = link_libraries(plan, binding, environment)
    manifest = _create_manifest(plan, binding, libraries, fingerprint)
    check_overlay_loads(plan, binding, manifest, environment)
    return manifest


def _create_manifest(plan: CompilePlan, binding: Binding, libraries: list[Path], fingerprint: str) -> Manifest:
    config = plan.config
    wheel = plan.context.wheel
    patched_libraries = [wheel.get_library_path(name) for name in sorted({unit.library for unit in plan.units})]
    interposed = set(binding.interposed)
    if binding.kernel_registrar:
        # This symbol resolves to the filter in libforge_start.so, and not to libforge_overlay.so.
        interposed.discard(binding.kernel_registrar.name)
    extension_guard = prepare_extension_guard(plan)
    return {
        "format": MANIFEST_FORMAT,
        "fingerprint": fingerprint,
        "site": str(wheel.site_packages),
        "mirror": str(config.mirror_directory),
        "libraries": [str(path) for path in libraries],
        "patched": [str(path) for path in patched_libraries],
        "files": {
            str(path): get_output_signature(path) for path in (wheel.record_file, *patched_libraries, *libraries)
        },
        "objects": {
            unit.object_path: get_file_signature(config.work_directory / unit.object_path) for unit in plan.units
        },
        "own_files": _get_replacement_files(plan) | extension_guard.marked_headers,
        "extension_check": extension_guard.arguments,
        "interposed": sorted(interposed),
        "hide_gpus": bool(plan.omitted_cuda_sources),
        "helper_command": [sys.executable, "-I", "-S", str(SUPPORT_DIRECTORY / "bare_build.py"), str(config.build_dir)],
        "sources": plan.overlaid_sources,
        "findings": [finding.to_json() for finding in plan.get_user_findings()],
    }


def _get_replacement_files(plan: CompilePlan) -> dict[str, str]:
    """Return the files that replace the wheel's, by path relative to site-packages."""
    tree = plan.context.tree
    # torch compiles extensions and kernels against its headers at run time.
    paths = {plan.analysis.header_search.get_shipped_path(path): path for path in plan.analysis.changed_headers}
    wheel_only_files = set(plan.context.baseline.wheel_only_files)
    for path in tree.differences:
        packaged_path = naming.get_packaged_path(path)
        if packaged_path in wheel_only_files:
            paths[packaged_path] = path
    for path, (base_file, current_file) in tree.generated_files.items():
        if base_file != current_file and path.endswith((".py", ".pyi")):
            paths[path] = path
    return {site_path: str(tree.get_location(path)) for site_path, path in paths.items()}

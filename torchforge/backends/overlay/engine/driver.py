"""The engine's entry points. A build either brings the overlay up to date or leaves none to be loaded.

The stages are imported only when they have to run, to keep a no-op build fast.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.analysis.roles import Role, get_role
from torchforge.backends.overlay.engine.attribution import collapse_upstream_findings
from torchforge.backends.overlay.engine.baseline import load_baseline
from torchforge.backends.overlay.engine.codegen.inputs import GeneratorInputs
from torchforge.backends.overlay.engine.config import COMPILER_VARIABLES, OverlayConfig
from torchforge.backends.overlay.engine.manifest import Manifest, read_manifest
from torchforge.backends.overlay.engine.mirror import update_package_mirror
from torchforge.backends.overlay.engine.ninja_file import SUPPORT_DIRECTORY, RunNinja, track_compile_inputs
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.backends.overlay.engine.wheel import WheelLibraries, read_wheel
from torchforge.common.errors import Finding, ForgeError
from torchforge.runtime.digest import compute_digest, compute_json_digest
from torchforge.runtime.files import get_file_signature, read_bytes_or_empty, write_if_changed
from torchforge.runtime.torch_cache_script import CACHE_SCRIPT_NAME, write_cache_script

_MAX_ATTEMPTS = 5
_MAX_LISTED_PATHS = 4


@dataclass(frozen=True)
class OverlayOutcome:
    step_count: int
    """The number of steps that ran. Linking counts as one."""
    sources: Mapping[str, str]
    """The reason why each source is in the overlay, by path."""
    findings: Sequence[Finding]


def read_tree(config: OverlayConfig) -> SourceTree:
    """Return the current state of the checkout. Raise ForgeError if the configured wheel is no longer installed."""
    site = Path(config.get_value("FORGE_WHEEL_SITE"))
    expected_digest = config.get_value("FORGE_WHEEL_DIGEST")
    wheel = read_wheel(site)
    if wheel is None:
        cause = f"The torch wheel that the preset was configured with is no longer installed in {site}."
    elif wheel.digest != expected_digest:
        cause = (
            f"The torch wheel in {site} has digest {wheel.digest}; the preset was configured with {expected_digest}."
        )
    else:
        return SourceTree(config, wheel)
    raise ForgeError("wheel-changed", cause, fix="Run `forge configure`.")


def prepare_overlay(config: OverlayConfig) -> Sequence[Finding]:
    """Write `compile_commands.json` and return the findings that are available without compiling anything."""
    from torchforge.backends.overlay.engine.compile_database import write_compile_database
    from torchforge.backends.overlay.engine.pipeline import preview_plan

    plan = preview_plan(read_tree(config))
    write_compile_database(plan)
    return plan.get_user_findings()


def build_overlay(config: OverlayConfig, run_ninja: RunNinja, environment: Mapping[str, str]) -> OverlayOutcome:
    """Bring the overlay up to date. After any failure the manifest is deleted, so that no old code can be loaded."""
    try:
        _install_import_hook(config)
        return _update_overlay(config, run_ninja, environment)
    except BaseException as error:
        config.manifest_path.unlink(missing_ok=True)
        if isinstance(error, ForgeError):
            error.findings = tuple(collapse_upstream_findings(config.root, config.base_commit, error.findings))
        raise


def compile_overlay(config: OverlayConfig, run_ninja: RunNinja) -> OverlayOutcome:
    """Compile without linking. An overlay that does not match the edits is deactivated, since it has old code."""
    from torchforge.backends.overlay.engine.pipeline import compile_edits
    from torchforge.backends.overlay.engine.step_runner import StepRunner

    tree = read_tree(config)
    if read_current_manifest(tree) is None:
        config.manifest_path.unlink(missing_ok=True)
    runner = StepRunner(config, run_ninja)
    plan = compile_edits(tree, runner.run_steps).plan
    return OverlayOutcome(runner.step_count, plan.overlaid_sources, plan.get_user_findings())


def read_current_manifest(tree: SourceTree) -> Manifest | None:
    """Return the manifest if it was built from the edits that `tree` has, otherwise None."""
    manifest = read_manifest(tree.config)
    if manifest and manifest["fingerprint"] == _compute_fingerprint(tree.config, _get_edit_signatures(tree)):
        return manifest
    return None


def _install_import_hook(config: OverlayConfig) -> None:
    write_if_changed(config.hook_script, (SUPPORT_DIRECTORY / "sitecustomize.py").read_bytes())
    import_stub = (SUPPORT_DIRECTORY / "import_stub.py").read_bytes()
    for package in torch_layout.PYTHON_PACKAGES:
        write_if_changed(config.hook_directory / f"{package}.py", import_stub)


def _update_overlay(config: OverlayConfig, run_ninja: RunNinja, environment: Mapping[str, str]) -> OverlayOutcome:
    tree = read_tree(config)
    manifest = read_manifest(config)
    signatures = _get_edit_signatures(tree)
    fingerprint = _compute_fingerprint(config, signatures)
    step_count = 0
    if manifest and manifest["fingerprint"] == fingerprint and (config.build_dir / "compile_commands.json").exists():
        objects = manifest["objects"]
        # The fingerprint omits headers outside the checkout. Only the compiler's depfiles list those.
        if objects:
            with track_compile_inputs(config):
                step_count = run_ninja(list(objects), ())
        if all(get_file_signature(config.work_directory / path) == signature for path, signature in objects.items()):
            return _activate_overlay(tree, manifest, step_count=0)

    from torchforge.backends.overlay.engine.pipeline import build_edits
    from torchforge.backends.overlay.engine.step_runner import StepRunner

    config.manifest_path.unlink(missing_ok=True)
    runner = StepRunner(config, run_ninja)
    for _ in range(_MAX_ATTEMPTS):
        manifest = build_edits(tree, fingerprint, runner.run_steps, environment)
        # Either version of a file that was saved during the build may have been compiled.
        tree = read_tree(config)
        previous_signatures = signatures
        signatures = _get_edit_signatures(tree)
        fingerprint = _compute_fingerprint(config, signatures)
        if fingerprint == manifest["fingerprint"]:
            return _activate_overlay(tree, manifest, step_count + runner.step_count + 1)
    modified_paths = sorted({path for path, _ in signatures.items() ^ previous_signatures.items()})
    raise ForgeError(
        "inputs-keep-changing",
        f"Inputs were modified during each of {_MAX_ATTEMPTS} build attempts; "
        f"last modified: {', '.join(modified_paths[:_MAX_LISTED_PATHS]) or 'a compiler'}.",
        fix="Stop the program that modifies them, then build again.",
    )


def _get_edit_signatures(tree: SourceTree) -> dict[str, str]:
    """Return the signature of each edited file, except for Python files that no generator reads."""
    config = tree.config
    baseline = load_baseline(tree, WheelLibraries(tree.wheel, config.work_directory))
    generator_inputs = GeneratorInputs(tree, baseline)
    return {
        path: get_file_signature(config.root / path)
        for path in tree.differences
        if get_role(path) != Role.LIVE or generator_inputs.get_dependent_generators(path)
    }


def _compute_fingerprint(config: OverlayConfig, edit_signatures: Mapping[str, str]) -> str:
    """Return a digest of the build's inputs. The cache variables identify the wheel and the unedited files."""
    compiler_signatures = [get_file_signature(config.get_value(name)) for name in COMPILER_VARIABLES]
    return compute_json_digest([list(edit_signatures.items()), compiler_signatures, sorted(config.variables.items())])


def _update_cache_script(config: OverlayConfig, manifest: Manifest) -> None:
    """Key torch's run-time caches by the wheel, the replaced headers and the overlay's objects."""
    wheel_digest = config.get_value("FORGE_WHEEL_DIGEST")
    include_prefix = f"{torch_layout.PACKAGE}/include/"
    headers = {path: file for path, file in manifest["own_files"].items() if path.startswith(include_prefix)}

    def describe_headers() -> object:
        return [wheel_digest, {path: compute_digest(read_bytes_or_empty(file)) for path, file in headers.items()}]

    write_cache_script(
        config.hook_directory / CACHE_SCRIPT_NAME,
        root=config.root,
        build_dir=config.build_dir,
        package_directory=config.mirror_directory / torch_layout.PACKAGE,
        code_signatures=[wheel_digest, *manifest["objects"].values()],
        header_signatures=[f"{path} {get_file_signature(file)}" for path, file in headers.items()],
        describe_headers=describe_headers,
    )


def _activate_overlay(tree: SourceTree, manifest: Manifest, step_count: int) -> OverlayOutcome:
    """Update the package mirror, then write the manifest, which lets `import torch` succeed."""
    config = tree.config
    baseline = load_baseline(tree, WheelLibraries(tree.wheel, config.work_directory))
    update_package_mirror(config, tree.wheel, baseline.wheel_only_files, manifest["own_files"])
    _update_cache_script(config, manifest)
    write_if_changed(config.manifest_path, json.dumps(manifest, indent=1) + "\n")
    findings = [Finding(**fields) for fields in manifest["findings"]]
    return OverlayOutcome(step_count, manifest["sources"], findings)

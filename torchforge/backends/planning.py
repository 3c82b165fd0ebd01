"""Turns a request into a plan: reads the settings, surveys the machine and resolves the dependencies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchforge.backends.declarations import apply_declarations
from torchforge.backends.state import ConfigureRequest
from torchforge.backends.tree_environment import apply_tree_environment, is_declared_by_tree, record_tree_environment
from torchforge.checkout.tree import find_required_cuda_headers, read_checkout
from torchforge.common.errors import Finding
from torchforge.common.redaction import REDACTED
from torchforge.diagnose.checks import run_checks
from torchforge.discovery.gpus import Gpu, GpuProbeResult
from torchforge.discovery.host import read_host
from torchforge.discovery.linkers import PREFERRED_LINKERS, find_linker_flags
from torchforge.discovery.machine import Machine, SearchQuery, discover_machine
from torchforge.discovery.python import TargetPython, find_default_python, inspect_python
from torchforge.discovery.search_paths import is_search_variable
from torchforge.discovery.toolchains import LOCK_FILE_VARIABLE
from torchforge.presets.upstream import bind_to_tree
from torchforge.resolve.dev import apply_dev_settings
from torchforge.resolve.linking import is_linker_predetermined
from torchforge.resolve.plan import Plan
from torchforge.resolve.resolver import resolve_plan
from torchforge.resolve.search_query import create_checkout_query
from torchforge.settings.config_file import get_user_config_path, read_config
from torchforge.settings.layer import ENVIRONMENT_SOURCE, SettingsLayer
from torchforge.settings.merging import merge_layers
from torchforge.settings.model import Settings
from torchforge.settings.secrets import resolve_secrets
from torchforge.settings.variables import read_environment_settings


@dataclass(frozen=True)
class PlanInputs:
    """The inputs from which every back end creates its plan."""

    root: Path
    request: ConfigureRequest
    settings: Settings
    python: TargetPython
    environ: Mapping[str, str]
    layers: tuple[SettingsLayer, ...] = ()
    """The layers that `settings` was merged from, highest precedence first."""

    def survey_machine(self, query: SearchQuery) -> Machine:
        """Search the machine for what `query` lists. A GPU probe that the request recorded replaces a new probe."""
        gpu_probe = None
        if self.request.gpu_probe:
            gpu_probe = _deserialize_gpu_probe(self.request.gpu_probe)
        remote_settings = self.settings.remote_build
        farm_url = remote_settings.farm.value if remote_settings.farm else ""
        query = replace(query, gpus=gpu_probe, farm=farm_url, farm_token=remote_settings.secrets.get(farm_url, ""))
        return discover_machine(query, self.python, self.environ)


def create_request(
    root: Path, flags: SettingsLayer, environ: Mapping[str, str], fallback_preset: str = "auto"
) -> ConfigureRequest:
    """Record `flags` and the variables in `environ` that affect a plan for the project at `root`."""
    search_environment = {name: value for name, value in environ.items() if is_search_variable(name)}
    search_environment |= record_tree_environment(root, environ)
    return ConfigureRequest(
        flags=flags,
        variables=read_environment_settings(environ, Path.cwd(), partial(is_declared_by_tree, root)),
        search_environment=dict(sorted(search_environment.items())),
        default_python=find_default_python(environ),
        fallback_preset=fallback_preset,
    )


def read_plan_inputs(root: Path, request: ConfigureRequest, environ: Mapping[str, str]) -> PlanInputs:
    """Merge `request` with the configuration files, and inspect the target Python."""
    # This raises on an unsupported platform, before anything else can fail less clearly.
    read_host()
    layers = [
        request.flags,
        SettingsLayer(ENVIRONMENT_SOURCE, variables=request.variables),
        read_config(root / "forge.toml", "forge.toml"),
        read_config(get_user_config_path(), "user config"),
    ]
    settings = merge_layers(layers, request.fallback_preset)
    settings = replace(
        settings,
        preset=bind_to_tree(root, settings.preset),
        remote_build=resolve_secrets(settings.remote_build, environ),
    )
    # The recorded search variables replace the current ones, so that every shell finds the same tools.
    plan_environment = {name: value for name, value in environ.items() if not is_search_variable(name)}
    plan_environment |= {name: value for name, value in request.search_environment.items() if value != REDACTED}
    plan_environment[LOCK_FILE_VARIABLE] = str(root / "forge.lock")
    python_executable, python_origin = settings.python or request.default_python
    python = inspect_python(python_executable, python_origin, plan_environment)
    return PlanInputs(root, request, settings, python, plan_environment, tuple(layers))


def create_source_plan(inputs: PlanInputs) -> Plan:
    """Plan a complete build from source."""
    checkout = replace(read_checkout(inputs.root), cuda_headers=find_required_cuda_headers(inputs.root))
    declared = apply_declarations(checkout, inputs.settings, inputs.layers, inputs.python, inputs.environ)
    settings = apply_tree_environment(inputs.root, declared.settings, inputs.request.search_environment)
    machine = inputs.survey_machine(create_checkout_query(declared.checkout, settings))
    plan = resolve_plan(declared.checkout, settings, machine)
    plan = replace(plan, findings=(*plan.findings, *declared.findings))
    plan = run_checks(apply_dev_settings(plan), inputs.environ)
    plan = select_linker(plan, inputs.environ)
    return replace(plan, findings=settings.drop_skipped_findings(plan.findings))


def select_linker(plan: Plan, environ: Mapping[str, str]) -> Plan:
    """Return `plan` with the flags for the linker in FORGE_LINKER, or else for the fastest linker that works."""
    compiler = plan.selection.compiler
    if compiler is None or is_linker_predetermined(plan):
        return plan
    requested_linker = plan.settings.options.get("FORGE_LINKER")
    if not requested_linker:
        return replace(plan, linker_flags=find_linker_flags(compiler.cxx, PREFERRED_LINKERS, environ))
    linker_flags = find_linker_flags(compiler.cxx, [requested_linker.value], environ)
    if linker_flags:
        return replace(plan, linker_flags=linker_flags)
    cause = (
        f"The linker '{requested_linker.value}' ({requested_linker.origin}) "
        f"is missing or does not work with {compiler}."
    )
    finding = Finding("linker-unusable", "error", cause, fix="Install it, or set FORGE_LINKER to `default`.")
    return replace(plan, findings=(finding, *plan.findings))


def pin_request(request: ConfigureRequest, plan: Plan, defines: Mapping[str, str]) -> ConfigureRequest:
    """Return `request` for storage, with the defaults that another shell or node could resolve differently.

    These are the target Python, the preset and the GPUs of `plan`. `defines` replace `-D` flags of the same names.
    """
    flags = replace(request.flags, variables={**request.flags.variables, **defines}, secrets={})
    request = replace(request, flags=flags, fallback_preset=plan.name, gpu_probe=None)
    if not plan.settings.python:
        python = plan.machine.python
        request = replace(request, default_python=(str(python.executable), python.origin))
    if plan.settings.dependencies["cuda"].switch != "off":
        request = replace(request, gpu_probe=serialize_gpu_probe(plan.machine.gpus))
    return request


def serialize_gpu_probe(probe: GpuProbeResult) -> dict[str, Any]:
    """Return `probe` with the keys of `.forge/state.json`."""
    gpus = [{"uuid": gpu.uuid, "capability": gpu.capability, "name": gpu.name} for gpu in probe.gpus]
    return {"gpus": gpus, "driver": probe.driver, "source": probe.source, "problem": probe.problem}


def _deserialize_gpu_probe(document: Mapping[str, Any]) -> GpuProbeResult:
    gpus = tuple(Gpu(gpu["uuid"], tuple(gpu["capability"]), gpu["name"]) for gpu in document["gpus"])
    return GpuProbeResult(gpus, tuple(document["driver"]), document["source"], document["problem"])

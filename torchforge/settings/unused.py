"""Report the settings that have no effect, so that none is ignored silently."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchforge.common.errors import Finding, Severity, suggest_closest
from torchforge.common.libraries import DEPENDENCY_NAMES
from torchforge.common.redaction import REDACTED, contains_secret
from torchforge.settings.layer import ENVIRONMENT_SOURCE, FLAGS_SOURCE, SettingsLayer, SettingValue, parse_boolean
from torchforge.settings.remote_build import READ_ONLY_KEY, RemoteBuildSettings
from torchforge.settings.variables import ROOT_VARIABLES
lazy from torchforge.common.finding_kinds import load_finding_kinds

UNSKIPPABLE_KINDS = frozenset(
    {
        "architecture-needed",
        "compiler-not-found",
        "cuda-not-found",
        "library-incomplete",
        "library-not-found",
        "named-root-does-not-fit",
        "sccache-missing",
        "toolkit-broken",
        "unusable-path",
    }
)
"""`--skip-check` does not apply to these, because the presets cannot be generated after such a finding."""


def create_overridden_finding(name: str, setting: SettingValue, reason: str) -> Finding:
    """Report that `setting` of the variable `name` has no effect because of `reason`."""
    # The origin of an environment variable is its name. A shell often has variables for other programs.
    severity: Severity = "note" if setting.origin == name else "warning"
    cause = f"{name}={setting.value} ({setting.origin}) has no effect, because of {reason}."
    return Finding("setting-not-used", severity, cause, fix="Remove one of the two settings.")


def remove_redacted_variables(layer: SettingsLayer, findings: list[Finding]) -> SettingsLayer:
    """Return `layer` without its redacted variables, and append a finding to `findings` for each possible secret.

    All settings are written to the presets, which other users can read.
    """
    for name, value in layer.variables.items():
        if value == REDACTED and name.startswith(("USE_", "BUILD_")):
            cause = f"This shell's {name} is not a boolean and may be a secret, so it is not passed to the build."
            fix = f"If the build needs it, pass it with `-D {name}=VALUE`."
            findings.append(Finding("setting-not-used", "note", cause, fix=fix))
        elif value == REDACTED or contains_secret(name, value):
            findings.append(_create_secret_finding(layer, name))
    return replace(layer, variables={name: value for name, value in layer.variables.items() if value != REDACTED})


def check_unused_settings(layers: Sequence[SettingsLayer], services: RemoteBuildSettings) -> Iterator[Finding]:
    """Report the settings that have no effect for a reason within their own layer."""
    for layer in layers:
        yield from _check_skipped_kinds(layer)
        yield from _check_root_variables(layer)
        if layer.source == FLAGS_SOURCE and READ_ONLY_KEY in layer.team and not services.remote_cache:
            cause = "--remote-cache-read-only has no effect, because there is no shared cache."
            yield Finding("setting-not-used", "warning", cause, fix="Specify one with --remote-cache.")


def check_overridden_options(
    options: Mapping[str, SettingValue], preset_variables: Mapping[str, str]
) -> Iterator[Finding]:
    """Report each of `options` that has another value in `preset_variables`.

    The preset may change a value's case, spell a boolean differently, or add to a value.
    """
    for name, option in options.items():
        preset_value = preset_variables.get(name, option.value)
        is_same_boolean = parse_boolean(preset_value) is not None and parse_boolean(preset_value) == parse_boolean(
            option.value
        )
        is_preserved = is_same_boolean or option.value.lower() in preset_value.lower()
        # The preset has the commit that the revision in FORGE_BASE resolves to.
        if not is_preserved and name != "FORGE_BASE":
            yield create_overridden_finding(name, option, f"the plan, which needs {preset_value or 'it empty'}")


def _create_secret_finding(layer: SettingsLayer, name: str) -> Finding:
    # An environment variable whose name alone marks it as a secret is probably not meant for the build.
    has_secret_name = contains_secret(name, "a secret")
    severity: Severity = "warning" if layer.source == ENVIRONMENT_SOURCE and has_secret_name else "error"
    return Finding(
        "secret-exposed",
        severity,
        f"{name} ({layer.get_variable_origin(name)}) appears to contain a secret, and would be written to the presets.",
        fix="Remove the secret. If the value is not one, pass it with -D and add `--skip-check secret-exposed`.",
    )


def _check_root_variables(layer: SettingsLayer) -> Iterator[Finding]:
    """Report a variable such as CUDA_HOME that differs from the dependency's root in the same layer."""
    for dependency, root in layer.roots.items():
        for name in ROOT_VARIABLES.get(dependency, ()):
            if layer.variables.get(name, root) != root:
                setting = SettingValue(layer.variables[name], layer.get_variable_origin(name))
                reason = f"{dependency} = {root} ({layer.get_key_origin(dependency)})"
                yield create_overridden_finding(name, setting, reason)


def _check_skipped_kinds(layer: SettingsLayer) -> Iterator[Finding]:
    if not layer.skipped_checks:
        return
    declared_kinds = load_finding_kinds(libraries=[name for name in DEPENDENCY_NAMES if name != "cuda"])
    origin = "--skip-check" if layer.source == FLAGS_SOURCE else f"skip_checks in {layer.source}"
    for kind in layer.skipped_checks:
        if kind in UNSKIPPABLE_KINDS:
            cause = f"{origin} has no effect on '{kind}', because there is nothing to build after such a finding."
            yield Finding("setting-not-used", "warning", cause, fix=f"Remove '{kind}' from {origin}.")
        elif kind not in declared_kinds:
            cause = f"{origin} names '{kind}', which is not a finding kind."
            fix = (
                suggest_closest(kind, declared_kinds) + "A finding's kind is in brackets at the end of its first line."
            )
            yield Finding("setting-not-used", "warning", cause, fix=fix)

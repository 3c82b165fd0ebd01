"""The merged settings, in which each value records its origin."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torchforge.common.errors import Finding
from torchforge.settings.architectures import ArchitectureList
from torchforge.settings.dependencies import DependencySetting
from torchforge.settings.layer import SettingValue, parse_boolean
from torchforge.settings.preset_names import Preset
from torchforge.settings.remote_build import RemoteBuildSettings
from torchforge.settings.unused import UNSKIPPABLE_KINDS


@dataclass(frozen=True)
class Settings:
    preset: Preset
    python: SettingValue | None
    dependencies: Mapping[str, DependencySetting]
    architectures: ArchitectureList | None
    """None selects the architectures of the visible GPUs."""
    compilers: Mapping[str, SettingValue]
    """By role: `cc`, `cxx`, `cuda_host`."""
    options: Mapping[str, SettingValue]
    """The CMake cache variables that forge forwards unchanged."""
    environment: Mapping[str, str]
    """The variables for the preset's environment."""
    prefix_path: tuple[str, ...]
    jobs: int | None
    skipped_checks: frozenset[str]
    findings: tuple[Finding, ...]
    """The problems that merging the layers found."""
    remote_build: RemoteBuildSettings
    tree_environment: Mapping[str, str | None] = field(default_factory=dict)
    """The environment variables that only the checkout's CMake code reads. None unsets a variable."""

    def is_enabled(self, option: str, default: bool = False) -> bool:
        """Return the boolean value of `option`, or `default` if it is unset or not a boolean."""
        if option not in self.options:
            return default
        boolean = parse_boolean(self.options[option].value)
        if boolean is None:
            return default
        return boolean

    def drop_skipped_findings(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """Return `findings` without the kinds that `--skip-check` suppresses."""
        suppressed_kinds = self.skipped_checks - UNSKIPPABLE_KINDS
        return tuple(finding for finding in findings if finding.kind not in suppressed_kinds)

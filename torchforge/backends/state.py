"""`.forge/state.json`: the inputs of the last configure, and the part of its result that later commands need.

The file outlives the version of forge that wrote it, so its keys are spelled out here and do not follow field names.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchforge import __version__
from torchforge.common.errors import ForgeError
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.files import write_if_changed
from torchforge.runtime.workspace import get_forge_directory
from torchforge.settings.layer import SettingsLayer

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ConfigureRequest:
    """Everything that a plan takes from the command line and the environment, so another shell can reproduce it."""

    flags: SettingsLayer
    variables: Mapping[str, str]
    """The settings that were environment variables."""
    search_environment: Mapping[str, str]
    """The environment variables that affect the search for tools and libraries, by forge or by the tree's CMake."""
    default_python: tuple[str, str]
    """The executable and its origin, for use when no setting selects the target Python."""
    fallback_preset: str = "auto"
    gpu_probe: Mapping[str, Any] | None = None
    """A serialized `GpuProbe`. It is stored because a later build may run on a node without a GPU."""

    def to_json(self) -> dict[str, Any]:
        return {
            "flags": _serialize_flags(self.flags),
            "variables": self.variables,
            "search": self.search_environment,
            "default_python": self.default_python,
            "fallback_preset": self.fallback_preset,
            "gpus": self.gpu_probe,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> ConfigureRequest:
        return cls(
            flags=_deserialize_flags(document["flags"]),
            variables=document["variables"],
            search_environment=document["search"],
            default_python=tuple(document["default_python"]),
            fallback_preset=document.get("fallback_preset", "auto"),
            gpu_probe=document.get("gpus"),
        )


@dataclass(frozen=True)
class ProjectState:
    request: ConfigureRequest
    configuration: Configuration
    input_signatures: Mapping[str, str]
    """By path, the signature of each file that the plan depends on. Empty until CMake has succeeded."""
    forge_version: str = __version__

    def to_json(self) -> dict[str, Any]:
        configuration = self.configuration
        return {
            "format": _FORMAT_VERSION,
            "request": self.request.to_json(),
            "summary": configuration.to_json(),
            "ninja": configuration.ninja_program,
            "skipped_checks": configuration.skipped_checks,
            "variables": configuration.variables,
            "environment": configuration.environment,
            "inputs": self.input_signatures,
            "forge_version": self.forge_version,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> ProjectState:
        configuration = Configuration.from_json(
            document["summary"],
            ninja_program=document["ninja"],
            skipped_checks=tuple(document["skipped_checks"]),
            variables=document["variables"],
            environment=document["environment"],
        )
        request = ConfigureRequest.from_json(document["request"])
        return cls(request, configuration, document["inputs"], document["forge_version"])


def load_state(root: Path, *, ignore_corrupt: bool = False) -> ProjectState | None:
    """Load `.forge/state.json` under `root`, or return None if it does not exist.

    Raise ForgeError if it is corrupt, or return None if `ignore_corrupt` is true.
    """
    path = _get_state_path(root)
    if not path.exists():
        return None
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["format"] > _FORMAT_VERSION:
            cause = f"{path} is in format {document['format']}, and this forge reads format {_FORMAT_VERSION}."
            raise ForgeError("newer-format", cause, fix="Upgrade forge.")
        return ProjectState.from_json(document)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if ignore_corrupt:
            return None
        raise ForgeError(
            "state-broken",
            f"{path} is corrupt, so the configured preset and settings are unknown.",
            evidence=repr(error),
            fix="Run `forge configure` with the preset and settings that you need; compiled files are kept.",
        ) from error


def save_state(root: Path, state: ProjectState) -> None:
    write_if_changed(_get_state_path(root), json.dumps(state.to_json(), indent=1) + "\n")


def _get_state_path(root: Path) -> Path:
    return get_forge_directory(root) / "state.json"


def _serialize_flags(flags: SettingsLayer) -> dict[str, Any]:
    return {
        "source": flags.source,
        "preset": flags.preset,
        "python": flags.python,
        "roots": flags.roots,
        "variables": flags.variables,
        "skipped_checks": flags.skipped_checks,
        "team": flags.team,
        # Secrets have their own store, which only the user can read.
        "secrets": {},
    }


def _deserialize_flags(document: Mapping[str, Any]) -> SettingsLayer:
    return SettingsLayer(
        source=document["source"],
        preset=document["preset"],
        python=document["python"],
        roots=document["roots"],
        variables=document["variables"],
        skipped_checks=tuple(document["skipped_checks"]),
        team=document["team"],
    )

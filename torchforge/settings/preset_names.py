"""Parses a preset name: a base, then architectures and suffixes, joined by hyphens."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
lazy import difflib
lazy import tomllib

from torchforge.common.directories import get_data_directory
from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.common.versions import Version
from torchforge.settings.architectures import ArchitectureList, parse_architectures

_CUDA_BASE = re.compile(r"cu(?P<major>[1-9][0-9])(?P<minor>[0-9])")
_ARCHITECTURE = re.compile(r"sm([3-9]|[12][0-9])[0-9][af]?")


@dataclass(frozen=True)
class Preset:
    name: str
    cuda_version: Version
    architectures: ArchitectureList | None
    variables: Mapping[str, str]
    cmake_name: str
    """The name of the CMake preset and of the build directory. It differs from `name` if the checkout defines that."""
    parent: str = ""
    """The preset in the checkout's CMakePresets.json that this one inherits from."""

    @property
    def base(self) -> str:
        return self.name.partition("-")[0]

    @property
    def accepts_variant(self) -> bool:
        """Whether PYTORCH_VARIANT can replace this preset when it comes from a settings file or is the active one."""
        return bool(load_preset_definitions("bases").get(self.base, {}).get("accepts_variant", True))


def is_variant_name(name: str) -> bool:
    """Return whether `name` is a value of PYTORCH_VARIANT that forge can build."""
    return name == "cpu" or bool(_CUDA_BASE.fullmatch(name))


def load_preset_definitions(kind: str) -> dict[str, Any]:
    """Return the tables in `presets/<kind>.toml`, where `kind` is `bases` or `suffixes`."""
    return tomllib.loads((get_data_directory("presets") / f"{kind}.toml").read_text(encoding="utf-8"))


def parse_preset(name: str) -> Preset:
    """Return the preset that `name` describes. Raise ForgeError if a component is unknown or conflicts with another."""
    bases = load_preset_definitions("bases")
    suffixes = load_preset_definitions("suffixes")
    base, *components = name.split("-")

    cuda_version: Version = ()
    cuda_match = _CUDA_BASE.fullmatch(base)
    if cuda_match:
        cuda_version = (int(cuda_match["major"]), int(cuda_match["minor"]))
        variables = {"USE_CUDA": "ON"}
    elif base in bases:
        variables = dict(bases[base]["variables"])
    else:
        raise _create_unknown_preset_error(name, base, bases, suffixes)

    architectures = [component for component in components if _ARCHITECTURE.fullmatch(component)]
    if architectures:
        if variables.get("USE_CUDA") == "OFF":
            raise ForgeError(
                "unknown-preset",
                f"The preset '{name}' specifies a GPU architecture, but '{base}' builds without CUDA.",
                fix=f"Use a CUDA base, such as cu121-{architectures[0]}.",
            )
        variables.setdefault("USE_CUDA", "ON")

    for component in components:
        if component in architectures:
            continue
        if component not in suffixes:
            raise _create_unknown_preset_error(name, component, bases, suffixes)
        suffix_variables = suffixes[component]["variables"]
        if variables.keys() & suffix_variables.keys():
            raise ForgeError(
                "unknown-preset",
                f"In the preset '{name}', '{component}' repeats or contradicts an earlier component.",
                fix="Keep one of the two.",
            )
        variables.update(suffix_variables)

    return Preset(
        name=name,
        cuda_version=cuda_version,
        architectures=parse_architectures(" ".join(architectures), f"preset {name}"),
        variables=variables,
        cmake_name=name,
    )


def _create_unknown_preset_error(
    name: str, component: str, bases: Iterable[str], suffixes: Iterable[str]
) -> ForgeError:
    if component == name:
        cause = f"There is no preset '{name}'."
    else:
        cause = f"There is no preset '{name}': '{component}' is not a valid component."
    suggestion = suggest_closest(name.lower(), [_correct_name(name, bases, suffixes)])
    return ForgeError("unknown-preset", cause, fix=f"{suggestion}`forge presets` shows the syntax of preset names.")


def _correct_name(name: str, bases: Iterable[str], suffixes: Iterable[str]) -> str:
    """Return `name` with each component corrected: `cuda12.1-sm_90-degub` becomes `cu121-sm90-debug`."""
    text = re.sub(r"^cu(?:da)?[-_ ]?([0-9]{2})\.?([0-9])", r"cu\1\2", name.lower())
    text = re.sub(r"sm[-_ ]", "sm", text)
    base, *components = re.split(r"[-_ ]+", text.replace(".", "").strip())
    corrected_components = _correct_base(base, bases)
    for component in components:
        corrected_components += _correct_component(component, suffixes)
    return "-".join(corrected_components)


def _correct_base(base: str, bases: Iterable[str]) -> list[str]:
    if _ARCHITECTURE.fullmatch(base):
        return ["auto", base]
    if _CUDA_BASE.fullmatch(base):
        return [base]
    return difflib.get_close_matches(base, [*bases, "cu121"], n=1, cutoff=0.5)


def _correct_component(component: str, suffixes: Iterable[str]) -> list[str]:
    """Return the architecture or suffix that is closest to `component`, or an empty list if none is close."""
    if _ARCHITECTURE.fullmatch(component):
        return [component]
    code = re.search(r"[0-9]{2,3}[af]?", component)
    if code and _ARCHITECTURE.fullmatch(f"sm{code[0]}"):
        return [f"sm{code[0]}"]
    return difflib.get_close_matches(component, list(suffixes), n=1, cutoff=0.5)

"""The registry of finding kinds, which `finding_kinds.toml` declares."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PER_LIBRARY_TOPIC = "Versions of other libraries"


class FindingKind(NamedTuple):
    """`topic` and `description` are empty for a kind that a template or a rule in `torchforge.diagnose` describes."""

    name: str
    topic: str = ""
    description: str = ""


def load_finding_kinds(libraries: Iterable[str]) -> dict[str, FindingKind]:
    """Return all kinds by name, including the per-library kinds of each name in `libraries`.

    Raise ValueError if the registry declares a kind twice.
    """
    # The target Python may import this module and may be too old for tomllib. Only forge's own Python calls this.
    import tomllib

    registry = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    declarations = [FindingKind(name) for name in registry["described_in_diagnose"]]
    for topic, descriptions in registry["topics"].items():
        declarations += (FindingKind(name, topic, description) for name, description in descriptions.items())

    kinds = {}
    for kind in declarations:
        if kind.name in kinds:
            raise ValueError(f"finding_kinds.toml declares {kind.name!r} twice")
        kinds[kind.name] = kind
    for library in libraries:
        for name_template, description_template in registry["per_library"].items():
            name = name_template.format(library=library)
            description = description_template.format(library=f"`{library}`")
            kinds.setdefault(name, FindingKind(name, PER_LIBRARY_TOPIC, description))
    return kinds

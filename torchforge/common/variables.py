"""Reads variables.toml, which declares every `FORGE_*` variable."""

from __future__ import annotations

from pathlib import Path


def load_variable_tables() -> dict[str, dict[str, str]]:
    """Return the description of each variable, by the name of its table."""
    # Only forge calls this, and the target Python may have no tomllib.
    import tomllib

    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

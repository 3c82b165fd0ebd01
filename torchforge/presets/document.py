"""Parses a CMake presets file, and identifies the entries that forge generated."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchforge.common.errors import ForgeError
from torchforge.common.files import read_user_text
from torchforge.settings.preset_names import parse_preset

SECTIONS = ("configurePresets", "buildPresets", "testPresets")
GENERATED_DESCRIPTION = "Written by `forge configure`, which replaces edits. To change it here, inherit from it."
_VENDOR_KEY = "torchforge"
_MARKER_FORMAT = 1

type PresetsDocument = dict[str, Any]
"""The JSON object of a presets file."""
type PresetEntry = dict[str, Any]
"""The JSON object of one preset in one of the `SECTIONS`."""


def read_document(path: Path) -> PresetsDocument | None:
    """Return the content of the presets file `path`, or None if it does not exist.

    Raise ForgeError if forge could not rewrite the file without losing part of it.
    """
    if not os.path.exists(path):
        return None
    try:
        document = _parse_document(read_user_text(path))
    except (ValueError, RecursionError) as error:
        raise ForgeError(
            "presets-file-broken",
            f"{path} is not a valid presets file. It was not modified.",
            evidence=str(error),
            fix=f"Fix {path.name}, or move it away and run `forge configure` again.",
        ) from error
    for entry in list_generated_entries(document):
        marker_format = entry["vendor"][_VENDOR_KEY].get("format")
        if marker_format != _MARKER_FORMAT:
            raise ForgeError(
                "newer-format",
                f"{path} has a preset in format {marker_format}, and this forge reads format {_MARKER_FORMAT}.",
                fix="Upgrade forge.",
            )
    return document


def iterate_entries(document: PresetsDocument) -> Iterator[PresetEntry]:
    for section in SECTIONS:
        yield from document.get(section, ())


def list_generated_entries(document: PresetsDocument | None) -> list[PresetEntry]:
    """Return the configure presets in `document` that forge generated."""
    if document is None:
        return []
    return [entry for entry in document.get("configurePresets", ()) if is_generated_entry(entry)]


def create_vendor_marker(preset_name: str) -> dict[str, object]:
    """Return the `vendor` value of a generated entry.

    It repeats `preset_name`, so that a copy which the user has renamed does not count as generated.
    """
    return {_VENDOR_KEY: {"format": _MARKER_FORMAT, "preset": preset_name}}


def is_generated_entry(entry: PresetEntry) -> bool:
    vendor = entry.get("vendor")
    if not isinstance(vendor, dict):
        return False
    marker = vendor.get(_VENDOR_KEY)
    if not isinstance(marker, dict):
        return False
    if "preset" in marker:
        return bool(marker["preset"] == entry["name"])
    # The markers of forge's first release have no name, so a user's copy is recognized by its name or description.
    try:
        parse_preset(str(entry["name"]))
    except ForgeError:
        return False
    return bool(entry.get("description", GENERATED_DESCRIPTION) == GENERATED_DESCRIPTION)


def _parse_document(text: str) -> PresetsDocument:
    """Parse `text` and check the structure that forge depends on. Raise ValueError if it is invalid."""
    document = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    if not isinstance(document, dict) or type(document.get("version")) is not int:
        raise ValueError('The top-level value must be an object with an integer "version".')
    for section in SECTIONS:
        entries = document.get(section, [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
            raise ValueError(f'"{section}" must be a list of objects, each with a "name".')
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. A duplicate key raises ValueError, since a rewrite would keep only its last value."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f'The key "{key}" occurs twice in one object.')
        members[key] = value
    return members

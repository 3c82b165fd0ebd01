"""`manifest.json`: the description of a complete overlay, from which `support/sitecustomize.py` loads it."""

from __future__ import annotations

import json
from typing import Any, TypedDict

from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.runtime.files import get_output_signature

MANIFEST_FORMAT = 1


class Manifest(TypedDict):
    format: int
    fingerprint: str
    """The digest of the edits and settings that the overlay was built from."""
    site: str
    """The wheel's site-packages directory."""
    mirror: str
    """The directory from which torch's Python packages are imported."""
    libraries: list[str]
    """The overlay's libraries. The last two are libforge_overlay.so and libforge_start.so."""
    patched: list[str]
    """The wheel's libraries that are patched in memory."""
    files: dict[str, str]
    """The signatures of the files that must not change, because the patches contain addresses."""
    objects: dict[str, str]
    """The signatures of the object files, by path relative to the work directory."""
    own_files: dict[str, str]
    """The files that replace the wheel's, by path relative to site-packages."""
    extension_check: list[str]
    """The path of `extension_check.py` and the digest of the layout state, or nothing if no layout has changed."""
    interposed: list[str]
    """The symbols that must resolve to the overlay."""
    hide_gpus: bool
    helper_command: list[str]
    """Builds the library of the tests whose file name is appended, and prints its path."""
    sources: dict[str, str]
    """The reason why each source is in the overlay, by path."""
    findings: list[dict[str, Any]]


def read_manifest(config: OverlayConfig) -> Manifest | None:
    """Return None if the manifest is missing, corrupt or in another format, or if one of its `files` has changed."""
    try:
        manifest: Manifest = json.loads(config.manifest_path.read_text(encoding="utf-8"))
        if manifest["format"] != MANIFEST_FORMAT or "fingerprint" not in manifest:
            return None
        if any(get_output_signature(path) != signature for path, signature in manifest["files"].items()):
            return None
    except (FileNotFoundError, AttributeError, KeyError, TypeError, ValueError):
        return None
    return manifest

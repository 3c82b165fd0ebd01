"""Prints facts about the interpreter that runs it, as one line of JSON. It uses only the standard library.

A script's directory is first on the import path, so this directory must not contain a module that shadows another.
"""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import sys
import sysconfig

_METADATA_NAME = re.compile(r"(?P<name>[^-]+)(?:-(?P<version>[^-]+).*)?\.(?:dist-info|egg-info|egg-link|egg)")


def list_distributions(search_path: list[str]) -> list[tuple[str, str, str]]:
    """Return the normalized name, the version and the metadata path of each distribution on `search_path`.

    The order is the reverse of `search_path`, so the last entry for a name is the one that Python imports.
    """
    distributions = []
    for directory in reversed(search_path):
        for entry in os.listdir(directory):
            match = _METADATA_NAME.fullmatch(entry)
            if match:
                name = re.sub(r"[_.]+", "-", match["name"]).lower()
                distributions.append((name, match["version"] or "", os.path.join(directory, entry)))
    return distributions


def find_numpy_include_directory() -> str | None:
    """Return NumPy's include directory without importing NumPy, or None if it is not installed."""
    spec = importlib.util.find_spec("numpy")
    if spec is None or spec.origin is None:
        return None
    for core_package in ("_core", "core"):
        directory = os.path.join(os.path.dirname(spec.origin), core_package, "include")
        if os.path.isdir(directory):
            return directory
    return None


def main() -> None:
    search_path = [
        directory for directory in sys.path[1:] if os.path.isdir(directory) and os.access(directory, os.R_OK)
    ]
    get_config_var = sysconfig.get_config_var
    facts = {
        "executable": getattr(sys, "_forge_target_executable", sys.executable),
        "version": sys.version_info[:3],
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "scripts": sysconfig.get_path("scripts"),
        "include_dir": sysconfig.get_path("include"),
        "library": os.path.join(get_config_var("LIBDIR") or "", get_config_var("INSTSONAME") or ""),
        "extension_suffix": get_config_var("EXT_SUFFIX"),
        "numpy_include_dir": find_numpy_include_directory(),
        "search_path": search_path,
        "markers": {
            "python_version": ".".join(platform.python_version_tuple()[:2]),
            "python_full_version": platform.python_version(),
            "implementation_name": sys.implementation.name,
            "platform_python_implementation": platform.python_implementation(),
        },
        "distributions": list_distributions(search_path),
    }
    # A start-up hook may have printed an unterminated line.
    sys.stdout.write("\n" + json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()

"""The errors for a dependency whose path the user specified. forge never falls back from that path to another."""

from dataclasses import replace

from torchforge.common.errors import Finding
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.settings.dependencies import DependencySetting


def add_explicit_path_evidence(error: Finding, setting: DependencySetting) -> Finding:
    """Return `error` with evidence that names the origin of the path in `setting`."""
    evidence = f"It was specified by {setting.origin}, so no other location was searched."
    if error.evidence:
        evidence += f"\n{error.evidence}"
    return replace(error, evidence=evidence)


def create_empty_path_error(name: str, setting: DependencySetting) -> Finding:
    """Return the error for a path in `setting` that contains no file of the dependency `name`."""
    if name == "cuda":
        title = "CUDA toolkit"
        expected_files = "bin/nvcc"
    else:
        spec = LIBRARY_SPECS[name]
        title = spec.title
        expected_files = f"include/{spec.header} and lib/lib{spec.components[0]}"
    path = setting.root or setting.include_dir or setting.library_dir
    return Finding(
        "named-root-does-not-fit",
        "error",
        f"{setting.origin} specifies {path}, which contains no {title}.",
        f"Searched it for {expected_files}.",
        f"Set {setting.origin} to the directory that contains them, or remove it so that forge searches.",
    )

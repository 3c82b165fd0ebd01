"""Loads `releases.toml`, which lists the tool and library versions that match each PyTorch release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
lazy import tomllib

from torchforge.common.versions import Version, parse_version

_RELEASES_FILE = Path(__file__).with_name("releases.toml")


@dataclass(frozen=True)
class Release:
    """One row of `releases.toml`. An empty field is unknown, and a version that ends in `?` is unconfirmed."""

    min_versions: Mapping[str, str] = field(default_factory=dict)
    max_python_version: str = ""
    wheel_cuda_versions: Sequence[str] = ()
    cxx_standard: str = ""
    torchvision: str = ""
    torchaudio: str = ""

    @property
    def confirmed_min_versions(self) -> dict[str, Version]:
        return {name: parse_version(text) for name, text in self.min_versions.items() if not text.endswith("?")}

    def fill_from(self, fallback: Release) -> Release:
        """Return this release with its unknown values taken from `fallback`."""
        return Release(
            min_versions={**fallback.min_versions, **self.min_versions},
            max_python_version=self.max_python_version or fallback.max_python_version,
            wheel_cuda_versions=self.wheel_cuda_versions or fallback.wheel_cuda_versions,
            cxx_standard=self.cxx_standard or fallback.cxx_standard,
            torchvision=self.torchvision or fallback.torchvision,
            torchaudio=self.torchaudio or fallback.torchaudio,
        )

    def to_json(self) -> dict[str, object]:
        """Return the fields under the names that `forge compat --json` prints."""
        return {
            "oldest": dict(self.min_versions),
            "newest_python": self.max_python_version,
            "wheel_cuda": self.wheel_cuda_versions,
            "cxx": self.cxx_standard,
            "torchvision": self.torchvision,
            "torchaudio": self.torchaudio,
        }


@cache
def load_releases(package: str) -> Mapping[Version, Release]:
    """Return the releases of `package` by major and minor version. A package that the table lacks has none."""
    rows = tomllib.loads(_RELEASES_FILE.read_text(encoding="utf-8")).get(package, {})
    return {parse_version(version): Release(**row) for version, row in rows.items()}

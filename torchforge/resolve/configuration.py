"""The result of `forge configure`. Both `.forge/state.json` and the `--json` output are generated from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchforge.runtime.workspace import get_records_directory
from torchforge.settings.variables import is_setting
from torchforge.tools.ninja import Ninja


class SelectedComponent(NamedTuple):
    version: str | None
    path: Path
    """The executable of a program, or the root of a toolkit or library."""
    origin: str


# The field names of the next three classes are JSON keys.
class RemoteCacheConfiguration(NamedTuple):
    url: str
    read_only: bool
    origin: str


class FarmConfiguration(NamedTuple):
    url: str
    sccache: str | None
    """The version of sccache, or None if it is not installed."""
    origin: str


class PrebuiltWheel(NamedTuple):
    version: str
    root: str
    base: str
    """The commit that it was built from."""
    base_origin: str


@dataclass(frozen=True, kw_only=True)
class Configuration:
    preset: str
    root: Path
    package: str
    version: str
    generation: str
    """The name of the checkout's build system."""
    build_dir: Path
    build_type: str
    jobs: int
    jobs_origin: str
    linker: str
    python: SelectedComponent
    compiler: SelectedComponent | None
    cuda_host_compiler: SelectedComponent | None
    cuda_arch_list: str | None
    cuda_arch_origin: str | None
    dependencies: Mapping[str, SelectedComponent | None]
    disabled_reasons: Mapping[str, str]
    """For each dependency that the checkout supports and the build does not use, the reason."""
    remote_cache: RemoteCacheConfiguration | None = None
    farm: FarmConfiguration | None = None
    wheel: PrebuiltWheel | None = None

    # `to_json` omits the remaining fields.
    ninja_program: str = ""
    skipped_checks: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """The preset's cache variables. Empty until the presets are generated, as is `environment`."""
    environment: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def package_directory(self) -> Path:
        return self.root / self.package

    @property
    def records_directory(self) -> Path:
        return get_records_directory(self.build_dir)

    @property
    def source_build_dir(self) -> Path | None:
        """`build_dir` if it compiles the whole checkout, or None for an overlay."""
        return None if self.wheel else self.build_dir

    @property
    def uses_remote_services(self) -> bool:
        return bool(self.remote_cache or self.farm)

    @property
    def ninja(self) -> Ninja:
        return Ninja(self.ninja_program, self.build_dir, self.get_build_environment())

    def get_build_environment(self) -> dict[str, str]:
        """Return this process's environment with the preset's variables in place of the shell's settings.

        In recent checkouts, a setting in the environment would override the preset.
        """
        inherited = {name: value for name, value in os.environ.items() if not is_setting(name)}
        environment = {**inherited, **self.environment, "NINJA_STATUS": "[%f/%t] "}
        return {name: value for name, value in environment.items() if value is not None}

    def to_json(self) -> dict[str, Any]:
        """Return the document that `forge configure --json` and `forge status --json` print."""
        document: dict[str, Any] = {
            "preset": self.preset,
            "cuda_arch_list": self.cuda_arch_list,
            "cuda_arch_origin": self.cuda_arch_origin,
            "build_type": self.build_type,
            "jobs": self.jobs,
            "jobs_origin": self.jobs_origin,
            "linker": self.linker,
            "off": self.disabled_reasons,
            "build_dir": str(self.build_dir),
            "checkout": {
                "root": str(self.root),
                "package": self.package,
                "version": self.version,
                "generation": self.generation,
            },
            "python": _encode_component(self.python, "path"),
            "compiler": _encode_component(self.compiler, "path"),
            "cuda_host_compiler": _encode_component(self.cuda_host_compiler, "path"),
            "dependencies": {name: _encode_component(value, "root") for name, value in self.dependencies.items()},
            "remote_cache": _encode_record(self.remote_cache),
            "farm": _encode_record(self.farm),
        }
        if self.wheel:
            document["wheel"] = _encode_record(self.wheel)
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any], **omitted_fields: Any) -> Configuration:
        """Return the configuration in `document`, with `omitted_fields` as the fields that `to_json` omits."""
        checkout = document["checkout"]
        python = document["python"]
        return cls(
            preset=document["preset"],
            root=Path(checkout["root"]),
            package=checkout["package"],
            version=checkout["version"],
            generation=checkout["generation"],
            build_dir=Path(document["build_dir"]),
            build_type=document["build_type"],
            jobs=document["jobs"],
            jobs_origin=document["jobs_origin"],
            linker=document["linker"],
            python=SelectedComponent(python["version"], Path(python["path"]), python["origin"]),
            compiler=_decode_component(document["compiler"], "path"),
            cuda_host_compiler=_decode_component(document["cuda_host_compiler"], "path"),
            cuda_arch_list=document["cuda_arch_list"],
            cuda_arch_origin=document["cuda_arch_origin"],
            dependencies={name: _decode_component(value, "root") for name, value in document["dependencies"].items()},
            disabled_reasons=document["off"],
            remote_cache=_decode_record(RemoteCacheConfiguration, document.get("remote_cache")),
            farm=_decode_record(FarmConfiguration, document.get("farm")),
            wheel=_decode_record(PrebuiltWheel, document.get("wheel")),
            **omitted_fields,
        )


def _encode_component(component: SelectedComponent | None, path_key: str) -> dict[str, str | None] | None:
    if component is None:
        return None
    return {"version": component.version, path_key: str(component.path), "origin": component.origin}


def _decode_component(fields: Mapping[str, Any] | None, path_key: str) -> SelectedComponent | None:
    if not fields:
        return None
    return SelectedComponent(fields["version"], Path(fields[path_key]), fields["origin"])


def _encode_record(record: NamedTuple | None) -> dict[str, Any] | None:
    if record is None:
        return None
    return record._asdict()


def _decode_record[T](record_type: type[T], fields: Mapping[str, Any] | None) -> T | None:
    if not fields:
        return None
    return record_type(**fields)

"""A fake machine, with toolkits, libraries and a checkout under one directory, to resolve plans against."""

import functools
import os
import sys
from dataclasses import replace

from support import REPOSITORY, create_pytorch_skeleton, create_shared_library, write_file, write_script

from torchforge.checkout.tree import read_checkout
from torchforge.discovery.gpus import Gpu, GpuProbeResult
from torchforge.discovery.machine import discover_machine
from torchforge.discovery.python import inspect_python
from torchforge.resolve.resolver import resolve_plan
from torchforge.resolve.search_query import create_checkout_query
from torchforge.settings.layer import ENVIRONMENT_SOURCE, FLAGS_SOURCE, SettingsLayer
from torchforge.settings.merging import merge_layers

RECENT_EXAMPLE = REPOSITORY / "examples/tinytorch-mid-2026"


class FakeMachine:
    """`directory` is the system root, and `root` is a checkout with the layout of PyTorch 2.6."""

    def __init__(self, directory):
        self.directory = directory
        self.usr_local = directory / "usr/local"
        self.root = create_pytorch_skeleton(directory / "pytorch")
        self.python = create_fake_python(directory)

    @classmethod
    def from_recent_example(cls, directory):
        """Return a machine whose checkout has the libraries and defaults of PyTorch 2.14."""
        machine = cls(directory)
        create_pytorch_skeleton(machine.root, "2.14.0a0")
        for file in (RECENT_EXAMPLE / "cmake").iterdir():
            write_file(machine.root / "cmake" / file.name, file.read_text())
        return machine

    def create_plan(self, preset="cu121-sm90", gpus=(), roots=None, skipped_checks=(), driver=(), **variables):
        """Resolve a plan. `gpus` are compute capabilities, `roots` are flags, and `variables` are the environment."""
        flags = SettingsLayer(
            FLAGS_SOURCE, preset=preset, roots=_convert_values_to_strings(roots or {}), skipped_checks=skipped_checks
        )
        environment = SettingsLayer(ENVIRONMENT_SOURCE, variables=_convert_values_to_strings(variables))
        settings = merge_layers([flags, environment])
        checkout = read_checkout(self.root)
        fake_gpus = tuple(Gpu(f"GPU-{index}", capability, "card") for index, capability in enumerate(gpus))
        query = replace(create_checkout_query(checkout, settings), gpus=GpuProbeResult(fake_gpus, driver, "NVML"))
        environ = {"PATH": f"{self.directory}/bin:{os.defpath}"}
        return resolve_plan(checkout, settings, discover_machine(query, self.python, environ, self.directory))

    def create_fake_gcc(self, major):
        """Add a stub of GCC `major` to PATH and return its `g++`."""
        for name in ("g++", "gcc"):
            write_script(self.directory / f"bin/{name}-{major}", f'echo "#define __GNUC__ {major}"')
        return self.directory / f"bin/g++-{major}"


def create_fake_python(directory):
    """Return this interpreter with `env`, `base` and `site` in `directory` as its prefixes and its search path."""
    return replace(
        _inspect_test_python(),
        prefix=directory / "env",
        base_prefix=directory / "base",
        search_path=(directory / "site",),
    )


def create_unversioned_library(root, header, *file_names, cuda_major=12):
    """Install an empty `header`, and libraries that load the cuBLAS of `cuda_major`, in the prefix `root`."""
    write_file(root / "include" / header)
    for name in file_names:
        create_shared_library(root / "lib" / name, f'const char loads[] = "libcublas.so.{cuda_major}";')
    return root


def get_finding_kinds(plan, severity="error"):
    return [finding.kind for finding in plan.findings if finding.severity == severity]


def get_finding_text(plan, kind):
    """Return the causes and fixes of the findings of `kind`."""
    return " ".join(f"{finding.cause} {finding.fix}" for finding in plan.findings if finding.kind == kind)


@functools.cache
def _inspect_test_python():
    return inspect_python(sys.executable, "test", os.environ)


def _convert_values_to_strings(mapping):
    return {key: str(value) for key, value in mapping.items()}

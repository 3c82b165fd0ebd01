"""Fixtures of the GPU tests. `make test-gpu` sets FORGE_GPU_PYTHON to a Python that has a CUDA wheel of torch."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from support import run_command

DESCRIBE_TORCH_SCRIPT = """
import json, torch
devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
gpus = [[device.name, [device.major, device.minor]] for device in devices]
print(json.dumps([torch.__path__[0], torch.__version__, gpus]))
"""


class InstalledTorch(NamedTuple):
    python: Path
    directory: Path
    version: str
    gpus: list

    @property
    def wheel_preset(self):
        return "wheel" if self.gpus else "wheel-sm90"

    def skip_without_gpu(self):
        if not self.gpus:
            pytest.skip("there is no GPU; everything before the kernel launch has run")


@pytest.fixture(scope="session")
def torch():
    """The installed torch as it describes itself, which is a reference independent of forge's probes."""
    python = os.environ.get("FORGE_GPU_PYTHON")
    if not python:
        pytest.skip("`make test-gpu` runs it")
    output = run_command(python, "-c", DESCRIBE_TORCH_SCRIPT, cwd="/").stdout
    directory, version, gpus = json.loads(output.splitlines()[-1])
    return InstalledTorch(Path(python), Path(directory), version, gpus)

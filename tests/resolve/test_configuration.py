import json
from pathlib import Path

from torchforge.resolve.configuration import Configuration

# The format that earlier versions of forge stored in `.forge/state.json`.
STORED_DOCUMENT = {
    "preset": "wheel",
    "cuda_arch_list": "9.0",
    "cuda_arch_origin": "libcuda",
    "build_type": "Release",
    "jobs": 8,
    "jobs_origin": "farm",
    "linker": "mold",
    "off": {"cudnn": "not found"},
    "build_dir": "/src/build/wheel",
    "checkout": {"root": "/src", "package": "torch", "version": "2.6.0a0", "generation": "setup.py"},
    "python": {"version": "3.12.1", "path": "/env/bin/python", "origin": "VIRTUAL_ENV"},
    "compiler": {"version": "gcc 12.2.0", "path": "/usr/bin/c++", "origin": "PATH"},
    "cuda_host_compiler": None,
    "dependencies": {"cuda": {"version": "12.1.105", "root": "/cuda", "origin": "CUDA_HOME"}, "cudnn": None},
    "remote_cache": {"url": "file:///cache", "read_only": True, "origin": "forge.toml"},
    "farm": {"url": "http://farm:10600", "sccache": "0.16.0", "origin": "--farm"},
    "wheel": {"version": "2.6.0", "root": "/env/torch", "base": "0123abc", "base_origin": "--base"},
}


def test_stored_document_round_trips_unchanged():
    configuration = Configuration.from_json(STORED_DOCUMENT)
    assert configuration.dependencies["cuda"].path == Path("/cuda")
    assert json.dumps(configuration.to_json()) == json.dumps(STORED_DOCUMENT)

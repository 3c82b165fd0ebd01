import compileall
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from services import LocalFarm, stop_sccache_servers
from support import REPOSITORY, ExampleProject

from torchforge.discovery.search_paths import is_search_variable
from torchforge.settings.variables import is_setting

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile forge to bytecode, as an install does. Under PYTHONDONTWRITEBYTECODE every run would recompile it."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(REPOSITORY / "torchforge", quiet=2)


@pytest.fixture(scope="session")
def host_environment():
    """The environment in which pytest started, which configures the real-tree tests."""
    return dict(os.environ)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory, host_environment):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in host_environment:
            if (
                is_setting(name)
                or name.startswith(("CCACHE_", "CONDA_", "FORGE_FARM", "FORGE_REMOTE"))
                or (is_search_variable(name) and name != "PATH")
            ):
                patch.delenv(name)
        for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CCACHE_DIR"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("FORGE_PREPARE", "off")
        yield


@pytest.fixture
def example(tmp_path):
    return ExampleProject.from_example(tmp_path)


@pytest.fixture
def built(example):
    example.run_forge("configure", "--preset", "cpu")
    example.run_forge("build")
    return example


@pytest.fixture(scope="session")
def runtime_directory():
    """XDG_RUNTIME_DIR for sccache servers. pytest's temporary directories are too long for a socket path."""
    with tempfile.TemporaryDirectory(prefix="forge-", dir="/tmp") as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", directory)
        yield Path(directory)


@pytest.fixture
def farm(tmp_path_factory, runtime_directory):
    """A scheduler and two workers."""
    with LocalFarm(tmp_path_factory.mktemp("farm")) as started:
        yield started
    stop_sccache_servers(runtime_directory)
    for server in runtime_directory.glob("torchforge-*/*"):
        shutil.rmtree(server)


@pytest.fixture(scope="session")
def real_toolkit():
    """The root of a real CUDA toolkit, and the preset base for its version, such as `cu130`."""
    from torchforge.discovery.host import read_host
    from torchforge.discovery.search_paths import SearchLocation
    from torchforge.discovery.toolkits import inspect_toolkit

    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    toolkit = inspect_toolkit(SearchLocation(Path(nvcc).parents[1], "PATH"), read_host().processor)
    if toolkit is None or (9, 0) not in toolkit.targets:
        pytest.skip("needs an nvcc that supports sm_90")
    return toolkit.root, f"cu{toolkit.version[0]}{toolkit.version[1]}"

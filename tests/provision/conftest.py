import pytest
from conda_channel import FakeChannel
from support import write_file


@pytest.fixture
def channel(tmp_path):
    return FakeChannel(tmp_path / "channel")


@pytest.fixture
def machine_factory(tmp_path, channel):
    """A function that returns the variables of a named machine, which has its own home and uses `channel`."""

    def get_machine_variables(name):
        home = tmp_path / name
        return {
            "HOME": home,
            "XDG_DATA_HOME": home / "data",
            "XDG_CACHE_HOME": home / "cache",
            "CONDARC": tmp_path / "condarc",
            "NO_PROXY": "127.0.0.1",
        }

    with channel.serve_packages() as url:
        write_file(tmp_path / "condarc", f"channel_alias: {url}\n")
        yield get_machine_variables


@pytest.fixture
def machine_variables(machine_factory):
    return machine_factory("default-machine")


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path

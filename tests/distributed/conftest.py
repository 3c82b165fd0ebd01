import pytest


@pytest.fixture(autouse=True)
def _isolated_secrets_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))

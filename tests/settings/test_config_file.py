import codecs

import pytest
from support import write_file

from torchforge.common.errors import ForgeError
from torchforge.settings.config_file import read_config
from torchforge.settings.layer import SettingsLayer

CONFIG = """preset = "cpu"
jobs = 3
cudnn = "caf\u00e9"
magma = false
cuda_arch_list = [8.0, "9.0a"]
[variables]
USE_X = true
"""
CONFIG_WITH_PASSWORD = "remote_cache = 'redis://:hunter2@host'\n"


@pytest.mark.parametrize(
    "content",
    [CONFIG.encode(), codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(), CONFIG.encode("utf-16")],
    ids=["plain", "bom-crlf", "utf-16"],
)
def test_reads_file_in_each_encoding(tmp_path, content):
    (tmp_path / "forge.toml").write_bytes(content)
    assert read_config(tmp_path / "forge.toml", "file") == SettingsLayer(
        "file",
        preset="cpu",
        roots={"cudnn": str(tmp_path / "caf\u00e9"), "magma": "off"},
        variables={"USE_X": "ON", "MAX_JOBS": "3", "TORCH_CUDA_ARCH_LIST": "8.0;9.0a"},
    )


@pytest.mark.parametrize(
    ("content", "expected_fix"),
    [
        pytest.param(b'presets = "cpu"', "Did you mean 'preset'", id="misspelled-key"),
        pytest.param(b"USE_CUDA = 0", "under [variables]", id="top-level-variable"),
        pytest.param(b'[variables]\npreset = "cpu"', "above the [variables]", id="key-under-variables"),
        pytest.param("preset = \u201ccpu\u201d".encode(), "straight quotes", id="typographic-quotes"),
        pytest.param(b"preset = 3", "string in quotes", id="wrong-type"),
        pytest.param(b"format = 2", "Upgrade forge", id="newer-format"),
        pytest.param(b'# caf\xe9\npreset = "cpu"', "UTF-8", id="latin-1"),
        pytest.param(b"#" * (5 * 2**20), "the file you meant", id="too-large"),
    ],
)
def test_invalid_file_error_has_fix(tmp_path, content, expected_fix):
    (tmp_path / "forge.toml").write_bytes(content)
    with pytest.raises(ForgeError) as raised:
        read_config(tmp_path / "forge.toml", "file")
    assert expected_fix in raised.value.findings[0].fix


def test_rejects_password_in_world_readable_file(tmp_path):
    path = write_file(tmp_path / "forge.toml", CONFIG_WITH_PASSWORD)
    path.chmod(0o644)
    with pytest.raises(ForgeError, match="others can read it"):
        read_config(path, "forge.toml")


def test_reads_password_from_private_file_without_exposing_it(tmp_path):
    path = write_file(tmp_path / "forge.toml", CONFIG_WITH_PASSWORD)
    path.chmod(0o600)
    layer = read_config(path, "forge.toml")
    assert layer.secrets == {"redis://host": "hunter2"}
    assert "hunter2" not in repr(layer)

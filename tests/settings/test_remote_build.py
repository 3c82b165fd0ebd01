from support import write_file

from torchforge.settings.config_file import read_config
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
from torchforge.settings.remote_build import add_remote_build_settings, merge_remote_build_settings


def test_flags_override_file_key_by_key(tmp_path):
    text = "remote_cache = 'cache'\nremote_cache_read_only = true\nfarm = 'farm'\n"
    file_layer = read_config(write_file(tmp_path / "forge.toml", text), "forge.toml")
    settings = merge_remote_build_settings([file_layer])
    assert settings.is_read_only
    assert settings.farm == ("http://farm:10600", "forge.toml")

    flags = add_remote_build_settings(
        SettingsLayer(FLAGS_SOURCE), tmp_path / "cwd", remote_cache=None, read_only=False, farm="off"
    )
    settings = merge_remote_build_settings([flags, file_layer])
    assert settings.remote_cache.value == f"file://{tmp_path}/cache"
    assert not settings.is_read_only
    assert settings.farm is None

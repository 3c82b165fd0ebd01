import shutil
import ssl

import pytest
import rattler
from support import run_command, write_file

from torchforge.common.errors import ForgeError
from torchforge.provision import conda
from torchforge.provision.channel import find_channel

pytestmark = pytest.mark.usefixtures("home_directory")


@pytest.fixture
def miniforge_variables(home_directory):
    """The variables of an active Miniforge base environment, whose mirror list starts with the default URL."""
    default_url = str(rattler.Channel("conda-forge").base_url).rstrip("/")
    root = home_directory / "miniforge"
    write_file(root / ".condarc", f"mirrored_channels: {{conda-forge: ['{default_url}', 'https://second.invalid/cf']}}")
    return {"CONDA_EXE": f"{root}/bin/conda", "CONDA_PREFIX": str(root)}


def create_self_signed_context(directory):
    arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mirror -keyout key -out cert"
    run_command("openssl", *arguments.split(), cwd=directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "cert", directory / "key")
    return context


def test_login_is_separated_from_location(home_directory):
    write_file(home_directory / ".condarc", "channels: [https://me:secret@mirror.invalid/conda-forge]")
    config = find_channel({})
    assert config.location == "https://mirror.invalid/conda-forge"
    assert config.login == "me:secret"
    assert "secret" not in repr(config)


def test_configured_proxy_applies_unless_shell_has_one(home_directory):
    write_file(home_directory / ".conda/condarc.d/proxy.yaml", "proxy_servers: {https: 'http://proxy.invalid'}")
    assert find_channel({}).environment == {"https_proxy": "http://proxy.invalid"}
    assert "https_proxy" not in find_channel({"HTTPS_PROXY": "http://other.invalid"}).environment


def test_configured_certificate_bundle_overrides_shell(home_directory):
    bundle = write_file(home_directory / "ca.pem")
    write_file(home_directory / ".condarc", "ssl_verify: ~/ca.pem")
    config = find_channel({"SSL_CERT_FILE": "/shell/ca.pem"})
    assert config.environment == {"SSL_CERT_FILE": str(bundle)}
    assert config.verifies_certificates


def test_conda_ssl_verify_overrides_configuration_files(home_directory):
    write_file(home_directory / ".condarc", "ssl_verify: true")
    assert not find_channel({"CONDA_SSL_VERIFY": "False"}).verifies_certificates


def test_missing_certificate_bundle_is_an_error(home_directory):
    with pytest.raises(ForgeError, match="does not exist"):
        find_channel({"CONDA_SSL_VERIFY": str(home_directory / "missing.pem")})


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_self_signed_mirror_is_accepted_only_with_ssl_verify_false(channel, home_directory, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with channel.serve_packages(create_self_signed_context(home_directory)) as url:
        write_file(home_directory / ".condarc", f"channel_alias: {url}\nssl_verify: false")
        packages = conda.create_solver(find_channel({}))(["mold"], ())
        assert [package.name for package in packages] == ["mold"]
        shutil.rmtree(conda.get_downloads_directory())
        with pytest.raises(ForgeError, match="index could not be fetched"):
            conda.create_solver(find_channel({"CONDA_SSL_VERIFY": "true"}))(["mold"], ())


def test_miniforge_mirrors_leave_default_location(miniforge_variables):
    assert find_channel(miniforge_variables).location == "conda-forge"


@pytest.mark.parametrize(
    "user_config", ["channel_alias: https://user.invalid", "custom_channels: {conda-forge: 'https://user.invalid/'}"]
)
def test_user_configuration_overrides_miniforge_mirrors(home_directory, miniforge_variables, user_config):
    write_file(home_directory / ".condarc", user_config)
    assert find_channel(miniforge_variables).location == "https://user.invalid/conda-forge"


def test_active_environment_overrides_user_configuration(home_directory):
    write_file(home_directory / ".condarc", "channel_alias: https://user.invalid")
    prefix = home_directory / "env"
    write_file(prefix / ".condarc", "channels: 5\nmirrored_channels: {conda-forge: 'https://mirror.invalid/cf'}")
    assert find_channel({"CONDA_PREFIX": str(prefix)}).location == "https://mirror.invalid/cf"

"""Reads the URL, credentials, proxies and certificates for conda-forge from the user's conda configuration."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import rattler
lazy import yaml

from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted, read_user_text
from torchforge.settings.layer import parse_boolean

CHANNEL_NAME = "conda-forge"

type _CondaConfig = Mapping[str, Any]
"""The content of one `.condarc` file."""


@dataclass(frozen=True)
class ChannelConfig:
    location: str
    """A URL without credentials, or `CHANNEL_NAME` for the channel's default URL."""
    environment: Mapping[str, str] = field(repr=False)
    """The proxy and certificate variables that the configuration sets."""
    verifies_certificates: bool = True
    login: str = field(default="", repr=False)
    """The `user:password` part of the configured URL, still percent-encoded."""
    location_with_token: str = field(default="", repr=False)
    """`location` with its `/t/TOKEN` segment, or "" if the configured URL has no token."""


def find_channel(environ: Mapping[str, str]) -> ChannelConfig:
    """Return the channel configuration for a shell with the variables `environ`.

    The file of highest precedence that specifies a location decides it, whichever key that file uses.
    """
    # In order of increasing precedence.
    configs = [*map(_read_config, _list_config_paths(environ)), _read_environment_config(environ)]
    url = _expand_variables(_select_location(configs), environ).rstrip("/")
    login = ""
    login_match = re.search(r"(?<=://)(.*)@", url)
    if login_match and url.startswith("http"):
        login = login_match[1]
        url = url.replace(login_match[0], "", 1)
    location = re.sub(r"^(https?://[^/]+)/t/[^/]+", r"\1", url)
    ssl_verify = str(next((config["ssl_verify"] for config in reversed(configs) if "ssl_verify" in config), True))
    return ChannelConfig(
        location=location,
        environment=_get_proxy_variables(configs, environ) | _get_certificate_variables(ssl_verify, environ),
        verifies_certificates=parse_boolean(ssl_verify) is not False,
        login=login,
        location_with_token=url if url != location else "",
    )


def _list_config_paths(environ: Mapping[str, str]) -> list[Path]:
    """Return conda's search path for configuration files, in order of increasing precedence."""
    home = Path.home()
    conda_root = environ.get("CONDA_ROOT") or environ.get("CONDA_EXE", "").rpartition("/bin/")[0]
    directories = [Path("/etc/conda"), Path("/var/lib/conda")]
    if conda_root:
        directories.append(Path(conda_root))
    if environ.get("XDG_CONFIG_HOME"):
        directories.append(Path(environ["XDG_CONFIG_HOME"], "conda"))
    directories += [home / ".config/conda", home / ".conda"]
    paths = [path for directory in directories for path in _list_directory_configs(directory)]
    paths += [home / ".condarc", home / ".mambarc"]
    active_prefix = environ.get("CONDA_PREFIX")
    # The files of an active base environment would otherwise be listed twice, and override the user's.
    if active_prefix and active_prefix != conda_root:
        paths += _list_directory_configs(Path(active_prefix))
    for variable in ("CONDARC", "MAMBARC"):
        if environ.get(variable):
            paths.append(Path(os.path.expanduser(environ[variable])))
    return paths


def _list_directory_configs(directory: Path) -> list[Path]:
    drop_in_files = [file for file in glob_sorted(directory, "condarc.d/*") if file.suffix in (".yml", ".yaml")]
    return [directory / ".condarc", directory / "condarc", *drop_in_files]


def _read_config(path: Path) -> _CondaConfig:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return {}
    try:
        config = yaml.safe_load(read_user_text(path))
    except yaml.YAMLError as error:
        fix = f"Fix the syntax of {path.name}, since it may specify the mirror to use."
        raise ForgeError("bad-setting", f"{path} is not valid YAML.", fix=fix) from error
    if not isinstance(config, dict):
        return {}
    return config


def _read_environment_config(environ: Mapping[str, str]) -> _CondaConfig:
    values = {"channel_alias": environ.get("CONDA_CHANNEL_ALIAS"), "ssl_verify": environ.get("CONDA_SSL_VERIFY")}
    return {key: value for key, value in values.items() if value}


def _select_location(configs: Sequence[_CondaConfig]) -> str:
    for config in reversed(configs):
        for url in _iterate_locations(config):
            return url
    return CHANNEL_NAME


def _iterate_locations(config: _CondaConfig) -> Iterator[str]:
    """Yield the channel URLs that `config` specifies, in order of decreasing precedence."""
    mirrors = _to_string_list(_get_mapping(config, "mirrored_channels").get(CHANNEL_NAME))
    # Miniforge ships a mirror list that starts with the default URL. That must not override the user's settings.
    if mirrors and mirrors[0].rstrip("/") != _get_default_url():
        yield mirrors[0]
    yield from (url for url in _to_string_list(config.get("channels")) if re.search(rf"://.*/{CHANNEL_NAME}/?$", url))
    for server in (_get_mapping(config, "custom_channels").get(CHANNEL_NAME), config.get("channel_alias")):
        if server:
            yield f"{str(server).rstrip('/')}/{CHANNEL_NAME}"


def _get_default_url() -> str:
    return str(rattler.Channel(CHANNEL_NAME).base_url).rstrip("/")


def _expand_variables(text: str, environ: Mapping[str, str]) -> str:
    """Replace each `$NAME` and `${NAME}` in `text` for which `environ` has a value."""
    return re.sub(r"\$\{?(\w+)\}?", lambda match: environ.get(match[1], match[0]), text)


def _get_proxy_variables(configs: Sequence[_CondaConfig], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for the `proxy_servers` of `configs`, except those that `environ` already sets."""
    proxies: dict[str, Any] = {}
    for config in configs:
        proxies.update(_get_mapping(config, "proxy_servers"))
    existing_names = {name.lower() for name in environ}
    variables = {}
    for scheme in ("http", "https"):
        name = f"{scheme}_proxy"
        if proxies.get(scheme) and name not in existing_names:
            variables[name] = str(proxies[scheme])
    return variables


def _get_certificate_variables(ssl_verify: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that selects the CA certificates. As in conda, a path in `ssl_verify` overrides `environ`."""
    is_path = parse_boolean(ssl_verify) is None and ssl_verify not in ("truststore", "None")
    if not is_path:
        bundle = environ.get("REQUESTS_CA_BUNDLE", "")
        if not environ.get("SSL_CERT_FILE") and os.path.isfile(bundle):
            return {"SSL_CERT_FILE": bundle}
        return {}
    path = os.path.expanduser(os.path.expandvars(ssl_verify))
    if not os.path.exists(path):
        raise ForgeError(
            "bad-setting",
            f"ssl_verify in your conda configuration is {path}, which does not exist.",
            fix="Set ssl_verify to a certificate bundle, a certificate directory or `true`.",
        )
    if os.path.isdir(path):
        return {"SSL_CERT_DIR": path}
    return {"SSL_CERT_FILE": path}


def _get_mapping(config: _CondaConfig, key: str) -> Mapping[str, Any]:
    """Return the value of `key` in `config` if it is a mapping, and otherwise an empty mapping."""
    value = config.get(key)
    if not isinstance(value, dict):
        return {}
    return value


def _to_string_list(value: object) -> list[str]:
    """Convert a YAML list, scalar or null to a list of strings."""
    if isinstance(value, list):
        return [str(item) for item in value]
    if value:
        return [str(value)]
    return []

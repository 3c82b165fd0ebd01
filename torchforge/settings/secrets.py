"""Stores each token or password in a file that only its owner can read. The presets contain only the file's path."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.files import read_user_text
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import write_if_changed
from torchforge.settings.config_file import get_user_config_path
from torchforge.settings.remote_build import CACHE_PASSWORD_VARIABLE, FARM_TOKEN_VARIABLE, RemoteBuildSettings
from torchforge.settings.service_addresses import strip_attributes

_TOKEN_PATTERN = re.compile(r"[!-~]{1,1024}")


def get_secret_path(address: str) -> Path:
    url = strip_attributes(address)
    readable_name = re.sub(r"[^A-Za-z0-9.]+", "-", url)[:60]
    return get_user_config_path().with_name("secrets") / f"{readable_name}-{compute_digest(url, length=8)}"


def read_stored_secret(address: str) -> str:
    """Return the secret that is stored for `address`, or "" if there is none."""
    try:
        return get_secret_path(address).read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")
    except FileNotFoundError, NotADirectoryError:
        return ""


def store_secret(address: str, secret: str) -> Path:
    """Store `secret` for `address` and return the path of its file."""
    path = get_secret_path(address)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_if_changed(path, f"{secret}\n", mode=0o600)
    return path


def resolve_secrets(settings: RemoteBuildSettings, environ: Mapping[str, str]) -> RemoteBuildSettings:
    """Return `settings` with the secret of each address in use: from `environ`, else the address, else its file."""

    def find_secret(address: str, variable: str) -> str:
        return environ.get(variable, "").strip("\r\n") or settings.secrets.get(address) or read_stored_secret(address)

    secrets = {}
    cache = settings.remote_cache
    if cache and not cache.value.startswith("file:"):
        password = find_secret(cache.value, CACHE_PASSWORD_VARIABLE)
        if password:
            secrets[cache.value] = password
    farm = settings.farm
    if farm:
        token = find_secret(farm.value, FARM_TOKEN_VARIABLE)
        if token:
            origin = FARM_TOKEN_VARIABLE if environ.get(FARM_TOKEN_VARIABLE) else farm.origin
            secrets[farm.value] = validate_token(token, origin)
    return replace(settings, secrets=secrets)


def read_token(path: Path) -> str:
    return validate_token(read_user_text(path), str(path))


def validate_token(text: str, origin: str) -> str:
    """Return `text` without surrounding whitespace. Raise ForgeError if it is not a valid farm token."""
    token = text.strip()
    if not _TOKEN_PATTERN.fullmatch(token):
        raise ForgeError(
            "bad-setting",
            f"The farm's token from {origin} is not 1 to 1,024 printable ASCII characters without spaces.",
            fix="Copy it again from the file whose path `forge farm scheduler` prints.",
        )
    return token

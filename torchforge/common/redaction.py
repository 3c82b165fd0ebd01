"""Detects and redacts secrets. forge neither stores them with its settings nor prints them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache

REDACTED = "[hidden]"
# The short names match only in upper case, or PyTorch's `dispatch_key=` would be redacted in compiler messages.
_SECRET_NAME = (
    r"(?:(?i:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|COOKIE|WEBHOOK|(?:API|ACCESS|PRIVATE)[_-]?KEY)"
    r"|(?<![A-Z])(?:AUTH|CREDS)|(?<=[_-])(?:KEY|PASS|PWD?|PAT))(?![A-Za-z]|\w*_(?:USER|USERNAME|NAME|TYPE|METHOD)\b)"
)
_ASSIGNMENT = rf"""({_SECRET_NAME}[\w-]{{0,40}}=)(?!\*/|=)(\\?"[^"\n]*"|'[^'\n]*'|[^\s;&'"]+)"""
# A password may contain any character, so it ends at the last `@`. The shared cache's `user:@host` has none.
_IN_URL = r"(?<=://)(?:[^\s/:@]{0,200}:\S{0,500}[^\s:]|(?!git@)[^\s/:@]{1,200})(?=@)"
_TOKEN = (
    r"(?<![\w/-])(?:gh[pousr]_|github_pat_|glpat-|hf_(?=[A-Za-z0-9]{30})|sk-(?=[\w-]*\w{20})"
    r"|pypi-AgE|xox[abp]-|AKIA)[\w-]{16,}"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)
_CONDA_TOKEN = r"(://[^\s/]+/t/)[^\s/]+"
# Redacting every occurrence of a shorter value would remove ordinary text.
_MIN_SECRET_LENGTH = 8


def contains_secret(name: str, value: str) -> bool:
    """Return whether the variable `name` is named like a secret, or its `value` matches a secret's pattern."""
    return _is_secret_variable(name, value) or _redact_patterns(value) != value


def redact_secrets(text: str, environ: Mapping[str, str] | None = None) -> str:
    """Redact what matches a secret's pattern in `text`, and the values of the secret variables in `environ`.

    `environ` defaults to this process's environment.
    """
    secrets = _list_process_secrets() if environ is None else _list_secret_values(environ)
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _redact_patterns(text)


def _redact_patterns(text: str) -> str:
    if "=" in text:
        text = re.sub(_ASSIGNMENT, _redact_assignment, text)
    if "://" in text:
        text = re.sub(_IN_URL, REDACTED, text)
        text = re.sub(_CONDA_TOKEN, rf"\1{REDACTED}", text)
    return re.sub(_TOKEN, REDACTED, text)


def _redact_assignment(assignment: re.Match[str]) -> str:
    if _is_harmless_value(assignment[2]):
        return assignment[0]
    return assignment[1] + REDACTED


def _is_secret_variable(name: str, value: str) -> bool:
    return bool(re.search(_SECRET_NAME, name)) and not _is_harmless_value(value)


def _is_harmless_value(value: str) -> bool:
    """Return whether `value` is a boolean, a small number, or the path of a file that contains the secret."""
    if re.fullmatch(r"(?i)on|off|true|false|yes|no|none|[0-9]{0,5}", value):
        return True
    top_directory = re.match(r"/[^/]+(?=/)", value)
    return top_directory is not None and os.path.isdir(top_directory[0])


def _list_secret_values(environ: Mapping[str, str]) -> list[str]:
    """Return the values of the secret variables, longest first, because one value may contain another."""
    values = [
        value
        for name, value in environ.items()
        if len(value) >= _MIN_SECRET_LENGTH and _is_secret_variable(name, value)
    ]
    return sorted(values, key=len, reverse=True)


@cache
def _list_process_secrets() -> list[str]:
    return _list_secret_values(os.environ)

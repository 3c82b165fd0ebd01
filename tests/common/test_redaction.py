import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.redaction import contains_secret, redact_secrets

SECRET = "dummy-s3cret"


@pytest.mark.parametrize(
    "text",
    [
        f"https://bob:{SECRET}@mirror.invalid/x",
        f"https://bob:a/b@c{SECRET}@mirror.invalid/x",
        f"https://{SECRET}@mirror.invalid",
        f"https://mirror.invalid/t/{SECRET}/conda-forge",
        f"https://mirror.invalid/x?access_token={SECRET}&a=b",
        f"-O2 -DAPI_KEY={SECRET} -g",
        f'-DDB_PASSWORD="{SECRET} too"',
        f"Authorization: Bearer {SECRET}",
    ],
)
def test_detects_and_redacts_secret_by_pattern(text):
    assert contains_secret("CXXFLAGS", text)
    assert SECRET not in redact_secrets(text, {})


@pytest.mark.parametrize(
    "text",
    [
        "-DUSE_AUTH=1 -DMAX_TOKEN_LENGTH=4096 -DTOKENIZER=fast -DAUTHOR=someone",
        "redis://ada:@cache.invalid:6379 ssh://git@example.invalid/x http://farm.invalid:10600",
        "FORGE_FARM_SECRET=/tmp/secrets/farm;--;ccache",
        "f(/*dispatch_key=*/DispatchKey::CPU, /*token=*/x); g(dispatch_key=DispatchKey.CPU); token==other",
        "/home/jsmith12 is on sk-fix-lerp-half-precision",
        "/src/hf_transformers_integration/task-sk-0123456789abcdefgh.cpp",
    ],
)
def test_does_not_redact_ordinary_text(text):
    environ = {
        "SSH_AUTH_SOCK": "/tmp/secrets/farm",
        "PWD": "/src/hf_transformers_integration",
        "X_AUTH_USER": "jsmith12",
    }
    assert redact_secrets(text, environ) == text


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=30))
def test_redacts_password_with_any_character(password):
    assert redact_secrets(f"http://bob:{password}x@mirror.invalid/", {}) == "http://[hidden]@mirror.invalid/"

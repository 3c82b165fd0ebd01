from pathlib import Path
from types import SimpleNamespace

import pytest

from torchforge.backends.overlay.engine.costs import confirm_build_cost
from torchforge.backends.overlay.engine.ninja_file import COMPILE_RULE, OverlayStep
from torchforge.common.errors import ForgeError


def confirm_steps(step_count, response, messages):
    """Confirm `step_count` steps of 12 seconds on 2 jobs. `response` is None where there is no terminal."""
    reporter = SimpleNamespace(log_info=messages.append, request_confirmation=lambda prompt: response)
    steps = [OverlayStep(COMPILE_RULE, f"{index}.o", Path(), [], "", 12) for index in range(step_count)]
    confirm_build_cost(steps, 2, reporter)


def test_short_build_is_reported_without_confirmation():
    messages = []
    confirm_steps(50, False, messages)
    assert messages == ["Compiling 50 files: about 5 min with 2 jobs, without cache hits."]


def test_long_build_continues_without_terminal():
    messages = []
    confirm_steps(200, None, messages)
    assert messages == ["Compiling 200 files: about 20 min with 2 jobs, without cache hits."]


def test_declined_long_build_is_not_started():
    messages = []
    with pytest.raises(ForgeError, match="not started"):
        confirm_steps(200, False, messages)
    assert messages == ["Compiling 200 files: about 20 min with 2 jobs, without cache hits."]

import pytest
from sync_driver import STUB_PYTHON

from torchforge.reporter import CommandOutput
from torchforge.workflows.sync import execution, undo


@pytest.fixture(autouse=True)
def _git_environment(monkeypatch):
    """Give git an identity, and let it clone submodules from local paths."""
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)


@pytest.fixture
def _stub_wheel(monkeypatch):
    """Replace the target Python and the configure step, as the functions of `sync_driver` require."""
    for module in (execution, undo):
        monkeypatch.setattr(module, "inspect_python", lambda *_: STUB_PYTHON)
    monkeypatch.setattr(execution, "configure_for_wheel", lambda *_: CommandOutput())

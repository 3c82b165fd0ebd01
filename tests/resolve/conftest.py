import pytest
from fake_machine import FakeMachine


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path)


@pytest.fixture
def recent_machine(tmp_path):
    return FakeMachine.from_recent_example(tmp_path)

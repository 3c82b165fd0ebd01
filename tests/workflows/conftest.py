import pytest
from support import ExampleProject


@pytest.fixture(scope="session")
def _shared_dev_project(tmp_path_factory):
    project = ExampleProject.from_example(tmp_path_factory.mktemp("workflows"), name="my tree")
    project.run_git("tag", "first")
    project.run_forge("configure", "--preset", "cpu-dev")
    return project


@pytest.fixture
def dev_project(_shared_dev_project):
    """The example under the preset cpu-dev, at the tag `first`. All tests share it, so its build is incremental."""
    yield _shared_dev_project
    _shared_dev_project.run_git("reset", "-q", "--hard", "first")
    (_shared_dev_project.root / "repro.py").unlink(missing_ok=True)


@pytest.fixture
def reconfigurable_project(dev_project):
    """`dev_project` for a test that configures another preset."""
    yield dev_project
    dev_project.run_forge("configure", "--preset", "cpu-dev")

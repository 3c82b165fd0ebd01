import os
import shutil
import venv
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from silent_reporter import SilentReporter
from support import create_venv
from upstream import LocalIndex

from torchforge.discovery.python import inspect_python
from torchforge.workflows.nightlies.commits import fetch_upstream, get_installed_commit
from torchforge.workflows.nightlies.index import Nightly, PackageIndex, parse_nightly

OLDER_VERSION = "2.7.0.dev20250101+cpu"
NEWER_VERSION = "2.7.0.dev20250102+cpu"


@pytest.fixture
def _published_wheels(upstream, tmp_path, monkeypatch):
    """Point pip and uv at an index with the two nightlies of `upstream` and one release."""
    index = LocalIndex(tmp_path / "index")
    index.publish_wheel(OLDER_VERSION, upstream.resolve_revision("nightly~"))
    index.publish_wheel(NEWER_VERSION, upstream.resolve_revision("nightly"))
    index.publish_wheel("2.6.0", "0" * 40)
    for name, value in index.environment.items():
        monkeypatch.setenv(name, value)


@given(st.dates(date(2018, 1, 1)), st.sampled_from(["", "+cpu", "+cu126"]))
def test_nightly_version_encodes_day_and_variant(day, label):
    version = f"2.7.0.dev{day:%Y%m%d}{label}"
    assert parse_nightly(version) == Nightly(day, version, label.removeprefix("+") or "cpu")


@pytest.mark.parametrize("version", ["2.6.0", "2.6.0+cpu", "2.7.0.dev20251399", "2.7.0.dev1", "2.7.0a0+gitabc", ""])
def test_other_versions_are_not_nightlies(version):
    assert parse_nightly(version) is None


@pytest.mark.usefixtures("_published_wheels")
@pytest.mark.parametrize(
    "installer", ["pip", pytest.param("uv", marks=pytest.mark.skipif(not shutil.which("uv"), reason="needs uv"))]
)
def test_index_installs_listed_nightly(upstream, clone, tmp_path, installer):
    venv_directory = tmp_path / "env"
    if installer == "pip":
        create_venv(venv_directory)
    else:
        # forge uses uv for an environment without pip.
        venv.create(venv_directory, symlinks=True)
    index = PackageIndex(inspect_python(str(venv_directory), "the test", os.environ))
    assert index.installer == installer
    assert index.is_user_configured()
    assert [nightly.version for nightly in index.iter_nightlies()] == [NEWER_VERSION, OLDER_VERSION]

    index.install_torch(OLDER_VERSION, SilentReporter())
    fetch_upstream(clone.root, SilentReporter())
    python = inspect_python(str(venv_directory), "the test", os.environ)
    assert get_installed_commit(clone.root, python) == upstream.resolve_revision("main~")

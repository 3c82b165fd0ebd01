import shutil

import pytest
from doctor_fixture import doctor, shared_toolkit  # noqa: F401


@pytest.fixture
def cross_compilers():
    """The paths of GCC's C and C++ compilers for aarch64."""
    paths = [shutil.which(f"aarch64-linux-gnu-{name}") for name in ("gcc", "g++")]
    if not all(paths):
        pytest.skip("needs GCC for aarch64 (Debian: g++-aarch64-linux-gnu)")
    return paths

import os
import sys

import pytest
from support import create_shared_library, write_file

from torchforge.common.errors import ForgeError
from torchforge.discovery.python import inspect_python
from torchforge.distribution.wheel_format import WheelMember, write_wheel
from torchforge.distribution.wheel_verification import verify_wheel

pytestmark = pytest.mark.slow


def test_wheel_that_needs_ld_library_path_is_deleted(tmp_path, monkeypatch):
    external_library = create_shared_library(tmp_path / "external/libextra.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(external_library.parent))
    library = create_shared_library(tmp_path / "libsample.so", needs=[external_library])
    members = [
        WheelMember("sample/__init__.py", b"import ctypes; ctypes.CDLL(__path__[0] + '/libsample.so')"),
        WheelMember("sample/libsample.so", library.read_bytes()),
        WheelMember("sample-1.dist-info/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\n"),
    ]
    wheel = tmp_path / "sample-1-py3-none-any.whl"
    write_wheel(wheel, members)
    pending_wheel = wheel.replace(write_file(tmp_path / f"dist/.{wheel.name}"))
    python = inspect_python(sys.executable, "test", os.environ)
    with pytest.raises(ForgeError) as error:
        verify_wheel(pending_wheel, python, "sample", tmp_path / "checkout")
    assert error.value.findings[-1].kind == "wheel-broken"
    assert "libextra.so" in str(error.value.findings)
    assert list(pending_wheel.parent.iterdir()) == []

"""These digests are part of compiler cache keys and directory names, so their values must never change."""

from torchforge.discovery.lockfile import LockedPackage, Toolchain
from torchforge.presets.launcher import compute_preset_digest
from torchforge.provision.store import get_prefix


def test_preset_digest_is_stable():
    assert compute_preset_digest([{"b": None, "a": "caf\u00e9"}, True]) == "4b77e7673504"


def test_toolchain_directory_name_is_stable():
    packages = tuple(LockedPackage(name, "1", "0", "linux-64", f"{name}.conda", 1, name * 64) for name in "ba")
    assert get_prefix("cu121", Toolchain(("cuda",), packages)).name == "cu121-fa0dafbf"

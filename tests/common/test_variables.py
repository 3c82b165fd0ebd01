import re

from support import REPOSITORY

from torchforge.common.variables import load_variable_tables

SOURCE_SUFFIXES = (".py", ".cmake", ".toml", ".sh")


def list_used_names():
    """Return the `FORGE_*` names in forge's source, without the macros and enumerators of its C++ files."""
    names = set()
    cxx_names = set()
    for directory in ("torchforge", "cmake", "presets"):
        for path in (REPOSITORY / directory).rglob("*.*"):
            if path.suffix in (".h", ".cpp"):
                cxx_names.update(re.findall(r"\bFORGE_\w+", path.read_text()))
            elif path.suffix in SOURCE_SUFFIXES and path != REPOSITORY / "torchforge/common/variables.toml":
                names.update(re.findall(r"\bFORGE_[A-Z][A-Z0-9_]*", path.read_text()))
    return names, cxx_names


def test_every_variable_is_declared_exactly_once():
    declared = [name for table in load_variable_tables().values() for name in table]
    used, cxx_names = list_used_names()
    assert sorted(declared) == sorted(used - cxx_names.difference(declared))

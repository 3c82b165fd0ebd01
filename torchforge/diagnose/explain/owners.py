"""Determine which component owns a file, a symbol or a header, from the tables in `owners.toml`."""

import posixpath
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

Facts = dict[str, str]
"""Values extracted from an excerpt, by the names in `facts.FACT_NAMES`."""

_LIBRARY_DIRECTORY = re.compile(
    r"(?:third_party|confu-deps|-packages)/(?!(?:py|lib)torch/)([^/]+)|\b(sleef|nccl|qnnpack)/"
)
_OWNER_TITLES = {
    "project": "the project",
    "pytorch": "PyTorch",
    "torch": "the installed PyTorch",
    "toolkit": "the CUDA toolkit",
    "rocm": "ROCm",
    "compiler": "the compiler",
    "python": "Python",
}
# The Itanium ABI's prefix: a special name (vtable, typeinfo, guard), `N` for a nested name, and an `std` abbreviation.
_MANGLED_PREFIX = re.compile(r"_Z(?:T[VIS]|GV)?(?P<nested>N)?K?(?P<std>S[tsabiod])?")
_IDENTIFIER_LENGTH = re.compile(r"[1-9]\d{0,2}")


@dataclass(frozen=True)
class Owner:
    kind: str = ""
    """A key in `owners.toml`, `project`, or empty if the owner is unknown."""
    library: str = ""
    """The name of the bundled library or Python package."""
    switch: str = ""
    """The CMake option that builds PyTorch without `library`."""

    @property
    def title(self) -> str:
        return self.library or _OWNER_TITLES.get(self.kind, "an installed library")


def get_file_owner(path: str) -> Owner:
    path = posixpath.normpath(path.replace("\\", "/"))
    patterns = _load_tables()["files"]
    kind = next((kind for kind, pattern in patterns.items() if re.search(pattern, path, re.IGNORECASE)), "project")
    if kind not in ("bundled", "package"):
        return Owner(kind)
    match = _LIBRARY_DIRECTORY.search(path)
    if match is None:
        return Owner(kind)
    directory_name = match[1] or match[2]
    if kind == "bundled":
        for library, table in _load_tables()["libraries"].items():
            if directory_name.lower() in table["directories"]:
                return Owner(kind, library, table.get("switch", ""))
    return Owner(kind, directory_name.removesuffix(".py"))


def get_symbol_provider(name: str) -> Owner:
    """Return the component that should declare or define the C or C++ identifier `name`."""
    return _find_provider(name, "names")


def get_header_provider(include_name: str) -> Owner:
    """Return the component that should provide the header in `#include <include_name>`."""
    return _find_provider(include_name, "headers")


def find_bundled_library(path: str) -> str:
    """Return the bundled library that the library file `path` is named after, such as ONNX for `libonnx_proto.so`."""
    stem = re.match(r"lib([a-z\d]+)", posixpath.basename(path).lower())
    if not stem:
        return ""
    libraries = _load_tables()["libraries"]
    return next((library for library, table in libraries.items() if stem[1] in table["directories"]), "")


def demangle_qualified_name(symbol: str) -> str:
    """Return the leading `namespace::name` of a mangled `symbol`, which identifies its owner, or else `symbol`."""
    prefix = _MANGLED_PREFIX.match(symbol)
    if prefix is None:
        return symbol
    identifiers = []
    offset = prefix.end()
    while length := _IDENTIFIER_LENGTH.match(symbol, offset):
        offset = length.end() + int(length[0])
        if offset > len(symbol):
            break
        identifiers.append(symbol[length.end() : offset])
        if not prefix["nested"]:
            break
    if not identifiers:
        return symbol
    if prefix["std"]:
        identifiers.insert(0, "std")
    return "::".join(identifiers)


def get_file_facts(file: str) -> Facts:
    if not file:
        return {}
    owner = get_file_owner(file)
    return {
        "file": posixpath.normpath(file),
        "filename": re.split(r"[/\\]", file)[-1],
        "owner": owner.kind,
        "owner_title": owner.title,
        "library": owner.library,
        "switch": owner.switch,
    }


def add_missing_name(facts: Facts, name: str, provider: Owner) -> Facts:
    """Return `facts` with the missing `name` and its `provider`. The failing file's switch takes precedence."""
    switch = facts.get("switch") or provider.switch
    return facts | {"name": name, "provider": provider.kind, "dependency": provider.library, "switch": switch}


def _find_provider(name: str, key: Literal["names", "headers"]) -> Owner:
    for library, table in _load_tables()["libraries"].items():
        if key in table and re.match(table[key], name):
            return Owner("bundled", library, table.get("switch", ""))
    for kind, pattern in _load_tables()[key].items():
        if re.match(pattern, name):
            return Owner(kind)
    return Owner()


@cache
def _load_tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("owners.toml").read_text(encoding="utf-8"))

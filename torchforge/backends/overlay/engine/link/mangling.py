"""Parses the few parts of Itanium C++ ABI symbol names that the link stage needs."""

from __future__ import annotations

import re
from typing import NamedTuple

# `_Z`, then `TH` or `TW` for a thread-local's helper, then `N` and qualifiers for a nested name.
_MANGLED_PREFIX = re.compile(r"_Z(?:T[HW])?(?:N[rVK]*[RO]?)?")
# `B` for an ABI tag, `L` for internal linkage, then the length of the identifier that follows.
_COMPONENT_PREFIX = re.compile(r"(?P<abi_tag>B?)L?(?P<length>[1-9][0-9]{0,3})")
# Reserved C names; the namespaces std, __gnu_cxx and __cxxabiv1; and the operators new and delete.
_RUNTIME_SYMBOL = re.compile(
    r"_[_A-Y]|_Z(?:T[A-Z]|G[VR])?Z?(?:N[rVK]*)?(?:S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z[nd][wal]"
)
# The lookahead also finds a length that follows the last digit of an identifier, as in `3c106Device`.
_IDENTIFIER_LENGTH = re.compile(r"(?=([1-9][0-9]{0,2})[A-Za-z_])")
GUARD_PREFIX = "_ZGV"
_LIBC_NONSHARED_SYMBOLS = ("atexit", "stat", "fstat", "lstat", "pthread_atfork")
_CONSTRUCTOR_OR_DESTRUCTOR = re.compile(r"[CD][012]E")


class QualifiedName(NamedTuple):
    components: tuple[str, ...]
    """The namespaces, classes and identifier, up to the first template argument list."""
    is_template: bool


def parse_symbol(symbol: str) -> QualifiedName:
    prefix = _MANGLED_PREFIX.match(symbol)
    if not prefix:
        return QualifiedName((symbol,), is_template=False)
    is_nested = "N" in prefix[0]
    components = []
    offset = prefix.end()
    while match := _COMPONENT_PREFIX.match(symbol, offset):
        offset = match.end() + int(match["length"])
        if not match["abi_tag"]:
            components.append(symbol[match.end() : offset])
        if not is_nested and not symbol.startswith("B", offset):
            break
    return QualifiedName(tuple(components), is_template=symbol.startswith("I", offset))


def demangle_symbol(symbol: str) -> str:
    """Return the qualified name without parameters or template arguments, or `symbol` if it cannot be parsed."""
    return "::".join(parse_symbol(symbol).components) or symbol


def get_identifier(symbol: str) -> str:
    """Return the unqualified name, or `symbol` if it cannot be parsed."""
    components = parse_symbol(symbol).components or (symbol,)
    return components[-1]


def find_identifiers(symbol: str) -> set[str]:
    """Return the identifiers in all parts of `symbol`, including its parameter types and template arguments.

    A number that is no length, such as an array's size, can add a spurious identifier but never hides one.
    """
    if not symbol.startswith("_Z"):
        return {symbol}
    return {symbol[match.end(1) : match.end(1) + int(match[1])] for match in _IDENTIFIER_LENGTH.finditer(symbol)}


def get_guard_symbol(variable: str) -> str:
    """Return the symbol of the flag that records the dynamic initialization of `variable`."""
    if variable.startswith("_Z"):
        return GUARD_PREFIX + variable.removeprefix("_Z")
    return f"{GUARD_PREFIX}{len(variable)}{variable}"


def is_runtime_symbol(symbol: str) -> bool:
    """Return whether `symbol` is reserved for the C or C++ runtime, of which a wheel may contain a hidden copy."""
    return bool(_RUNTIME_SYMBOL.match(symbol)) or symbol in _LIBC_NONSHARED_SYMBOLS


def is_function_symbol(symbol: str) -> bool:
    """Return whether `symbol` is the mangled name of a function, which ends with its parameters."""
    if not symbol.startswith("_Z") or symbol.startswith(("_ZT", "_ZG", "_ZZ")):
        return False
    identifier = get_identifier(symbol)
    return symbol.partition(f"{len(identifier)}{identifier}")[2] not in ("", "E", "B5cxx11", "B5cxx11E")


def is_vtable_or_rtti(symbol: str) -> bool:
    return symbol.startswith("_ZT")


def is_constructor_or_destructor(symbol: str) -> bool:
    return bool(_CONSTRUCTOR_OR_DESTRUCTOR.search(symbol))

"""Demangle kernel symbols, and shorten the names to fit on a line."""

import re
from collections.abc import Collection
from pathlib import Path

from torchforge.runtime.files import write_atomically
from torchforge.tools.process import run_captured

MANGLED_SYMBOL = re.compile(r"\b_Z\w+")
_SUBSTITUTIONS = (
    # The namespaces that nvcc generates contain a hash of the file's path.
    (r"\(anonymous namespace\)::|\b_INTERNAL_\w+::|\[abi:\w+\]", ""),
    # The lambdas of an AT_DISPATCH macro add no information to the element type.
    (r"(::)?\{lambda\(\)#\d+\}::operator\(\)\(\)( const)?", ""),
    (r"\{lambda(\([^{}]*\))#\d+\}", r"lambda\1"),
    (r"::operator\(\)", "::call"),
    (r"\b(at|native|c10|std|detail|memory|cuda|vec|impl|__cxx11|DEFAULT|AVX2|AVX512)::", ""),
    (r"\b(\d+)u?l*\b", r"\1"),
    (r" (?=>)| const\b|&", ""),
    # Every elementwise kernel has these template arguments, so they do not distinguish kernels.
    (r", (array|Array)<char\*, \d+>|, TrivialOffsetCalculator<[^<>]*>", ""),
)
_NESTING_CHANGE = {"<": 1, "(": 1, ">": -1, ")": -1}
_PARENTHESIS_CHANGE = {"(": 1, ")": -1}


def demangle_symbols(symbols: Collection[str], demangler: str, work_directory: Path) -> dict[str, str]:
    """Return the short name of each of `symbols`. They stay mangled if the program `demangler` fails."""
    if not symbols:
        return {}
    # The symbols can exceed the length limit of a command line.
    response_file = work_directory / "symbols.txt"
    write_atomically(response_file, "".join(f"{symbol}\n" for symbol in symbols))
    result = run_captured([demangler, "--no-recurse-limit", f"@{response_file}"])
    names = result.stdout.splitlines()
    if not result.ok or len(names) != len(symbols):
        names = list(symbols)
    return {symbol: shorten_name(name) for symbol, name in zip(symbols, names, strict=True)}


def shorten_name(name: str) -> str:
    """Remove common namespaces, the return type and parameter lists from the demangled `name`."""
    name, _, clone_suffixes = name.partition(" [clone ")
    for pattern, replacement in _SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    short_name = _remove_return_type_and_parameters(name) or name
    return short_name + clone_suffixes.replace(" [clone ", "").replace("]", "")


def _remove_return_type_and_parameters(name: str) -> str:
    result = ""
    nesting_depth = 0
    parameter_list_depth = 0
    for character in name:
        if parameter_list_depth or (character == "(" and _ends_with_function_name(result)):
            parameter_list_depth += _PARENTHESIS_CHANGE.get(character, 0)
        elif character == " " and nesting_depth == 0 and not result.endswith("operator"):
            # Everything before a space at the top level is the return type.
            result = ""
        else:
            result += character
            nesting_depth += _NESTING_CHANGE.get(character, 0)
    return result


def _ends_with_function_name(text: str) -> bool:
    """Return whether a parameter list after `text` can be removed. That of a lambda stays: it shows the dtype."""
    return not text.endswith("lambda") and re.fullmatch(r"[\w>]", text[-1:]) is not None

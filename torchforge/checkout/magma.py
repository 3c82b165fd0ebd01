"""Determines whether a CUDA build of a tree calls MAGMA.

Current trees keep MAGMA's CMake option for ROCm. Their calls are compiled only for ROCm or for an old cuSOLVER, so the
preprocessor conditions around those calls are evaluated.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.versions import Version
from torchforge.runtime.conditions import UNKNOWN, evaluate_condition

SOURCE_PATTERNS = ("aten/src/ATen/native/cuda/linalg/*", "aten/src/ATen/native/cuda/BatchLinearAlgebra.*")
# MAGMA's numerical routines start with the letter of their precision, unlike magma_init and magma_queue_create.
ROUTINE_CALL = re.compile(r"\bmagma(?:blas)?_(?!strerror)[sdcz][a-z0-9_]+\s*\(")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_CONDITIONAL = re.compile(r"\s*#\s*(if|ifdef|ifndef|elif|else|endif)\b(.*)")
_MACRO_USE = re.compile(r"\bdefined\s*\(\s*(\w+)\s*\)|\bdefined\s+(\w+)|\b([A-Za-z_]\w*)(?:\s*\([^()]*\))?")


@dataclass(frozen=True)
class MagmaUsage:
    call_conditions: frozenset[str] = frozenset({UNKNOWN})
    """The preprocessor condition under which each call is compiled. The default is for a tree without the sources."""
    max_version: Version = ()
    """The last series that the sources accept; empty for no limit."""

    def is_called(self, cusolver_version: Version) -> bool:
        """Return False only if no call is compiled for CUDA with `cusolver_version`, which is () if unknown."""
        macros: dict[str, int | None] = {"USE_ROCM": None}
        if len(cusolver_version) == 3:
            major, minor, patch = cusolver_version
            macros["CUSOLVER_VERSION"] = major * 1000 + minor * 100 + patch
        conditions = (_substitute_macros(condition, macros) for condition in self.call_conditions)
        return any(evaluate_condition(condition) is not False for condition in conditions)


def read_magma_usage(root: Path) -> MagmaUsage:
    sources = [read_text_if_readable(file) for pattern in SOURCE_PATTERNS for file in glob_sorted(root, pattern)]
    if not sources:
        return MagmaUsage()
    conditions: set[str] = set()
    for source in filter(ROUTINE_CALL.search, sources):
        conditions |= find_call_conditions(source)
    # Some releases pack MAGMA's version into a number, and reject a minor version that overflows its single digit.
    if any(re.search(r"MAGMA_VERSION_MINOR >= 10\b", source) for source in sources):
        return MagmaUsage(frozenset(conditions), max_version=(2, 9))
    return MagmaUsage(frozenset(conditions))


def find_call_conditions(source: str) -> set[str]:
    """Return, for each MAGMA call in the C++ text `source`, the conjunction of the conditions that enclose it."""
    conditions = set()
    # For each open #if: the negated conditions of its earlier branches, then the condition of the current branch.
    stack: list[list[str]] = []
    for line in _COMMENT_OR_STRING.sub(" ", source.replace("\\\n", "")).splitlines():
        match = _CONDITIONAL.match(line)
        if not match:
            if ROUTINE_CALL.search(line):
                conditions.add(" && ".join(term for terms in stack for term in terms) or "1")
            continue
        directive = match[1]
        operand = match[2].strip()
        if directive == "if":
            stack.append([f"({operand})"])
        elif directive == "ifdef":
            stack.append([f"(defined {operand})"])
        elif directive == "ifndef":
            stack.append([f"(!defined {operand})"])
        elif stack and directive == "endif":
            stack.pop()
        elif stack:
            stack[-1][-1] = f"!{stack[-1][-1]}"
            stack[-1].append(f"({operand})" if directive == "elif" else "(1)")
    return conditions


def _substitute_macros(condition: str, macros: dict[str, int | None]) -> str:
    """Replace each macro use in `condition`. A None in `macros` is undefined, and an absent name becomes UNKNOWN."""

    def get_replacement(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        if name not in macros:
            return UNKNOWN
        if match[3]:
            return str(macros[name] or 0)
        is_defined = macros[name] is not None
        return str(int(is_defined))

    return _MACRO_USE.sub(get_replacement, condition)

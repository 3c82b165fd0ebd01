"""Finds the object in a library of the wheel that a new object replaces."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.compile_plan import CompilePlan, CompileUnit
from torchforge.backends.overlay.engine.link.library import WheelLibrary
from torchforge.backends.overlay.engine.link.mangling import is_runtime_symbol, parse_symbol
from torchforge.backends.overlay.engine.link.object_file import ObjectFile
from torchforge.runtime import elf

_STRONG_SYMBOL_SCORE = 100
_MIN_SCORE_RATIO = 3
"""The best candidate must score more than this multiple of the second best."""
_FUNCTION_STATIC_PREFIXES = ("_ZZ", "_ZGV")
"""The mangled names of a function's static variables and of their guard variables start with these."""


class MatchFailure(Enum):
    WRONG_LIBRARY = auto()
    """The library has only objects of other sources with the same file name."""
    AMBIGUOUS = auto()


def match_wheel_object(
    plan: CompilePlan, unit: CompileUnit, new_object: ObjectFile, base_object: ObjectFile | None
) -> list[elf.Symbol] | MatchFailure:
    """Return the local symbols of the wheel's object for `unit`.

    An STT_FILE symbol has a file name but no directory. Where several sources have that name, the candidates are
    compared with the symbols of `new_object` and `base_object`, which are `unit` after and before the edits.
    """
    library = plan.context.libraries[unit.library]
    candidates = [
        library.file.read_symbols(*bounds) for bounds in library.object_ranges.get(unit.wheel_object_name, ())
    ]
    if len(candidates) == 1 and _count_same_name_sources(plan, unit) <= 1:
        return candidates[0]
    compiled_objects = [new_object, base_object] if base_object else [new_object]
    # A definition that the edits added is not in the wheel, so its absence says nothing about the library.
    strong_names = set((base_object or new_object).strong_definitions)
    if strong_names and not any(library.find_symbol(name) for name in strong_names):
        return MatchFailure.WRONG_LIBRARY
    scores = _score_candidates(candidates, compiled_objects, strong_names)
    best_score, second_score, *_ = sorted([0, 0, *scores], reverse=True)
    # A source without strong definitions needs more evidence than a single local symbol.
    min_score = 1 if strong_names else 2
    if best_score >= min_score and best_score > _MIN_SCORE_RATIO * second_score:
        return candidates[scores.index(best_score)]
    return MatchFailure.AMBIGUOUS


def has_initializer_state(library: WheelLibrary, old_symbols: list[elf.Symbol], imported_identifiers: set[str]) -> bool:
    """Return whether the initializer of the object with `old_symbols` may set a variable that a slice does not import.

    Such a variable is in `.bss`. A function's static variables do not count, because its first call initializes them.
    """
    for symbol in old_symbols:
        if symbol.kind != elf.STT_OBJECT or symbol.name.startswith(_FUNCTION_STATIC_PREFIXES):
            continue
        if not library.file.is_zero_initialized(symbol) or is_runtime_symbol(symbol.name):
            continue
        if imported_identifiers.isdisjoint(parse_symbol(symbol.name).components[-1:]):
            return True
    return False


def _count_same_name_sources(plan: CompilePlan, unit: CompileUnit) -> int:
    """Count the sources whose object could have the same name in the same library as that of `unit`."""
    suffix = f"/{posixpath.basename(unit.path)}"
    return sum(
        path.endswith(suffix)
        and bool(torch_layout.KERNEL_SOURCE.match(path)) == bool(unit.variant)
        and unit.library in plan.analysis.library_selector.get_candidate_libraries(path)
        for path in (*plan.context.baseline.sources, *plan.context.tree.generated_files)
    )


def _score_candidates(
    candidates: list[list[elf.Symbol]], compiled_objects: Sequence[ObjectFile], strong_names: set[str]
) -> list[int]:
    """Score each candidate by the symbols that only it has in common with `compiled_objects`."""
    compiled_names: set[str] = set()
    for object_file in compiled_objects:
        compiled_names.update(_remove_clone_suffix(symbol) for symbol in object_file.symbols if _is_distinctive(symbol))
    common_names = [compiled_names.intersection(map(_remove_clone_suffix, symbols)) for symbols in candidates]
    candidate_counts = Counter(name for names in common_names for name in names)
    scores = []
    for names in common_names:
        unique_names = {name for name in names if candidate_counts[name] == 1}
        # Any object may have a copy of a header's static function, but only one has a part of a strong definition.
        scores.append(_STRONG_SYMBOL_SCORE * len(unique_names & strong_names) + len(unique_names - strong_names))
    return scores


def _remove_clone_suffix(symbol: elf.Symbol) -> str:
    """Return the name without the `.cold`, `.isra.0` or similar suffix of a function's part or clone."""
    return symbol.name.partition(".")[0]


def _is_distinctive(symbol: elf.Symbol) -> bool:
    return (
        symbol.is_defined
        and symbol.kind in (elf.STT_FUNC, elf.STT_OBJECT)
        and not symbol.name.startswith(".")
        and not is_runtime_symbol(symbol.name)
    )

"""Selects the targets that a cold build runs first, so that a systematic failure appears in its first minutes."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.runtime.incremental.manifest import Edge
from torchforge.tools.ninja import COMPILE_TARGET
from torchforge.tools.ninja_order import sort_edges_topologically

# A build with fewer objects finishes before the order matters.
_MIN_OBJECT_COUNT = 200
# An edge that depends on a larger fraction of all objects, as through libtorch_cpu.so, cannot run early.
_MAX_PREREQUISITE_FRACTION = 0.25
# A smaller group has per-file flags, and is not a variant of its target such as AVX2.
_MIN_GROUP_SIZE = 10


class _CompileGroupKey(NamedTuple):
    rule: str
    """CMake generates one compile rule for each target and language."""
    flags: str


class _ObjectFile(NamedTuple):
    source_size: float
    path: str


def get_priority_targets(build_dir: Path, refresh_build_graph: Callable[[], None]) -> list[str]:
    """Return the sample targets of the refreshed graph in `build_dir`. A small build has none and is not refreshed."""
    if not select_sample_targets(build_dir):
        return []
    # A source may have been deleted since the graph was generated, and its object would be an invalid target.
    refresh_build_graph()
    return select_sample_targets(build_dir)


def select_sample_targets(build_dir: Path) -> list[str]:
    """Return one output of each code generator, and one object for each CMake target, language and set of flags."""
    edges = sort_edges_topologically(build_dir, COMPILE_TARGET)
    object_count = sum(map(_is_compile_edge, edges))
    if object_count < _MIN_OBJECT_COUNT:
        return []
    generator_outputs: list[str] = []
    groups: dict[_CompileGroupKey, list[_ObjectFile]] = {}
    for edge in _filter_early_edges(edges, object_count * _MAX_PREREQUISITE_FRACTION):
        output = edge.outputs[0]
        if _is_compile_edge(edge):
            key = _CompileGroupKey(edge.rule, edge.get_variable("FLAGS"))
            groups.setdefault(key, []).append(_ObjectFile(_get_source_size(build_dir / edge.inputs[0]), output))
        # CMake gives a source that is only marked GENERATED an edge without a command.
        elif edge.rule == "CUSTOM_COMMAND" and edge.get_variable("COMMAND") and not output.startswith("forge/"):
            generator_outputs.append(output)
    return generator_outputs + _select_sample_objects(groups)


def _filter_early_edges(edges: Sequence[Edge], max_compile_count: float) -> Iterator[Edge]:
    """Yield the `edges` that need at most `max_compile_count` compiles. `edges` is in topological order."""
    # By output, the compile edges that it transitively depends on, as a bit set over the indexes of `edges`.
    compile_masks: dict[str, int] = {}
    for index, edge in enumerate(edges):
        compile_mask = 0
        if _is_compile_edge(edge):
            compile_mask = 1 << index
        for prerequisite in (*edge.inputs, *edge.order_only_inputs):
            compile_mask |= compile_masks.get(prerequisite, 0)
        compile_masks |= dict.fromkeys(edge.outputs, compile_mask)
        if compile_mask.bit_count() <= max_compile_count:
            yield edge


def _select_sample_objects(groups: Mapping[_CompileGroupKey, list[_ObjectFile]]) -> list[str]:
    """Return one object from the largest group of each rule, and from every other group of `_MIN_GROUP_SIZE`."""
    largest_key_by_rule = {key.rule: key for key in sorted(groups, key=lambda key: len(groups[key]))}
    object_paths = []
    for key, objects in groups.items():
        if len(objects) >= _MIN_GROUP_SIZE or key == largest_key_by_rule[key.rule]:
            # The smallest sources are often empty on this platform, and the largest take minutes.
            object_paths.append(sorted(objects)[len(objects) // 3].path)
    return object_paths


def _is_compile_edge(edge: Edge) -> bool:
    return "_COMPILER_" in edge.rule


def _get_source_size(source: Path) -> float:
    """Return the size in bytes, or infinity for a source that is not generated yet, because those are mostly large."""
    if not os.path.exists(source):
        return math.inf
    return os.path.getsize(source)

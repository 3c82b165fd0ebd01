"""Orders the part of a build graph that one target depends on."""

from pathlib import Path

from torchforge.runtime.incremental.manifest import Edge, read_edges


def sort_edges_topologically(build_dir: Path, target: str) -> list[Edge]:
    """Return the edges that `target` needs, each after its dependencies. Paths in `build_dir` are relative to it."""
    edges = read_edges(str(build_dir), lambda name: name.removeprefix(f"{build_dir}/"))
    producers = {output: edge for edge in edges for output in edge.outputs}
    if target not in producers:
        return []
    ordered: list[Edge] = []
    visited: set[Edge] = set()
    stack = [(producers[target], False)]
    while stack:
        edge, is_expanded = stack.pop()
        if is_expanded:
            ordered.append(edge)
        elif edge not in visited:
            visited.add(edge)
            stack.append((edge, True))
            stack += [(producers[name], False) for name in (*edge.inputs, *edge.order_only_inputs) if name in producers]
    return ordered

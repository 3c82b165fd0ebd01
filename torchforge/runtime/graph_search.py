"""Reachability in a directed graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def find_reachable(roots: Iterable[Node], get_successors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return `roots` and the nodes that `get_successors` leads to from them."""
    reached = set(roots)
    pending = list(reached)
    while pending:
        new_nodes = set(get_successors(pending.pop())) - reached
        reached |= new_nodes
        pending += new_nodes
    return reached


def compute_closure(edges: Mapping[Node, Iterable[Node]], roots: Iterable[Node]) -> set[Node]:
    """As `find_reachable`, where `edges` has the successors of the nodes that have any."""
    return find_reachable(roots, lambda node: edges.get(node, ()))

"""A parser for the `build` statements of `build.ninja`, which ninja calls the manifest."""

from __future__ import annotations

import os

from torchforge.runtime.files import write_if_changed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

# Escape sequences are replaced with control characters while a statement is split at spaces and colons.
_ESCAPE_PLACEHOLDERS = (("$$", "\1"), ("$ ", "\2"), ("$:", "\3"), ("${cmake_ninja_workdir}", ""))
_PLACEHOLDER_VALUES = str.maketrans("\1\2\3", "$ :")


class Edge:
    """One `build` statement. `inputs` includes the implicit inputs, and `outputs` the implicit outputs."""

    def __init__(self, statement: str, resolve_path: Callable[[str], str]) -> None:
        outputs, _, rule_and_inputs = _mask_escapes(statement).partition(":")
        self.rule, _, all_inputs = rule_and_inputs.strip().partition(" ")
        inputs, _, order_only_inputs = all_inputs.partition("||")
        self.outputs = _parse_paths(outputs, resolve_path)
        self.inputs = _parse_paths(inputs, resolve_path)
        self.order_only_inputs = _parse_paths(order_only_inputs, resolve_path)
        """They are built first, but a change to one does not rerun this edge."""
        self._variables: dict[str, str] = {}

    def get_variable(self, name: str) -> str:
        """Return the unescaped value of this edge's variable `name`, or "" if it has none."""
        return _mask_escapes(self._variables.get(name, "")).translate(_PLACEHOLDER_VALUES)


def read_edges(build_dir: str, resolve_path: Callable[[str], str] | None = None) -> Iterator[Edge]:
    """Yield the edges of `build_dir` one at a time, because PyTorch's graph is large.

    `resolve_path` is applied to each path. By default it makes the path absolute.
    """
    resolve_path = resolve_path or create_path_resolver(build_dir)
    edge = None
    with open(f"{build_dir}/build.ninja", encoding="utf-8", errors="surrogateescape") as manifest:
        for line in manifest:
            if edge and line.startswith(" "):
                name, _, value = line.strip().partition(" = ")
                edge._variables[name] = value
                continue
            if edge:
                yield edge
            edge = None
            if line.startswith("build "):
                edge = Edge(line.removeprefix("build ").rstrip("\n"), resolve_path)
    if edge:
        yield edge


def create_path_resolver(build_dir: str) -> Callable[[str], str]:
    """Return a function that converts a path in ninja's files to a normalized, absolute path."""
    real_build_dir = os.path.realpath(build_dir)
    resolved_paths = {"": ""}

    def resolve_path(path: str) -> str:
        if path not in resolved_paths:
            # If `build_dir` is a symlink, ".." is the parent of its target.
            base_directory = real_build_dir if path.startswith("../") else build_dir
            resolved_paths[path] = os.path.normpath(os.path.join(base_directory, path))
        return resolved_paths[path]

    return resolve_path


def write_manifest_alias(build_dir: str, missing_inputs: Iterable[str] = ()) -> str:
    """Write a manifest that includes `build.ninja`, and return its path for `ninja -f`.

    No rule produces the alias, so ninja does not regenerate the graph first. `missing_inputs` are declared phony, so
    that ninja accepts their absence.
    """
    lines = ["include build.ninja", *(f"build {_escape_path(path)}: phony" for path in missing_inputs)]
    alias_path = f"{build_dir}/forge/graph.ninja"
    write_if_changed(alias_path, "\n".join(lines) + "\n")
    return alias_path


def _parse_paths(masked_text: str, resolve_path: Callable[[str], str]) -> list[str]:
    tokens = masked_text.split(" ")
    return [resolve_path(token.translate(_PLACEHOLDER_VALUES)) for token in tokens if token not in ("", "|", "|@")]


def _escape_path(path: str) -> str:
    return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _mask_escapes(text: str) -> str:
    if "$" in text:
        for escape, placeholder in _ESCAPE_PLACEHOLDERS:
            text = text.replace(escape, placeholder)
    return text

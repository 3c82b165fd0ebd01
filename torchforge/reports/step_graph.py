"""Reads the dependencies between the steps of `build.ninja`, in time and memory linear in its size."""

from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.runtime.incremental.manifest import read_edges


class StepGraph:
    """Identifies a step by its index in the manifest, and a file by the hash of its path."""

    def __init__(self, build_dir: Path) -> None:
        self._build_prefix = f"{build_dir}/"
        self._producers_by_file: dict[int, int] = {}
        self._inputs_by_step: list[array[int]] = []
        for step, edge in enumerate(read_edges(str(build_dir), resolve_path=str)):
            self._producers_by_file.update(dict.fromkeys(map(self._hash_path, edge.outputs), step))
            self._inputs_by_step.append(array("q", map(self._hash_path, (*edge.inputs, *edge.order_only_inputs))))

    def find_critical_path(self, seconds_by_output: Mapping[str, float]) -> list[str]:
        """Return the outputs of `seconds_by_output` on the longest dependency chain, in build order.

        All other steps take no time, but still link the chain.
        """
        outputs_by_step = {}
        for output in seconds_by_output:
            producer = self._producers_by_file.get(self._hash_path(output))
            if producer is not None:
                outputs_by_step[producer] = output

        finish_times: dict[int, float] = {}
        slowest_dependencies: dict[int, int | None] = {}
        for step in self._iterate_in_dependency_order(list(outputs_by_step)):
            dependencies = [dependency for dependency in self._iterate_dependencies(step) if dependency in finish_times]
            slowest_dependencies[step] = max(dependencies, key=finish_times.__getitem__, default=None)
            finish_times[step] = max((finish_times[dependency] for dependency in dependencies), default=0)
            if step in outputs_by_step:
                finish_times[step] += seconds_by_output[outputs_by_step[step]]

        path = []
        current_step = max(outputs_by_step, key=finish_times.__getitem__, default=None)
        while current_step is not None:
            if current_step in outputs_by_step:
                path.append(outputs_by_step[current_step])
            current_step = slowest_dependencies[current_step]
        path.reverse()
        return path

    def _iterate_in_dependency_order(self, steps: list[int]) -> Iterator[int]:
        """Yield `steps` and their transitive dependencies once each, every step after its dependencies.

        The depth-first search is iterative, because a chain can be longer than Python's recursion limit.
        """
        expanded_steps: set[int] = set()
        finished_steps: set[int] = set()
        stack = list(steps)
        while stack:
            step = stack[-1]
            if step not in expanded_steps:
                expanded_steps.add(step)
                stack += [
                    dependency for dependency in self._iterate_dependencies(step) if dependency not in expanded_steps
                ]
                continue
            stack.pop()
            if step not in finished_steps:
                finished_steps.add(step)
                yield step

    def _iterate_dependencies(self, step: int) -> Iterator[int]:
        return (self._producers_by_file[file] for file in self._inputs_by_step[step] if file in self._producers_by_file)

    def _hash_path(self, path: str) -> int:
        # Storing the paths themselves would take more memory than the rest of the graph.
        return hash(path.removeprefix(self._build_prefix))

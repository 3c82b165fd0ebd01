"""ninja's two logs: `.ninja_log` lists the finished steps, and `.ninja_deps` the inputs that each step discovered."""

from __future__ import annotations

import os
import zlib

from torchforge.runtime.files import read_bytes_or_empty, read_text_or_empty
from torchforge.runtime.incremental.manifest import create_path_resolver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

INVALID_COMMAND_HASH = "0"
"""A log entry with this command hash makes ninja rerun the step, so no file has to be removed or touched."""
_LOG_FIELD_COUNT = 5
_CLOCK_TOLERANCE_MS = 20
_NS_PER_MS = 10**6

_DEPS_MAGIC = b"# ninjadeps\n"
_DEPS_VERSION = 4
_DEPS_HEADER_BYTES = len(_DEPS_MAGIC) + 4
_DEPS_RECORD_FLAG = 2**31


class UnsupportedDepsLogError(OSError):
    """`.ninja_deps` has an unknown version. It derives from OSError so that it is reported without a traceback."""


class BuildLogEntry:
    """One line of `.ninja_log`, as ninja 1.12 and later write it.

    Its tab-separated fields are the start and the end in milliseconds since ninja started, a timestamp in nanoseconds,
    the output and the command hash. They are parsed on demand, because few of PyTorch's 10,000 entries are needed.
    """

    __slots__ = ("_line",)

    def __init__(self, line: str) -> None:
        self._line = line

    @property
    def output_name(self) -> str:
        """The output as ninja spells it, which is usually relative to the build directory."""
        return self._line.split("\t")[3]

    def compute_checksum(self) -> int:
        return zlib.crc32(os.fsencode(self._line))

    def get_earliest_start_time_ns(self, build_start_ns: int) -> int:
        """Return a lower bound of the step's start time, given that ninja started at or after `build_start_ns`."""
        start_ms, _, timestamp_ns = self._parse_times()
        # The timestamp of a compile is its start time, but that of a generator is the mtime of its output.
        if self.output_name.endswith(".o"):
            return timestamp_ns
        return build_start_ns + start_ms * _NS_PER_MS

    def get_latest_end_time_ns(self) -> int:
        """Return an upper bound of the step's end time."""
        start_ms, end_ms, timestamp_ns = self._parse_times()
        return timestamp_ns + (end_ms - start_ms + _CLOCK_TOLERANCE_MS) * _NS_PER_MS

    def _parse_times(self) -> list[int]:
        return [int(field) for field in self._line.split("\t")[:3]]


def read_build_log(build_dir: str) -> dict[str, BuildLogEntry]:
    """Return the last log entry of each output by its absolute path, omitting the outputs that are invalidated."""
    resolve_path = create_path_resolver(build_dir)
    last_lines = {}
    for line in read_text_or_empty(f"{build_dir}/.ninja_log").split("\n"):
        fields = line.split("\t")
        if len(fields) == _LOG_FIELD_COUNT and "".join(fields[:3]).isdigit():
            last_lines[resolve_path(fields[3])] = line
    invalid_suffix = f"\t{INVALID_COMMAND_HASH}"
    return {output: BuildLogEntry(line) for output, line in last_lines.items() if not line.endswith(invalid_suffix)}


def invalidate_log_entries(build_dir: str, outputs: Iterable[str]) -> dict[str, str]:
    """Make ninja rerun the steps of `outputs`. Map each output that had a valid entry to its name in the log."""
    log = read_build_log(build_dir)
    logged_names = {output: log[output].output_name for output in outputs if output in log}
    if logged_names:
        log_path = f"{build_dir}/.ninja_log"
        text = "".join(f"0\t0\t0\t{name}\t{INVALID_COMMAND_HASH}\n" for name in logged_names.values())
        if not read_bytes_or_empty(log_path).endswith(b"\n"):
            # ninja was killed in the middle of a line.
            text = f"\n{text}"
        with open(log_path, "ab") as file:
            file.write(os.fsencode(text))
    return logged_names


class DepsLog:
    """The content of `.ninja_deps`.

    After the header, the file is a sequence of records made of 32-bit integers. The first integer of a record is the
    size in bytes of the rest, plus `_DEPS_RECORD_FLAG` for a dependency record. The rest is:

    - for a path record, the NUL-padded path and a checksum. The path's ID is the number of earlier path records.
    - for a dependency record, the output's ID, its mtime (two integers), and the IDs of its inputs.
    """

    def __init__(self, build_dir: str) -> None:
        """Read the log of `build_dir`. Raise UnsupportedDepsLogError if its version is unknown."""
        self.paths: list[str] = []
        """The absolute path for each ID."""
        self._input_ids_by_output_id: dict[int, memoryview] = {}

        log_path = f"{build_dir}/.ninja_deps"
        data = read_bytes_or_empty(log_path)
        if len(data) < _DEPS_HEADER_BYTES or not data.startswith(_DEPS_MAGIC):
            # ninja too treats a missing or corrupt log as empty, and reruns every step that needs it.
            return
        version = int.from_bytes(data[len(_DEPS_MAGIC) : _DEPS_HEADER_BYTES], "little")
        if version != _DEPS_VERSION:
            raise UnsupportedDepsLogError(
                f"{log_path} has format version {version}, but forge reads only version {_DEPS_VERSION}. "
                "Remove that file, and build with .forge/bin/ninja or upgrade forge."
            )
        self._parse_records(data, build_dir)

    def get_input_paths(self) -> set[str]:
        """Return the paths that have no dependency record, and are therefore only inputs."""
        return {path for path_id, path in enumerate(self.paths) if path_id not in self._input_ids_by_output_id}

    def find_dependent_outputs(self, inputs: Iterable[str]) -> dict[str, str]:
        """Map each output whose step read any of `inputs` to the last one in `inputs` that it read."""
        index_by_path = {path: index for index, path in enumerate(inputs)}
        index_by_id = {path_id: index_by_path[path] for path_id, path in enumerate(self.paths) if path in index_by_path}
        requested_ids = set(index_by_id)
        if not requested_ids:
            return {}
        dependent_outputs = {}
        for output_id, input_ids in self._input_ids_by_output_id.items():
            matching_ids = requested_ids.intersection(input_ids)
            if matching_ids:
                dependent_outputs[self.paths[output_id]] = self.paths[max(matching_ids, key=index_by_id.__getitem__)]
        return dependent_outputs

    def _parse_records(self, data: bytes, build_dir: str) -> None:
        resolve_path = create_path_resolver(build_dir)
        integers = memoryview(data)[: len(data) // 4 * 4].cast("I")
        index = _DEPS_HEADER_BYTES // 4
        while index < len(integers):
            record_header = integers[index]
            start = index + 1
            end = start + record_header % _DEPS_RECORD_FLAG // 4
            if not start < end <= len(integers):
                # ninja was killed while it wrote this record, and drops it too.
                break
            if record_header >= _DEPS_RECORD_FLAG:
                self._input_ids_by_output_id[integers[start]] = integers[start + 3 : end]
            else:
                padded_path = data[4 * start : 4 * (end - 1)]
                self.paths.append(resolve_path(os.fsdecode(padded_path.rstrip(b"\0"))))
            index = end

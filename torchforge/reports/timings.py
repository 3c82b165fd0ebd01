"""Records the steps of the last build: how long each took, and whether a cache or the farm served it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from torchforge.common.units import format_count
from torchforge.runtime.files import read_text_or_empty, write_atomically, write_if_changed
from torchforge.runtime.incremental.ninja_logs import INVALID_COMMAND_HASH
from torchforge.runtime.workspace import get_records_directory

_FORMAT = 1
_NINJA_LOG_FIELD_COUNT = 5

type CacheResult = Literal["hit", "miss", ""]
"""Empty for a step that did not run through ccache."""


class TimedStep(NamedTuple):
    """One step of a build. `timings.json` stores these fields by position."""

    output: str
    start: float
    """In seconds since ninja started, as is `end`."""
    end: float
    cache_result: CacheResult
    is_remote: bool = False
    """For a cache hit, whether it came from the shared cache. Otherwise, whether the farm ran the compile."""

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def kind(self) -> str:
        if self.output.endswith(".o"):
            return "compile"
        if self.output.endswith((".so", ".a")) or self.output.startswith("bin/"):
            return "link"
        return "other"


@dataclass(frozen=True)
class BuildTimings:
    last_build: list[TimedStep]
    seconds_by_output: dict[str, float]
    """The duration of the last step that built each output without a cache hit."""


class _CacheLookup(NamedTuple):
    """One entry of ccache's statistics log."""

    source: str
    result: CacheResult
    is_remote_hit: bool


def get_ccache_log_path(build_dir: Path) -> Path:
    return get_records_directory(build_dir) / "ccache.log"


def get_farm_log_path(build_dir: Path) -> Path:
    """Return the file in which the compiler launcher lists the objects that farm workers compiled."""
    return get_records_directory(build_dir) / "farm.log"


def format_compile_summary(steps: list[TimedStep], *, include_remote: bool) -> str:
    """Return the counts of compiles and cache hits in `steps`. `include_remote` adds where they were served."""
    compiles = [step for step in steps if step.kind == "compile"]
    hits = [step for step in compiles if step.cache_result == "hit"]
    summary = f"{format_count(len(compiles), 'object')}, {len(hits)} from the cache"
    if include_remote:
        shared_hit_count = sum(step.is_remote for step in hits)
        remote_count = sum(step.is_remote for step in compiles) - shared_hit_count
        local_count = len(compiles) - len(hits) - remote_count
        summary += f" ({shared_hit_count} shared), {remote_count} remote, {local_count} local"
    return summary


def load_timings(build_dir: Path) -> BuildTimings:
    """Return the recorded timings. They are empty if the file is missing, corrupt or in another format."""
    try:
        stored = json.loads(read_text_or_empty(_get_timings_path(build_dir)))
        if stored["format"] == _FORMAT:
            return BuildTimings([TimedStep(*fields) for fields in stored["last_build"]], stored["costs"])
    except KeyError, TypeError, ValueError:
        pass
    return BuildTimings([], {})


def mark_build_start(build_dir: Path) -> None:
    """Clear the ccache and farm logs, and record the inode and size of ninja's log. Call this before ninja runs."""
    get_ccache_log_path(build_dir).unlink(missing_ok=True)
    get_farm_log_path(build_dir).unlink(missing_ok=True)
    ninja_log = build_dir / ".ninja_log"
    mark = ""
    if ninja_log.exists():
        status = ninja_log.stat()
        mark = f"{status.st_ino} {status.st_size}"
    write_atomically(_get_mark_path(build_dir), mark)


def record_build(build_dir: Path) -> list[TimedStep]:
    """Save and return the steps that ninja has run since `mark_build_start`. It must have run at least one.

    A build without a compile or link step does not replace the saved timings.
    """
    lookups_by_file_name = _read_cache_lookups(build_dir)
    farm_outputs = set(read_text_or_empty(get_farm_log_path(build_dir)).splitlines())
    steps = []
    for step in _read_steps_since_mark(build_dir):
        lookup = _find_cache_lookup(step.output, lookups_by_file_name)
        if lookup:
            step = step._replace(cache_result=lookup.result, is_remote=lookup.is_remote_hit)
        if step.output in farm_outputs:
            step = step._replace(is_remote=True)
        steps.append(step)
    if any(step.kind != "other" for step in steps):
        _save_timings(build_dir, steps)
    return steps


def _get_timings_path(build_dir: Path) -> Path:
    return get_records_directory(build_dir) / "timings.json"


def _get_mark_path(build_dir: Path) -> Path:
    return get_records_directory(build_dir) / "log-mark"


def _save_timings(build_dir: Path, steps: list[TimedStep]) -> None:
    measured_seconds = {step.output: round(step.seconds, 3) for step in steps if step.cache_result != "hit"}
    seconds_by_output = load_timings(build_dir).seconds_by_output | measured_seconds
    stored = {"format": _FORMAT, "last_build": steps, "costs": seconds_by_output}
    write_if_changed(_get_timings_path(build_dir), json.dumps(stored))


def _read_steps_since_mark(build_dir: Path) -> list[TimedStep]:
    """Return the steps that ninja has logged since `mark_build_start`, without their cache results."""
    mark_path = _get_mark_path(build_dir)
    marked_inode, _, marked_size = read_text_or_empty(mark_path).partition(" ")
    # A step with several outputs has a line for each, with the same times and command hash.
    steps_by_key: dict[tuple[str, str, str], TimedStep] = {}
    with (build_dir / ".ninja_log").open("rb") as log:
        if marked_inode in ("", str(os.fstat(log.fileno()).st_ino)):
            log.seek(int(marked_size or 0))
            min_mtime_ns = 0
        else:
            # ninja has compacted the log into a new file, so only the outputs' times identify the new lines.
            min_mtime_ns = mark_path.stat().st_mtime_ns
        for line in log:
            fields = os.fsdecode(line).rstrip("\n").split("\t")
            if len(fields) != _NINJA_LOG_FIELD_COUNT:
                continue
            start_ms, end_ms, mtime_ns, output, command_hash = fields
            if (
                int(mtime_ns) < min_mtime_ns
                or command_hash == INVALID_COMMAND_HASH
                or output.endswith("/checked.stamp")
            ):
                continue
            step = TimedStep(output, int(start_ms) / 1000, int(end_ms) / 1000, cache_result="")
            steps_by_key.setdefault((start_ms, end_ms, command_hash), step)
    return list(steps_by_key.values())


def _read_cache_lookups(build_dir: Path) -> dict[str, list[_CacheLookup]]:
    """Parse ccache's statistics log, and return its entries by the file name of their source.

    An entry is a line `# SOURCE`, followed by one line for each counter that the compile incremented.
    """
    lookups_by_file_name: dict[str, list[_CacheLookup]] = {}
    log_text = read_text_or_empty(get_ccache_log_path(build_dir))
    for entry in f"\n{log_text}".split("\n# ")[1:]:
        source, _, counters = entry.partition("\n")
        lookups = lookups_by_file_name.setdefault(os.path.basename(source), [])
        if "recache" in counters.split():
            # The launcher discarded this source's hit, because a new header shadows one of its dependencies.
            lookups[:] = [lookup for lookup in lookups if lookup.source != source]
        if "_cache_hit" in counters:
            lookups.append(_CacheLookup(source, "hit", is_remote_hit="remote_storage_hit" in counters))
        else:
            lookups.append(_CacheLookup(source, "miss", is_remote_hit=False))
    return lookups_by_file_name


def _find_cache_lookup(output: str, lookups_by_file_name: Mapping[str, list[_CacheLookup]]) -> _CacheLookup | None:
    """Return the lookup for the source of the object file `output`, or None if there is none.

    An object's path ends like its source's, which distinguishes sources that have the same file name.
    """
    if not output.endswith(".o"):
        return None
    source_like_path = output.removesuffix(".o")
    lookups = lookups_by_file_name.get(os.path.basename(source_like_path), [])
    return max(lookups, key=lambda lookup: _count_equal_components(lookup.source, source_like_path), default=None)


def _count_equal_components(first_path: str, second_path: str) -> int:
    """Return how many components of the two paths are equal when they are aligned at their ends."""
    pairs = zip(reversed(first_path.split("/")), reversed(second_path.split("/")), strict=False)
    return sum(first == second for first, second in pairs)

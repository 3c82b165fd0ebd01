"""Select the headers that are worth precompiling, from those that recent compiles with the same flags included."""

from __future__ import annotations

import time

from torchforge.runtime.disk_cache import load_entry, save_entry
from torchforge.runtime.launcher.pch.include_tree import IncludeTree, get_ctime_ns

_HISTORY_LENGTH = 40
_CACHE_KEY = "header-usage"
# A smaller header set that also serves another source is preferred if it retains this fraction of the size.
_MIN_RETAINED_FRACTION = 0.85


class HeaderUsage:
    """The headers that the current source shares with each recent compile."""

    def __init__(self, includes: IncludeTree, shared_header_sets: list[frozenset[str]]) -> None:
        self._includes = includes
        self._shared_header_sets = shared_header_sets

    def select_headers(
        self, precompiled_headers: frozenset[str], min_source_count: int, min_size: int, source_count_exponent: float
    ) -> frozenset[str]:
        """Return the headers to add to `precompiled_headers` that would have saved the recent compiles the most.

        The result is empty unless `min_source_count` compiles share headers with a weighted size of `min_size`.
        A `source_count_exponent` below 1 favors a larger header set over one that more sources share.
        """
        get_size = self._includes.get_weighted_size
        if get_size(self._includes.headers - precompiled_headers) < min_size:
            return frozenset()
        candidates = [
            headers - precompiled_headers for headers in self._shared_header_sets if precompiled_headers <= headers
        ]
        candidates.sort(key=get_size, reverse=True)

        selected_headers: frozenset[str] = frozenset()
        best_score = 0.0
        common_headers = self._includes.headers
        for source_count, candidate in enumerate(candidates, 1):
            common_headers &= candidate
            size = get_size(common_headers)
            if size < min_size:
                break
            score = size * source_count**source_count_exponent
            if source_count >= min_source_count and score > best_score:
                selected_headers = common_headers
                best_score = score

        min_reduced_size = max(min_size, _MIN_RETAINED_FRACTION * get_size(selected_headers))
        for candidate in candidates:
            if not selected_headers <= candidate and get_size(selected_headers & candidate) >= min_reduced_size:
                selected_headers &= candidate
        return selected_headers

    def select_most_similar_headers(
        self, precompiled_headers: frozenset[str], min_source_count: int, min_size: int
    ) -> frozenset[str]:
        """Return the further headers that the `min_source_count` most similar compiles share, if `min_size` is met."""
        get_size = self._includes.get_weighted_size
        candidates = [headers for headers in self._shared_header_sets if precompiled_headers <= headers]
        candidates.sort(key=get_size, reverse=True)
        if len(candidates) < min_source_count:
            return frozenset()
        headers = frozenset.intersection(*candidates[:min_source_count]) - precompiled_headers
        return headers if get_size(headers) >= min_size else frozenset()


def record_header_usage(directory: str, includes: IncludeTree) -> HeaderUsage:
    """Replace the oldest history entry in `directory` with `includes`. Return the usage by the earlier compiles."""
    change_times = {path: get_ctime_ns(path) for path in includes.headers}
    latest_change_time = max(change_times.values())
    entry_times = {f"{directory}/{index}.request": 0 for index in range(_HISTORY_LENGTH)}
    shared_header_sets = []
    for entry_path in entry_times:
        entry = load_entry(entry_path, _CACHE_KEY)
        if entry is None:
            continue
        compile_time, header_lines = entry
        entry_times[entry_path] = compile_time
        shared_headers = includes.headers.intersection(header_lines.split("\n"))
        # A header that changed since that compile is probably being edited, so its PCH would soon be invalid.
        if latest_change_time < compile_time or all(change_times[path] < compile_time for path in shared_headers):
            shared_header_sets.append(shared_headers)
    oldest_entry_path = min(entry_times, key=entry_times.__getitem__)
    save_entry(oldest_entry_path, _CACHE_KEY, (time.time_ns(), "\n".join(includes.headers)))
    return HeaderUsage(includes, shared_header_sets)

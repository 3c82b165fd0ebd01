"""Create the PCHs for the headers that sample sources have in common, before any compile needs them."""

from __future__ import annotations

import os
from collections.abc import Collection

from torchforge.runtime.launcher.pch.header_usage import HeaderUsage
from torchforge.runtime.launcher.pch.selection import CreationPolicy, PchSelector
from torchforge.runtime.launcher.pch.source_scan import SourceScan

# The last position of a chain remains free for the headers of the file that is being edited.
_POLICY = CreationPolicy(min_source_count=1, min_size=300_000, source_count_exponent=1.0, max_chain_length=4)


def prepare_pchs(sources: list[SourceScan], new_files: Collection[str]) -> list[str]:
    """Create the PCHs that at least two of `sources` would share, and return their files.

    `new_files` are the sources and headers whose current content was not compiled into the wheel.
    """
    resolved_new_files = set(map(os.path.realpath, new_files))
    pch_files = []
    for source in sources:
        shared_header_sets = [
            source.includes.headers & other.includes.headers
            for other in sources
            if other is not source and other.store.directory == source.store.directory
        ]
        is_prebuilt = resolved_new_files.isdisjoint(map(os.path.realpath, source.includes.dependencies))
        selector = PchSelector(source, _POLICY, is_prebuilt=is_prebuilt)
        pch = selector.select_pch(HeaderUsage(source.includes, shared_header_sets))
        if pch is not None:
            pch.mark_used()
            pch_files.append(f"{pch.path}.gch")
    return pch_files

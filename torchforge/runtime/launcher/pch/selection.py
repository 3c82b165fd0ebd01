"""Select or create a precompiled header for one source, and compile the source with it."""

from __future__ import annotations

import gc
import os
import sys
from functools import cached_property

from torchforge.runtime.launcher.invocation import capture_output, get_option_value
from torchforge.runtime.launcher.pch.declaration_order import DeclarationOrderChecker
from torchforge.runtime.launcher.pch.header_usage import HeaderUsage, record_header_usage
from torchforge.runtime.launcher.pch.include_order import IncludeOrderChecker
from torchforge.runtime.launcher.pch.include_tree import get_ctime_ns
from torchforge.runtime.launcher.pch.macro_scan import scan_headers
from torchforge.runtime.launcher.pch.preprocessed import PchContent, PreprocessedText
from torchforge.runtime.launcher.pch.source_scan import SourceScan, scan_source
from torchforge.runtime.launcher.pch.store import PrecompiledHeader
from torchforge.runtime.work_locks import try_lock_work, wait_for_background_holder

_PREPARATION_TIMEOUT_SECONDS = 20
_MAX_REDUCTION_COUNT = 8


class CreationPolicy:
    """When a new PCH is worth its cost. `HeaderUsage.select_headers` describes the first three fields."""

    def __init__(
        self, *, min_source_count: int, min_size: int, source_count_exponent: float, max_chain_length: int
    ) -> None:
        self.min_source_count = min_source_count
        self.min_size = min_size
        self.source_count_exponent = source_count_exponent
        self.max_chain_length = max_chain_length


# Clang extends a PCH for little more than the cost of reading the added headers. It crashes when it loads a chain of
# six (llvm-project issue 131448).
_CLANG_POLICY = CreationPolicy(min_source_count=1, min_size=300_000, source_count_exponent=1.0, max_chain_length=5)
# GCC recompiles the parent's headers for each PCH, so it creates fewer and larger ones.
_GCC_POLICY = CreationPolicy(min_source_count=3, min_size=1_000_000, source_count_exponent=0.5, max_chain_length=10)


def try_compile_with_pch(command: list[str]) -> bool:
    """Compile `command` with a precompiled header and return True on success.

    On False the caller runs `command` unchanged. That includes any compile error, so that its diagnostics are exact.
    """
    # The checks allocate millions of objects and free few, so cycle collection only costs time.
    gc.disable()
    source = scan_source(command)
    if source is None:
        return False
    store = source.store
    usage = record_header_usage(store.directory, source.includes)
    pch = PchSelector(source, _CLANG_POLICY if store.is_clang else _GCC_POLICY).select_pch(usage)
    if pch is None:
        return False

    pch.mark_used()
    *flags, source_path = source.command
    object_path = get_option_value(command, "-o")
    diagnostics = capture_output([*flags, *store.get_include_options(pch), "-o", object_path, "-c", source_path])
    if diagnostics is None:
        return False
    sys.stderr.buffer.write(store.restore_paths(diagnostics))
    return True


class PchSelector:
    def __init__(self, source: SourceScan, policy: CreationPolicy, *, is_prebuilt: bool = False) -> None:
        """`is_prebuilt` means that the wheel has the object of `source`, and none of its files has been edited."""
        self._is_prebuilt = is_prebuilt
        self._store = source.store
        self._includes = source.includes
        self._order_checker = IncludeOrderChecker(source.includes, source.store.make_relocatable(source.command))
        self._preprocessed_output = source.preprocessed_output
        self._policy = policy

    @cached_property
    def _declaration_checker(self) -> DeclarationOrderChecker:
        text = PreprocessedText(self._preprocessed_output)
        unedited_headers = (
            self._includes.headers if self._is_prebuilt else self._store.find_prebuilt_headers(self._includes)
        )
        return DeclarationOrderChecker(text, f"{self._store.root_directory}/names", unedited_headers)

    def select_pch(self, usage: HeaderUsage) -> PrecompiledHeader | None:
        """Return the largest usable PCH, after extending it for as long as `usage` justifies that."""
        policy = self._policy
        pch = self._find_usable_pch()
        while True:
            parent = pch
            precompiled_headers: frozenset[str] = frozenset()
            recompiled_headers: frozenset[str] = frozenset()
            if pch is not None:
                precompiled_headers = pch.headers
                if len(pch.chain) >= policy.max_chain_length:
                    # The last PCH of the chain is replaced, so it must grow enough to justify recompiling it.
                    parent = pch.parent
                    recompiled_headers = pch.added_headers
            min_size = max(policy.min_size, self._includes.get_weighted_size(recompiled_headers) // 2)
            new_headers = usage.select_headers(
                precompiled_headers, policy.min_source_count, min_size, policy.source_count_exponent
            )
            if not new_headers:
                return pch
            if wait_for_background_holder(self._store.get_lock_path(parent), _PREPARATION_TIMEOUT_SECONDS):
                prepared_pch = self._find_usable_pch()
                if prepared_pch is not None and prepared_pch.headers != precompiled_headers:
                    pch = prepared_pch
                    continue
            min_pch_size = min_size + self._includes.get_weighted_size(recompiled_headers)
            larger_pch = self._try_create_pch(parent, new_headers | recompiled_headers, min_pch_size)
            if larger_pch is None:
                # A header that must precede the widely shared ones can be in a PCH for fewer sources.
                similar_headers = usage.select_most_similar_headers(
                    precompiled_headers, policy.min_source_count, min_size
                )
                if similar_headers and similar_headers != new_headers:
                    larger_pch = self._try_create_pch(parent, similar_headers | recompiled_headers, min_pch_size)
            if larger_pch is None or not precompiled_headers < larger_pch.headers or not self._is_usable(larger_pch):
                return pch
            pch = larger_pch

    def _find_usable_pch(self) -> PrecompiledHeader | None:
        return next(filter(self._is_usable, self._store.find_candidates(self._includes)), None)

    def _try_create_pch(
        self, parent: PrecompiledHeader | None, headers: frozenset[str], min_size: int
    ) -> PrecompiledHeader | None:
        """Create a PCH that adds `headers` to `parent`, if this source could use it.

        If a header cannot be read early, the PCH has only those before it, unless their size is below `min_size`.

        One process at a time extends a parent. The others continue without the new PCH, so that no core is idle.
        """
        lock_descriptor = try_lock_work(self._store.get_lock_path(parent))
        if lock_descriptor is None:
            return None
        try:
            parent_headers: frozenset[str] = frozenset()
            parent_content = PchContent([], {}, b"")
            prebuilt_headers: frozenset[str] = frozenset()
            scans = []
            if parent is not None:
                parent_headers = parent.headers
                parent_content = parent.load_content()
                prebuilt_headers = parent.prebuilt_headers
                scans = parent.load_chain_scans()
            headers = self._remove_conflicting_headers(parent_content, prebuilt_headers, headers, min_size)
            if not headers:
                return None
            if not self._order_checker.can_include_first(headers | parent_headers, [scan_headers(headers), *scans]):
                return None
            content = self._store.preprocess_pch(parent, headers, self._includes)
            if content is None or self._find_conflict(parent_headers, content, prebuilt_headers):
                return None
            return self._store.create_pch(parent, headers, self._includes, content, is_prebuilt=self._is_prebuilt)
        finally:
            os.close(lock_descriptor)

    def _remove_conflicting_headers(
        self, parent_content: PchContent, prebuilt_headers: frozenset[str], headers: frozenset[str], min_size: int
    ) -> frozenset[str]:
        """Return the `headers` before the first that cannot be read early, or none if they are below `min_size`."""
        checker = self._declaration_checker
        for _ in range(_MAX_REDUCTION_COUNT):
            if self._includes.get_weighted_size(headers) < min_size:
                break
            content = checker.predict_content(parent_content, headers)
            conflict = self._find_conflict(frozenset(), content, prebuilt_headers)
            if conflict is None:
                return headers
            reduced_headers = headers & self._includes.get_headers_completed_before(conflict)
            if reduced_headers == headers:
                break
            headers = reduced_headers
        return frozenset()

    def _is_usable(self, pch: PrecompiledHeader) -> bool:
        """Return whether the source means the same with `pch`, whose own headers are up to date."""
        try:
            scans = pch.load_chain_scans()
            content = pch.load_content()
        except OSError:
            return False
        other_files = [path for path in self._includes.dependencies if path not in pch.headers]
        for member, scan in zip(pch.chain, scans):
            # A `__has_include` in the PCH could not find a header that appeared after the PCH was created.
            creation_time = get_ctime_ns(member.path)
            probed_suffixes = tuple(scan.probed_path_suffixes)
            for path in other_files:
                # The checkout that created a shared PCH may lack a file of this one, however old that is.
                is_in_other_checkout = self._store.is_shared and not path.startswith("/")
                if path.endswith(probed_suffixes) and (is_in_other_checkout or get_ctime_ns(path) >= creation_time):
                    return False
        if not self._order_checker.can_include_first(pch.headers, scans):
            return False
        return self._find_conflict(pch.headers, content, pch.prebuilt_headers) is None

    def _find_conflict(
        self, headers: frozenset[str], content: PchContent, prebuilt_headers: frozenset[str]
    ) -> str | None:
        if self._is_prebuilt:
            prebuilt_headers = prebuilt_headers.union(content.checksums)
        return self._declaration_checker.find_conflict(headers, content, prebuilt_headers)

"""Stage 1: classifies the differences from the base commit, and indexes what they can affect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torchforge.backends.overlay.engine.analysis.scope import BuildScope
from torchforge.backends.overlay.engine.build_context import BuildContext
from torchforge.backends.overlay.engine.headers import HeaderSearch
from torchforge.backends.overlay.engine.library_selection import LibrarySelector


@dataclass(frozen=True)
class Analysis:
    context: BuildContext
    scope: BuildScope
    """The index from edits to affected files. The generate stage adds the generators' output to it incrementally."""
    header_search: HeaderSearch
    library_selector: LibrarySelector

    @property
    def changed_headers(self) -> Mapping[str, str]:
        """EDITED, NEW or REMOVED, by path."""
        return self.scope.changes.headers

    def is_toolkit_missing(self, path: str, library: str) -> bool:
        """Return whether compiling `path` for `library` needs a CUDA toolkit that the preset does not have."""
        if self.context.config.has_cuda:
            return False
        if path.endswith(".cu"):
            return True
        # Host code that calls CUDA needs only headers, which the wheel's dependencies usually install.
        if not self.context.libraries.uses_cuda(library):
            return False
        header_search = self.header_search
        if not header_search.has_header("crt/host_config.h"):
            return True
        missing_headers = header_search.get_missing_headers(path)
        if not missing_headers or any(map(header_search.get_missing_package, missing_headers)):
            return False
        # A new `#include` of a missing header is refused instead, because its name may be a mistake.
        text = self.context.tree.read_current_text(path)
        base_text = self.context.tree.read_base_text(path)
        return all(header in base_text or header not in text for header in missing_headers)


def analyze_edits(context: BuildContext) -> Analysis:
    scope = BuildScope(context.tree, context.baseline)
    return Analysis(context, scope, scope.header_search, LibrarySelector(context, scope.include_graph))

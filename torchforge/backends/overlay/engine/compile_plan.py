"""What to compile: the result of the generate stage."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torchforge.backends.overlay.engine import naming
from torchforge.backends.overlay.engine.analysis.changes import EDITED, NEW, REMOVED, format_path_list
from torchforge.backends.overlay.engine.attribution import collapse_upstream_findings
from torchforge.backends.overlay.engine.build_context import NO_VARIANT, BuildContext
from torchforge.backends.overlay.engine.codegen.generators import CodeGenerator
from torchforge.backends.overlay.engine.codegen.slicing import Slice
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.stages.analyze import Analysis
from torchforge.common.errors import Finding


@dataclass(frozen=True)
class CompileUnit:
    """One source in one variant, for one library."""

    path: str
    library: str
    variant: str = NO_VARIANT
    is_base_version: bool = False
    """Whether it is compiled from the base commit. Such an object only shows which definitions an edit removed."""
    bundle_primary: str = ""
    """For a slice in a bundle, the path of the member that represents the bundle's object."""
    is_additional_library: bool = False
    """Whether the source is compiled for an earlier library too, whose object has the usual path."""

    @property
    def is_secondary(self) -> bool:
        """Whether another unit represents its object."""
        return self.bundle_primary not in ("", self.path)

    @property
    def object_path(self) -> str:
        """The path of its object file, relative to the work directory."""
        directory = "base-objects" if self.is_base_version else "objects"
        if self.is_additional_library:
            directory = f"{directory}-{self.library}"
        if self.bundle_primary:
            return f"{directory}/{self.bundle_primary}.bundle.o"
        if self.variant:
            return f"{directory}/{self.path}.{self.variant}.o"
        return f"{directory}/{self.path}.o"

    @property
    def wheel_object_name(self) -> str:
        """The name of the STT_FILE symbol of the wheel's object for the same source and variant."""
        return naming.get_object_name(posixpath.basename(self.path), self.variant)


@dataclass(frozen=True)
class LinkRequirements:
    """The changes to a plan that the symbols of its compiled objects call for."""

    additional_units: set[CompileUnit] = field(default_factory=set)
    """Further variants of CPU kernels, and the base versions that identify the wheel's object of a source."""
    unsliced_sources: set[str] = field(default_factory=set)
    """The generated sources that have to be compiled in full."""
    excluded_libraries: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a source and a library that contains only a different source with the same file name."""
    hidden_variables: dict[str, str] = field(default_factory=dict)
    """By identifier, the source that redefines a hidden variable. All users of the variable have to be compiled."""

    def merge_with(self, other: LinkRequirements) -> LinkRequirements:
        return LinkRequirements(
            self.additional_units | other.additional_units,
            self.unsliced_sources | other.unsliced_sources,
            self.excluded_libraries | other.excluded_libraries,
            other.hidden_variables | self.hidden_variables,
        )

    def get_excluded_libraries(self, path: str) -> list[str]:
        return [library for source, library in self.excluded_libraries if source == path]


@dataclass(frozen=True)
class CompilePlan:
    analysis: Analysis
    requirements: LinkRequirements
    """The requirements that this plan satisfies."""
    source_reasons: Mapping[str, str]
    """The reason why each source is affected, by path. A source that cannot be compiled has no unit."""
    slices: Mapping[str, Slice]
    """The generated sources that are compiled only in part, by path."""
    units: tuple[CompileUnit, ...]
    omitted_cuda_sources: tuple[str, ...]
    """The edited or affected sources that need a CUDA toolkit, if the preset has none."""
    pending_generators: tuple[CodeGenerator, ...]
    """The generators that have yet to run. Their output may add units."""
    findings: tuple[Finding, ...]
    affected_names: frozenset[str] = frozenset()
    """The identifiers whose declarations the edits of headers affect."""

    @property
    def context(self) -> BuildContext:
        return self.analysis.context

    @property
    def config(self) -> OverlayConfig:
        return self.analysis.context.config

    @property
    def overlaid_sources(self) -> dict[str, str]:
        """The entries of `source_reasons` that have a unit."""
        return {unit.path: self.source_reasons[unit.path] for unit in self.units}

    def select_libraries(self, path: str) -> list[str]:
        """Return the libraries for which the source `path` has to be compiled, or none if the wheel omits it."""
        selector = self.analysis.library_selector
        if self.source_reasons[path] == NEW:
            library = selector.find_for_new_source(path)
            return [library] if library else []
        return selector.find_all_for_existing_source(path, self.requirements.get_excluded_libraries(path))

    def get_object_sources(self, unit: CompileUnit) -> list[str]:
        """Return the sources that are compiled into the object of `unit`. There are several for a bundle."""
        if not unit.bundle_primary:
            return [unit.path]
        return [member.path for member in self.units if member.bundle_primary == unit.bundle_primary]

    def get_user_findings(self) -> list[Finding]:
        """Return the findings to report, with those that only upstream's commits cause summarized."""
        findings = list(self.findings)
        if self.omitted_cuda_sources:
            cause = "Your edits affect CUDA sources that this preset cannot compile, so GPUs are hidden from torch."
            fix = "To use a GPU, specify its architecture, for example: `forge configure --preset wheel-sm90`."
            findings.append(
                Finding("cuda-left-out", "warning", cause, format_path_list(list(self.omitted_cuda_sources)), fix)
            )
        return collapse_upstream_findings(self.config.root, self.config.base_commit, findings)

    def predict_findings(self) -> list[Finding]:
        """Return the findings of `get_user_findings`, and the refusals that compiling the units is certain to cause."""
        header_search = self.analysis.header_search
        refusals = [
            self.create_missing_header_refusal(path, headers[0])
            for path in self.overlaid_sources
            if (headers := header_search.get_missing_headers(path))
        ]
        return replace(self, findings=(*self.findings, *refusals)).get_user_findings()

    def create_missing_header_refusal(self, path: str, header: str) -> Finding:
        remedy = "Check the name. For another library's header, configure with `-D CMAKE_CXX_FLAGS=-IDIR`."
        if self.analysis.header_search.get_missing_package(header):
            remedy = "Run `forge setup`, which installs what your edits need."
        reason = f"it needs {header}, which neither the checkout nor the wheel has"
        return self.create_refusal(path, reason, remedy=remedy)

    def create_refusal(self, path: str, reason: str, evidence: str = "", remedy: str = "") -> Finding:
        """Return the refusal of `path`. For a source that was not edited, it explains why that is compiled."""
        source_reason = self.source_reasons.get(path, EDITED)
        if source_reason not in (EDITED, NEW, REMOVED):
            evidence = f"{evidence}\nIt has to be compiled because it {source_reason}.".lstrip()
        return self.config.create_refusal(path, reason, evidence, remedy)

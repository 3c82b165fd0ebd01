"""The inputs of one build of the overlay."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.baseline import Baseline, load_baseline
from torchforge.backends.overlay.engine.cache import get_shared_directory
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.membership import TargetMembership
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.backends.overlay.engine.wheel import Wheel, WheelLibraries

NO_VARIANT = ""
"""The variant of every source that is not a CPU kernel."""


@dataclass(frozen=True)
class BuildContext:
    config: OverlayConfig
    wheel: Wheel
    libraries: WheelLibraries
    baseline: Baseline
    membership: TargetMembership
    tree: SourceTree
    """The files of the checkout. Generated files become readable through it once their generator has run."""
    runnable_variants: tuple[str, ...]
    """The wheel's variants that this CPU can run, least capable first."""

    @classmethod
    def from_tree(cls, tree: SourceTree) -> BuildContext:
        config = tree.config
        libraries = WheelLibraries(tree.wheel, get_shared_directory(config))
        baseline = load_baseline(tree, libraries)
        return cls(
            config=config,
            wheel=tree.wheel,
            libraries=libraries,
            baseline=baseline,
            membership=TargetMembership(baseline.cmake_model["targets"], lambda: baseline.sources),
            tree=tree,
            runnable_variants=_get_runnable_variants(config, baseline),
        )

    def get_initial_variants(self, path: str) -> tuple[str, ...]:
        """Return the variants of the source `path` that normally run on this CPU. The link stage may require more."""
        if not torch_layout.KERNEL_SOURCE.match(path):
            return (NO_VARIANT,)
        variants = self.runnable_variants
        if variants[-1] != torch_layout.OPT_IN_VARIANT or len(variants) == 1:
            return variants[-1:]
        if torch_layout.OPT_IN_MACRO in self.tree.read_current_text(path):
            return variants[-2:]
        return variants[-2:-1]

    def get_unsupported_reason(self, library_name: str) -> str | None:
        """Return why the wheel's library `library_name` cannot be patched, or None if it can."""
        if platform.machine() != "x86_64":
            return "native code can be overlaid on x86-64 only"
        library = self.libraries[library_name]
        if not library.object_ranges:
            return f"the wheel's {library.file_name} was stripped of its symbol table"
        if library.file.has_symbolic_binding:
            return f"the wheel's {library.file_name} was linked with -Bsymbolic"
        return None


def _get_runnable_variants(config: OverlayConfig, baseline: Baseline) -> tuple[str, ...]:
    all_variants = tuple(torch_layout.VARIANT_FLAGS)
    max_index = all_variants.index(config.get_value("FORGE_CPU_VARIANT") or all_variants[0])
    variants = tuple(variant for variant in baseline.variants if all_variants.index(variant) <= max_index)
    return variants or all_variants[:1]

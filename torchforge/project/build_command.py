"""`forge build`: applies the per-file flags to the preset, then builds."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.factory import require_cmake_backend
from torchforge.backends.interface import BuildOptions, BuildPreview, create_unsupported_arguments_error
from torchforge.common.errors import ForgeError, UsageError
from torchforge.project.project import Project
from torchforge.resolve.configuration import Configuration
lazy from torchforge.common.files import read_text_if_readable
lazy from torchforge.presets.tuning import TuningChange
lazy from torchforge.project.source_selection import find_operator_sources, resolve_compiled_sources


class PerFileOptions(NamedTuple):
    """The flags of `forge build` that select single sources or change how they are compiled."""

    operators: Sequence[str] = ()
    optimize_files: Sequence[str] = ()
    debug_info_files: Sequence[str] = ()
    sanitize_files: Sequence[str] = ()
    dtypes: str | None = None
    should_reset: bool = False

    @property
    def is_empty(self) -> bool:
        has_sources = self.operators or self.optimize_files or self.debug_info_files or self.sanitize_files
        return not has_sources and self.dtypes is None and not self.should_reset


def preview_build(project: Project, options: BuildOptions, per_file_options: PerFileOptions) -> BuildPreview:
    """Describe the steps that `run_build` would run."""
    if not per_file_options.is_empty:
        cause = (
            "--dry-run cannot be combined with --op, --optimize, --debug-info, --sanitize, --dtypes or --reset-files."
        )
        raise UsageError("usage", cause, fix="Pass only targets and source files with --dry-run.")
    return project.preview_build(options)


def run_build(project: Project, options: BuildOptions, per_file_options: PerFileOptions) -> None:
    """Configure if necessary, record `per_file_options` in the preset, and build."""
    with project.ensure_configured(adopt_settings=True) as backend:
        if per_file_options.is_empty:
            backend.build(options)
            return
        configuration = backend.configuration
        if per_file_options.sanitize_files and not configuration.variables.get("FORGE_SANITIZER_FLAGS"):
            cause = f"--sanitize needs a preset with a sanitizer, and {configuration.preset} has none."
            raise UsageError("usage", cause, fix=f"Run: forge configure --preset {configuration.preset}-asan")
        require_cmake_backend(backend, create_unsupported_arguments_error()).refresh_build_graph()
        base_directory = options.base_directory
        # A sanitizer preset instruments every file that it compiles, and debug information forces a file to compile.
        debug_info_files = [*per_file_options.debug_info_files, *per_file_options.sanitize_files]
        targets = [
            *options.targets,
            *find_operator_sources(configuration, per_file_options.operators, project.reporter),
        ]
        narrowed_kernels = []
        if per_file_options.dtypes is not None:
            narrowed_kernels = _find_dispatching_sources(configuration, base_directory, targets)
        tuning = TuningChange(
            optimize=resolve_compiled_sources(configuration, base_directory, per_file_options.optimize_files),
            debug_info=resolve_compiled_sources(configuration, base_directory, debug_info_files),
            kernels=narrowed_kernels,
            dtypes=per_file_options.dtypes,
            reset=per_file_options.should_reset,
        )
        file_lists = tuning.apply_to(configuration.variables)
        defines = {name: value for name, value in file_lists.items() if configuration.variables.get(name) != value}
        targets += [*per_file_options.optimize_files, *debug_info_files]
        with project.ensure_configured(adopt_settings=True, defines=defines) as reconfigured_backend:
            reconfigured_backend.build(options._replace(targets=targets))


def _find_dispatching_sources(configuration: Configuration, base_directory: Path, paths: Sequence[str]) -> list[str]:
    """Return the sources among `paths` that dispatch on dtype. Raise ForgeError if there are `paths` and none does."""
    sources = resolve_compiled_sources(configuration, base_directory, paths)
    dispatching_sources = [
        source for source in sources if "AT_DISPATCH" in read_text_if_readable(configuration.root / source)
    ]
    if sources and not dispatching_sources:
        raise ForgeError(
            "nothing-to-narrow",
            f"--dtypes has no effect, because no AT_DISPATCH_ macro of ATen/Dispatch.h is in {', '.join(sources)}.",
            fix="Pass the file that has the kernel's AT_DISPATCH_ macro, or use --op.",
        )
    return dispatching_sources

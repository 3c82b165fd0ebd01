"""Compile sources from the working tree and from a baseline commit, and match their kernels by name."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.common.errors import Finding, ForgeError, UsageError
from torchforge.workflows.inspection.compilation import (
    HOST_TARGET,
    InspectedUnit,
    compile_units,
    get_commands_by_target,
    is_cuda_source,
)
from torchforge.workflows.inspection.demangling import demangle_symbols
from torchforge.workflows.inspection.object_code import CompiledFunction, read_functions
from torchforge.workflows.programs import require_binutils_program
from torchforge.workflows.worktrees.revisions import list_modified_paths
from torchforge.workflows.worktrees.secondary_checkout import SecondaryCheckout

# Most CPU kernels have no AVX-512 variant, so this is the variant that runs.
_DEFAULT_CPU_VARIANT = "AVX2"


class KernelComparison(NamedTuple):
    number: int
    """The row number in the report, starting at 1, which `--kernel` accepts."""
    unit: InspectedUnit
    name: str
    before: CompiledFunction | None
    """None if the kernel does not exist at the baseline commit."""
    after: CompiledFunction | None
    """None if the kernel does not exist in the working tree."""

    @property
    def has_changed(self) -> bool:
        if self.before is None or self.after is None:
            return True
        return self.before.metrics != self.after.metrics


class InspectionResult(NamedTuple):
    kernels: list[KernelComparison]
    findings: list[Finding]


def create_units(
    backend: CMakeBackend, source: str, architectures: Sequence[str], variant: str | None
) -> list[InspectedUnit]:
    """Return a unit for each of `architectures` if `source` is CUDA, and otherwise one unit for the CPU `variant`.

    The defaults are all architectures of the build, and AVX2 if the build has that variant of `source`.
    """
    commands = backend.get_compile_commands(source)
    commands_by_target = get_commands_by_target(source, commands)
    if is_cuda_source(source):
        targets = list(architectures or commands_by_target)
        if not targets:
            cause = f"The build generates only PTX for {source}."
            raise UsageError("usage", cause, fix="Select an architecture with --arch.")
        return [InspectedUnit(source, target, commands_by_target.get(target, commands[0])) for target in targets]

    if variant and HOST_TARGET not in commands_by_target:
        target = variant.upper()
        if target not in commands_by_target:
            cause = f"Preset {backend.configuration.preset} has no {target} variant of {source}."
            raise UsageError("usage", cause, fix=f"Pass one of these to --variant: {', '.join(commands_by_target)}.")
    elif _DEFAULT_CPU_VARIANT in commands_by_target:
        target = _DEFAULT_CPU_VARIANT
    else:
        target = next(iter(commands_by_target))
    return [InspectedUnit(source, target, commands_by_target[target])]


def compare_units(
    backend: CMakeBackend, work_directory: Path, units: list[InspectedUnit], commit: str
) -> InspectionResult:
    """Compare the kernels of `units` with those at `commit`. Only units whose inputs differ are compiled twice."""
    compile_units(backend, work_directory, units)
    baseline_units = _check_out_baseline_units(backend, work_directory, units, commit)
    units_to_compile = [unit for unit in baseline_units.values() if unit]
    findings = []
    if units_to_compile:
        try:
            compile_units(backend, work_directory, units_to_compile)
        except ForgeError as error:
            cause = f"At {commit[:10]} the source does not compile with this build's generated headers and flags."
            evidence = error.findings[0].cause
            findings.append(Finding("base-not-compiled", "warning", cause, evidence, "Try --against HEAD."))
            baseline_units = dict.fromkeys(baseline_units)

    kernels: list[KernelComparison] = []
    for index, unit in enumerate(units):
        # A unit whose inputs are unchanged is its own baseline.
        baseline_unit = baseline_units.get(index, unit)
        before = {}
        if baseline_unit:
            before = _read_functions_by_name(backend, work_directory, baseline_unit)
        after = _read_functions_by_name(backend, work_directory, unit)
        for name in sorted({*before, *after}):
            kernels.append(KernelComparison(len(kernels) + 1, unit, name, before.get(name), after.get(name)))
    return InspectionResult(kernels, findings)


def _check_out_baseline_units(
    backend: CMakeBackend, work_directory: Path, units: list[InspectedUnit], commit: str
) -> dict[int, InspectedUnit | None]:
    """Check out `commit` if any of the compiled `units` read a file that differs there.

    Return the baseline counterpart of each such unit, by index. It is None if the source does not exist at `commit`.
    """
    modified_paths = {backend.root / path for path in list_modified_paths(backend.root, commit)}
    modified_submodules = [path for path in modified_paths if path.is_dir()]

    def is_modified(file: Path) -> bool:
        return file in modified_paths or any(file.is_relative_to(submodule) for submodule in modified_submodules)

    affected_units = {}
    for index, unit in enumerate(units):
        if any(is_modified(file) for file in unit.list_inputs(work_directory)):
            affected_units[index] = unit
    if not affected_units:
        return {}

    checkout = SecondaryCheckout(backend, work_directory / "tree")
    checkout.check_out_commit(commit, with_submodules=bool(modified_submodules))
    baseline_units: dict[int, InspectedUnit | None] = dict.fromkeys(affected_units)
    for index, unit in affected_units.items():
        if (checkout.root / unit.source).exists():
            baseline_units[index] = unit._replace(baseline_root=checkout.root)
    return baseline_units


def _read_functions_by_name(
    backend: CMakeBackend, work_directory: Path, unit: InspectedUnit
) -> dict[str, CompiledFunction]:
    """Return the functions of `unit` by short name. Duplicate names get ` #2`, ` #3`... in the order of the symbols."""
    functions = read_functions(unit.get_output_directory(work_directory), is_cuda=unit.is_cuda)
    functions.sort(key=lambda function: function.symbol)
    demangler = require_binutils_program(backend.configuration, "c++filt")
    short_names = demangle_symbols([function.symbol for function in functions], demangler, work_directory)
    name_counts: Counter[str] = Counter()
    functions_by_name = {}
    for function in functions:
        name = short_names[function.symbol]
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f" #{name_counts[name]}"
        functions_by_name[name] = function
    return functions_by_name

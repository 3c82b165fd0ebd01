"""Resolves the missing parts of a toolchain to conda packages, and omits optional parts that are unavailable."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.common.versions import format_version, parse_version
from torchforge.discovery.lockfile import LockedPackage, Toolchain
from torchforge.provision.toolchain_requirements import (
    ToolchainRequirements,
    get_base_specs,
    get_package_alternatives,
    is_optional_part,
)
from torchforge.resolve.plan import Plan

PACKAGES_UNAVAILABLE = "packages-unavailable"

type Solver = Callable[[Sequence[str], Sequence[LockedPackage]], tuple[LockedPackage, ...]]
"""Takes match specs and pinned packages, and returns all the packages of a solution."""


class ToolchainSolution(NamedTuple):
    toolchain: Toolchain | None
    """None if nothing is locked and nothing is missing."""
    findings: list[Finding]


def solve_needs(plan: Plan, needs: ToolchainRequirements, locked: Toolchain | None, solve: Solver) -> ToolchainSolution:
    """Return a toolchain with exactly the `locked` packages, plus packages for the other parts of `needs`.

    Raise ForgeError if a required part is unavailable. An unavailable optional part produces a warning.
    """
    toolchain, findings = _solve_missing_parts(plan, needs, locked, solve)
    return ToolchainSolution(toolchain, [*_check_locked_minimums(plan, needs, locked), *findings])


def is_unavailable_error(error: ForgeError) -> bool:
    """Return whether `error` means that no solution exists, as opposed to a failed download."""
    return error.findings[0].kind == PACKAGES_UNAVAILABLE


def _check_locked_minimums(plan: Plan, needs: ToolchainRequirements, locked: Toolchain | None) -> Iterator[Finding]:
    """Yield a warning for each locked library below the checkout's minimum. A locked package is never replaced."""
    if locked is None:
        return
    for package in locked.packages:
        min_version = plan.checkout.version_constraints.min_versions.get(package.name, ())
        if (
            package.name in LIBRARY_SPECS
            and package.name in needs.parts
            and parse_version(package.version) < min_version
        ):
            yield Finding(
                f"{package.name}-too-old",
                "warning",
                f"The toolchain {needs.name} has {LIBRARY_SPECS[package.name].title} {package.version}, "
                "and this checkout "
                f"needs {format_version(min_version)} or newer, so the build will not use it.",
                fix=f"Install a newer version and select it with `--{package.name} DIR`.",
            )


def _solve_missing_parts(
    plan: Plan, needs: ToolchainRequirements, locked: Toolchain | None, solve: Solver
) -> ToolchainSolution:
    locked_parts = set(locked.parts if locked else ())
    if "cuda" in locked_parts:
        locked_parts.add("nvcc")
    missing_parts = [part for part in needs.parts if part not in locked_parts]
    alternatives_by_part = {part: get_package_alternatives(plan, needs, part) for part in missing_parts}
    preferred_specs = {part: spec_lists[0] for part, spec_lists in alternatives_by_part.items()}
    try:
        return ToolchainSolution(_solve_toolchain(needs, locked, preferred_specs, solve), [])
    except ForgeError as error:
        if not is_unavailable_error(error):
            raise

    # The solver rejects a request as a whole, so libraries are added one at a time to find the unavailable ones.
    libraries = _order_libraries(plan, missing_parts)
    accepted_specs = {part: specs for part, specs in preferred_specs.items() if part not in libraries}
    toolchain = _solve_toolchain(needs, locked, accepted_specs, solve)
    findings = []
    for part in libraries:
        for specs in alternatives_by_part[part]:
            try:
                toolchain = _solve_toolchain(needs, locked, accepted_specs | {part: specs}, solve)
            except ForgeError as error:
                if not is_unavailable_error(error):
                    raise
            else:
                accepted_specs[part] = specs
                break
        if part not in accepted_specs:
            finding = _create_unavailable_finding(plan, needs, part, alternatives_by_part[part])
            if not is_optional_part(plan, part):
                raise ForgeError.from_findings([finding])
            findings.append(finding)
    return ToolchainSolution(toolchain, findings)


def _solve_toolchain(
    needs: ToolchainRequirements, locked: Toolchain | None, specs_by_part: Mapping[str, list[str]], solve: Solver
) -> Toolchain | None:
    """Return `locked` extended by the parts in `specs_by_part`."""
    if not specs_by_part:
        return locked
    specs = list(get_base_specs(needs, specs_by_part))
    for part_specs in specs_by_part.values():
        specs += part_specs
    existing = locked or Toolchain(parts=(), packages=())
    return Toolchain(tuple(sorted({*existing.parts, *specs_by_part})), solve(specs, existing.packages))


def _order_libraries(plan: Plan, parts: Sequence[str]) -> list[str]:
    """Return those of `parts` that are libraries or optional: the required ones first, each group in table order."""
    library_names = list(LIBRARY_SPECS)

    def get_sort_key(part: str) -> tuple[bool, int]:
        if part in library_names:
            return is_optional_part(plan, part), library_names.index(part)
        return is_optional_part(plan, part), len(library_names)

    libraries = [part for part in parts if part in library_names or part == "cupti" or is_optional_part(plan, part)]
    return sorted(libraries, key=get_sort_key)


def _create_unavailable_finding(
    plan: Plan, needs: ToolchainRequirements, part: str, spec_lists: list[list[str]]
) -> Finding:
    title = part
    fix = f"Install {part} yourself and put it on PATH."
    if part in LIBRARY_SPECS:
        title = LIBRARY_SPECS[part].title
        fix = f"Specify an installation with `--{part} DIR`, or disable it with `--{part} off`."
    if part == "cupti":
        fix = "Select another CUDA version with `--preset`, or build without the profiler: `-D USE_KINETO=0`."
    cause = f"conda-forge has no {title} that is compatible with this checkout"
    if needs.cuda_version:
        cause += f" and CUDA {format_version(needs.cuda_version)}"
    evidence = "Requested: " + "; or ".join(", ".join(specs) for specs in spec_lists)
    if is_optional_part(plan, part):
        return Finding("optional-library-off", "warning", f"{cause}, so it is omitted.", evidence, fix)
    return Finding(PACKAGES_UNAVAILABLE, "error", f"{cause}.", evidence, fix)

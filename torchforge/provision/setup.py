"""Plans everything that `forge setup` will install, so that it can be shown first, and executes that plan."""

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.discovery import lockfile
from torchforge.discovery.lockfile import LockedPackage, Toolchain
from torchforge.discovery.toolchains import check_sysroot_version
from torchforge.provision import conda, sources, store
from torchforge.provision.channel import find_channel
from torchforge.provision.cuda_selection import list_cuda_candidates
from torchforge.provision.pypi_toolkit import split_parts_by_source
from torchforge.provision.solving import is_unavailable_error, solve_needs
from torchforge.provision.steps import run_setup_step
from torchforge.provision.toolchain_requirements import ToolchainRequirements, get_toolchain_requirements
from torchforge.reporter import Reporter
from torchforge.resolve.environment import find_unmet_requirements, get_pip_arguments
from torchforge.resolve.plan import Plan
from torchforge.tools import git


@dataclass(frozen=True)
class SetupPlan:
    needs: ToolchainRequirements
    toolchain: Toolchain | None
    """None if no conda package is needed."""
    requirements: list[str]
    """The Python requirements that the target Python does not satisfy."""
    submodules: list[str]
    findings: list[Finding]
    """Warnings about optional parts that are unavailable, and about locked packages that are too old."""

    @property
    def prefix(self) -> Path | None:
        """The directory in which `toolchain` is or will be installed."""
        if self.toolchain is None:
            return None
        return store.get_prefix(self.needs.name, self.toolchain)

    @property
    def packages_to_install(self) -> tuple[LockedPackage, ...]:
        if self.toolchain and self.prefix and not store.is_complete(self.prefix):
            return self.toolchain.packages
        return ()

    @property
    def item_names(self) -> set[str]:
        """The names of the packages, requirements and submodules to install."""
        return {*(package.file for package in self.packages_to_install), *self.requirements, *self.submodules}

    @property
    def download_size(self) -> int:
        """The size in bytes of the packages to install that have not been downloaded."""
        return sum(package.size for package in self.packages_to_install if not conda.is_downloaded(package))


def plan_setup(plan: Plan) -> SetupPlan:
    """Return what has to be installed for `plan`, with the best CUDA version for which packages are available."""
    _reject_invalid_settings(plan)
    locked_toolchains = lockfile.read_lockfile(plan.checkout.root)
    candidates = [get_toolchain_requirements(plan, cuda_version) for cuda_version in list_cuda_candidates(plan)]
    # A toolchain in forge.lock, which a teammate may have committed, takes precedence over a later toolkit.
    candidates.sort(key=lambda needs: _get_lock_key(needs) not in locked_toolchains)
    solver = conda.create_solver(find_channel(os.environ))
    for candidate in candidates:
        pinned_toolchain = locked_toolchains.get(_get_lock_key(candidate)) or _find_toolchain_in_use(plan, candidate)
        if pinned_toolchain:
            _check_sysroot(pinned_toolchain)
        needs, cuda_requirements = split_parts_by_source(plan, candidate, pinned_toolchain)
        try:
            toolchain, findings = solve_needs(plan, needs, pinned_toolchain, solver)
            break
        except ForgeError as error:
            if candidate is candidates[-1] or not is_unavailable_error(error):
                raise
    requirements = [*cuda_requirements, *_find_unmet_requirements(plan)]
    return SetupPlan(needs, toolchain, requirements, sources.find_missing_submodules(plan), findings)


def execute_setup(plan: Plan, setup_plan: SetupPlan, reporter: Reporter, *, show_progress: bool) -> None:
    """Install the toolchain, the Python requirements and the submodules of `setup_plan`."""
    root = plan.checkout.root
    toolchain = setup_plan.toolchain
    prefix = setup_plan.prefix
    if toolchain and prefix:
        channel = find_channel(os.environ)
        install = partial(conda.install_packages, channel, toolchain.packages, prefix, show_progress=show_progress)
        store.ensure_installed(prefix, toolchain, install)
        _update_lock_file(root, _get_lock_key(setup_plan.needs), toolchain, reporter)
    if setup_plan.requirements:
        command = get_pip_arguments(plan.machine.python, "install", *setup_plan.requirements)
        run_setup_step("Installing Python requirements", command, root, reporter)
    if setup_plan.submodules:
        sources.fetch_submodules(plan, reporter)


def _reject_invalid_settings(plan: Plan) -> None:
    """Raise the errors of `plan` if the user's explicit settings cause one, before gigabytes are downloaded."""
    cuda_setting = plan.settings.dependencies["cuda"]
    is_cuda_root_unusable = (
        cuda_setting.has_explicit_path and cuda_setting.switch != "off" and plan.selection.toolkit is None
    )
    errors = [finding for finding in plan.findings if finding.severity == "error"]
    for error in errors:
        if is_cuda_root_unusable or error.kind == "named-root-does-not-fit" or error in plan.settings.findings:
            raise ForgeError.from_findings(errors)


def _check_sysroot(toolchain: Toolchain) -> None:
    errors = list(check_sysroot_version(toolchain))
    if errors:
        raise ForgeError.from_findings(errors)


def _get_lock_key(needs: ToolchainRequirements) -> str:
    return f"{needs.subdir}/{needs.name}"


def _find_toolchain_in_use(plan: Plan, needs: ToolchainRequirements) -> Toolchain | None:
    """Return the toolchain that `plan` already uses, as when another checkout installed it, so that it gets locked."""
    directories = []
    if plan.selection.toolkit:
        directories.append(plan.selection.toolkit.root)
    directories += [library.root for library in plan.selection.libraries.values()]
    return store.find_containing_toolchain(needs.name, directories)


def _find_unmet_requirements(plan: Plan) -> list[str]:
    packaging = plan.checkout.packaging
    if plan.requirements_override is None:
        requirements = [*packaging.build_requirements, *packaging.run_requirements]
    else:
        requirements = list(plan.requirements_override)
    requirements += packaging.test_requirements
    # pytest 9 removed the `path` argument of its hooks.
    if re.search(r"def pytest_\w+\([^)]*\bpath\b", read_text_if_readable(plan.checkout.root / "test/conftest.py")):
        requirements.append("pytest<9")
    missing, mismatched = find_unmet_requirements(plan.machine.python, requirements)
    return [*missing, *mismatched]


def _update_lock_file(root: Path, key: str, toolchain: Toolchain, reporter: Reporter) -> None:
    """Record `toolchain` under `key` in forge.lock, or warn if git tracks that file and it would change."""
    locked_toolchains = lockfile.read_lockfile(root)
    if locked_toolchains.get(key) == toolchain:
        return
    if git.list_tracked_files(root, [lockfile.FILE_NAME]):
        cause = f"git tracks {lockfile.FILE_NAME}, so the additional packages for this machine were not recorded in it."
        fix = f"To record them, run `git rm --cached {lockfile.FILE_NAME}` and then `forge setup` again."
        reporter.report_findings([Finding("lock-file-tracked", "warning", cause, fix=fix)])
    else:
        lockfile.write_lockfile(root, locked_toolchains | {key: toolchain})

"""The extension build: builds a project on torch in place, and registers it in the target Python."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchforge.backends.extension.installed_torch import load_extension
from torchforge.backends.extension.planning import ExtensionPlan, create_extension_plan
from torchforge.backends.extension.setup_py import run_setup_py
from torchforge.backends.interface import Backend, BuildOptions, create_unsupported_arguments_error
from torchforge.backends.planning import PlanInputs, create_request, read_plan_inputs
from torchforge.backends.state import ProjectState
from torchforge.common.errors import Finding, ForgeError, has_error
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.units import format_count
from torchforge.diagnose.checks import environment
from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths
from torchforge.distribution import site_packages
from torchforge.distribution.registration import find_other_installations, register_members, unregister_package
from torchforge.distribution.wheel_verification import VerifiedWheel, verify_wheel
from torchforge.reporter import CommandOutput, Reporter
from torchforge.resolve.environment import check_requirements, find_unmet_requirements, format_pip_command
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer
from torchforge.tools import git

# Glob patterns, in which `{}` is the name of a top-level package or module.
_IMPORTABLE_PATTERNS = ("{}/**/*.py", "{}/*.so", "{}.py", "{}.*so")
_NATIVE_MODULE_PATTERNS = ("{}/**/*.so", "{}.*so")


class ExtensionBackend(Backend):
    """It has no presets and stores no configuration, so every command creates a new plan."""

    def __init__(self, root: Path, state: ProjectState, reporter: Reporter, plan: ExtensionPlan) -> None:
        super().__init__(root, state, reporter)
        self._plan = plan

    @classmethod
    def from_environment(cls, root: Path, reporter: Reporter) -> ExtensionBackend:
        """Plan the project at `root` from the current environment. Raise ForgeError if the plan has an error."""
        request = create_request(root, SettingsLayer(FLAGS_SOURCE), os.environ)
        plan = cls.create_plan(read_plan_inputs(root, request, os.environ))
        if has_error(plan.findings):
            raise ForgeError.from_findings(plan.findings)
        return cls(root, ProjectState(request, plan.configuration, input_signatures={}), reporter, plan)

    @classmethod
    def create_plan(cls, inputs: PlanInputs) -> ExtensionPlan:
        return create_extension_plan(inputs)

    @classmethod
    def run_checks(cls, plan: Plan) -> Iterable[Finding]:
        """Return the problems that would make a build of the project with pip fail."""
        assert isinstance(plan, ExtensionPlan)
        return [
            *environment.check_abi_flags(plan.torch.package_directory, os.environ),
            *environment.check_build_isolation(plan.checkout.root),
        ]

    @property
    def log_directory(self) -> Path:
        return self.configuration.build_dir

    def get_status(self, *, is_idle: bool, is_current: bool) -> CommandOutput:
        return CommandOutput(text=["This project's own setup.py and ninja decide what the next build compiles."])

    def build(self, options: BuildOptions) -> None:
        if options.targets or options.compile_only:
            raise create_unsupported_arguments_error()
        self._build_in_place(options.job_count, keep_going=options.keep_going)

    def build_wheel(self, output_directory: Path) -> VerifiedWheel:
        python = self._plan.machine.python
        # Before 70.1, setuptools needs the `wheel` package for `bdist_wheel`.
        if any(find_unmet_requirements(python, ["setuptools>=70.1"])):
            requirement_errors = list(check_requirements(python, ["wheel"], "build", "error"))
            if requirement_errors:
                raise ForgeError.from_findings(requirement_errors)
        packages = self._build_in_place(None)
        if not packages:
            cause = f"{self.root / 'setup.py'} declares no package to put into a wheel."
            raise ForgeError("wheel-broken", cause, fix="Pass `packages` to its `setup()` call.")
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".forge-", dir=output_directory) as temporary_directory:
            # setuptools would pack everything that earlier builds left in its build directory, even deleted modules.
            arguments = ["build", "--build-lib", f"{temporary_directory}/lib"]
            arguments += ["bdist_wheel", "--dist-dir", temporary_directory]
            run_setup_py(self._plan, self.reporter, None, *arguments)
            wheel = next(Path(temporary_directory).glob("*.whl"))
            unverified_wheel = wheel.replace(output_directory / f".{wheel.name}")
        return verify_wheel(unverified_wheel, python, packages[0], self.root, import_first="torch")

    def get_child_environment(self) -> dict[str, str]:
        torch_parent_directory = self._plan.torch.package_directory.parent
        environment, _ = remove_foreign_torch_paths(super().get_child_environment(), torch_parent_directory, "torch")
        return environment

    def clean(self) -> None:
        for egg_info in glob_sorted(self.log_directory, "metadata/*.egg-info"):
            unregister_package(self.root, egg_info.stem, self._plan.machine.python.site_packages)

    def _build_in_place(self, job_count: int | None, *, keep_going: bool = False) -> list[str]:
        """Build, register and load the project, and return the names of its top-level packages."""
        plan = self._plan
        self.reporter.log_info(_describe_plan(plan))
        self.reporter.report_findings(plan.findings)
        git.update_exclude_file(self.root, ["/.forge/"])
        egg_info = self._generate_egg_info(job_count)
        distribution_name = egg_info.stem
        packages = read_text_if_readable(egg_info / "top_level.txt").split()
        self._check_no_other_install(distribution_name)
        # Without --force, setuptools decides what is stale and ignores headers. With it, ninja decides.
        run_setup_py(plan, self.reporter, job_count, "build_ext", "--inplace", "--force", keep_going=keep_going)
        import_root = _find_import_root(self.root, packages)
        members = _create_editable_members(egg_info, import_root)
        register_members(plan.machine.python, self.root, distribution_name, members)
        self._check_packages_load(distribution_name, packages, import_root)
        return packages

    def _generate_egg_info(self, job_count: int | None) -> Path:
        metadata_directory = self._plan.build_dir / "metadata"
        shutil.rmtree(metadata_directory, ignore_errors=True)
        metadata_directory.mkdir()
        egg_base = str(metadata_directory.relative_to(self.root))
        run_setup_py(self._plan, self.reporter, job_count, "egg_info", "--egg-base", egg_base)
        return next(metadata_directory.glob("*.egg-info"))

    def _check_no_other_install(self, distribution_name: str) -> None:
        python = self._plan.machine.python
        other_install = next(find_other_installations(self.root, distribution_name, python), None)
        if other_install:
            raise ForgeError(
                "other-torch-installed",
                f"The target Python already has another {distribution_name}, which this build would replace or shadow.",
                evidence=str(other_install),
                fix=f"Run: {format_pip_command(python, 'uninstall', distribution_name)}",
            )

    def _check_packages_load(self, distribution_name: str, packages: Sequence[str], import_root: Path) -> None:
        """Raise ForgeError unless the target Python imports `packages` from `import_root` and loads their libraries."""
        native_modules = _find_package_files(import_root, packages, _NATIVE_MODULE_PATTERNS)
        loaded_extension = load_extension(self._plan.machine.python, self.root, packages, native_modules)
        foreign_paths = [
            path
            for path in loaded_extension.module_paths
            if not Path(path).resolve().is_relative_to(import_root.resolve())
        ]
        if foreign_paths:
            raise ForgeError(
                "other-torch-installed",
                f"The target Python imports another copy of {distribution_name}, and not the one in {import_root}.",
                evidence="\n".join(foreign_paths),
                fix="Uninstall that copy, or remove its directory from PYTHONPATH.",
            )
        self.reporter.log_info(
            f"Built {distribution_name}: {format_count(len(native_modules), 'native module')} and "
            f"{format_count(len(loaded_extension.operators), 'operator')} load."
        )


def _describe_plan(plan: ExtensionPlan) -> str:
    abi_name = "C++11" if plan.torch.has_cxx11_abi else "pre-C++11"
    cuda_description = "no CUDA"
    if plan.selection.toolkit:
        cuda_description = f"{plan.selection.toolkit}, for {plan.configuration.cuda_arch_list}"
    return (
        f"Against torch {plan.checkout.version_text} ({abi_name} ABI) in {plan.machine.python.prefix}: "
        f"{plan.selection.compiler}, {cuda_description}."
    )


def _find_import_root(root: Path, packages: Sequence[str]) -> Path:
    """Return the directory that belongs on `sys.path`: `src` if it has code of `packages`, or else `root`."""
    if _find_package_files(root / "src", packages, _IMPORTABLE_PATTERNS):
        return root / "src"
    return root


def _find_package_files(directory: Path, packages: Sequence[str], patterns: Sequence[str]) -> list[Path]:
    files = []
    for package in packages:
        for pattern in patterns:
            files += glob_sorted(directory, pattern.format(package))
    return files


def _create_editable_members(egg_info: Path, import_root: Path) -> dict[str, bytes]:
    """Convert `egg_info` to the files of an editable install that adds `import_root` to `sys.path`."""
    package_info = read_text_if_readable(egg_info / "PKG-INFO").rstrip("\n")
    headers, separator, description = package_info.partition("\n\n")
    if "\nRequires-Dist:" not in headers:
        # Older setuptools lists requirements only in requires.txt, where the unconditional ones precede any [section].
        requirements = read_text_if_readable(egg_info / "requires.txt").partition("[")[0].split("\n")
        headers += "".join(f"\nRequires-Dist: {requirement}" for requirement in requirements if requirement)
    version = re.findall(r"^Version: (.+)", headers, re.M)[0]
    metadata_files = {
        "METADATA": headers + (separator or "\n") + description,
        "entry_points.txt": read_text_if_readable(egg_info / "entry_points.txt"),
    }
    return site_packages.create_editable_members(egg_info.stem, version, import_root, metadata_files)

"""The interface that hides the kind of build: from source, an overlay on a wheel, or an extension of torch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.state import ProjectState
from torchforge.common.errors import Finding, ForgeError, UsageError
from torchforge.reporter import CommandOutput, Reporter
from torchforge.resolve.configuration import PrebuiltWheel
lazy from torchforge.backends.planning import PlanInputs
lazy from torchforge.distribution.wheel_verification import VerifiedWheel
lazy from torchforge.resolve.plan import Plan


class BuildOptions(NamedTuple):
    targets: Sequence[str] = ()
    """CMake targets, or source paths relative to `base_directory`."""
    base_directory: Path = Path()
    job_count: int | None = None
    compile_only: bool = False
    skip_import_check: bool = False
    """Set when a child process imports the package right after the build, which makes the check redundant."""
    keep_going: bool = False
    """Run every step that does not depend on a failed one."""


class PreparationMode(Enum):
    BACKGROUND = "background"
    WAIT = "wait"
    OFF = "off"


class BuildPreview(NamedTuple):
    steps: Sequence[str]
    """A description of each step that the build would run."""
    findings: Sequence[Finding] = ()
    """What the build is known to report. An error means that it would fail."""


class ImportSettings(NamedTuple):
    """What the build's Python needs in order to import the build. See `build_python.py`."""

    packages: tuple[str, ...]
    package_parent: Path
    """An interpreter with this directory in `sys.path` imports the build, even if it is not the target Python."""
    hook: Path | None = None
    """A script that runs before the first import of one of `packages`. If the file is missing, that import fails."""
    search_path: tuple[Path, ...] = ()
    """Directories that take precedence over the packages of the target Python."""
    shell_settings: Mapping[str, object] | None = None
    """The settings of the hook of `forge shell`, which builds before the import."""


class Backend(ABC):
    """A kind of build. The class methods plan a build, and an instance operates on a configured one.

    The default methods suit a build that stores no configuration. `CMakeBackend` overrides them.
    Every `forge build` imports this module and one subclass, so both import lazily what a no-op build does not use.
    """

    def __init__(self, root: Path, state: ProjectState, reporter: Reporter) -> None:
        self.root = root
        self.state = state
        self.configuration = state.configuration
        self.reporter = reporter

    # Planning

    @classmethod
    @abstractmethod
    def create_plan(cls, inputs: PlanInputs) -> Plan:
        """Resolve `inputs` to a plan. Its findings include every error that prevents configuring."""

    @classmethod
    def run_checks(cls, plan: Plan) -> Iterable[Finding]:
        """Return the problems that allow configuring `plan` but would make its build fail."""
        return ()

    @classmethod
    def check_wheel_installable(cls, inputs: PlanInputs) -> None:
        """Raise ForgeError unless `forge sync` may install a torch wheel into the target Python of this build."""
        raise ForgeError(
            "not-a-wheel-preset",
            f"`forge sync` installs a wheel, and the preset {inputs.settings.preset.name} builds without one.",
            fix="Rebase with git and run `forge build`. For a wheel in another Python: "
            "forge sync --preset wheel --python EXE",
        )

    @classmethod
    def get_test_index_root(cls, root: Path) -> Path | None:
        """Return the tree whose tests forge indexes to resolve `-k`, or None if pytest can collect them all quickly."""
        return None

    # The stored configuration

    @property
    def is_configured(self) -> bool:
        """Whether the last configure completed."""
        return True

    def check_configured(self) -> None:  # noqa: B027
        """Raise ForgeError if the build cannot be inspected without configuring it first."""

    def get_outdated_reason(self) -> str:
        """Return why the stored configuration no longer matches its input files, or "" if it is current."""
        return ""

    def find_changed_settings(self) -> dict[str, str]:
        """Return the environment variables whose current value differs from the one recorded at configure time."""
        return {}

    def check_recorded_settings(self, changed_settings: Mapping[str, str]) -> Iterable[Finding]:
        """Report recorded settings that override `changed_settings` or that may have failed the last configure."""
        return ()

    def get_configured_wheel(self) -> PrebuiltWheel | None:
        """Return the wheel that the stored configuration depends on. Replacing it requires a new configure."""
        return None

    # Building and running

    @property
    def log_directory(self) -> Path:
        return self.configuration.records_directory

    @abstractmethod
    def build(self, options: BuildOptions) -> None:
        """Bring the build up to date, so that a process in `get_child_environment()` imports the current sources."""

    @abstractmethod
    def build_wheel(self, output_directory: Path) -> VerifiedWheel:
        """Build, then write a wheel into `output_directory`."""

    @abstractmethod
    def get_status(self, *, is_idle: bool, is_current: bool) -> CommandOutput:
        """Return this back end's part of `forge status`.

        `is_idle` means that the caller holds the checkout lock; without it the build graph must not be read.
        `is_current` means that the configuration is up to date.
        """

    def update_compile_database(self) -> Path | None:
        """Update `compile_commands.json` and return its path, or None if the build system writes no such file."""
        return None

    def audit_build(self, plan: Plan) -> Iterable[Finding]:
        """Check that the built package loads the libraries that `plan` selected."""
        return ()

    def get_child_environment(self) -> dict[str, str]:
        """Return an environment in which the target Python is first on PATH and imports this build."""
        python_directory = self.configuration.python.path.parent
        return {**os.environ, "PATH": f"{python_directory}:{os.environ.get('PATH', os.defpath)}"}

    def get_import_settings(self) -> ImportSettings:
        return ImportSettings((self.configuration.package,), self.root)

    def prepare_builds(self, mode: PreparationMode) -> None:  # noqa: B027
        """Create in advance what most edits will need. Call this after a configure, without the checkout's lock."""

    def clean(self) -> None:  # noqa: B027
        """Remove the files that the build created outside its build directory."""


def create_unsupported_arguments_error() -> UsageError:
    """Return the error for `forge build` arguments that need a CMake build."""
    return UsageError(
        "usage",
        "Targets, --compile-only, --dry-run and per-file flags do not apply to a project that is built on torch.",
        fix="Use `forge build [-j N]`, `forge test [-k EXPR] [PATH]...`, `forge run CMD...` or `forge wheel`.",
    )


def create_missing_graph_error(preset_name: str) -> ForgeError:
    """Return the error for a command that reads the ninja graph of a source build."""
    return ForgeError(
        "not-for-wheel",
        f"This command reads the build graph of a source build, and the preset {preset_name} has none.",
        fix="`forge status` shows what the next build does.",
    )

"""The interface of the builds of PyTorch itself, which forge configures through CMake presets."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchforge import __version__
from torchforge.backends import staleness
from torchforge.backends.interface import Backend, BuildOptions, BuildPreview
from torchforge.backends.state import ConfigureRequest
from torchforge.common.errors import Finding, ForgeError
from torchforge.reporter import CommandOutput
lazy from torchforge.backends.build_python import activate_build_python
lazy from torchforge.backends.planning import PlanInputs
lazy from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths
lazy from torchforge.presets.cmake_inputs import CMakeInputs
lazy from torchforge.presets.extensions import add_extension_cuda_variables
lazy from torchforge.reports.profile import BuildProfile
lazy from torchforge.resolve.plan import Plan
lazy from torchforge.runtime.sanitizers import create_sanitizer_environment
lazy from torchforge.tools.compile_commands import CompileCommand, find_compile_commands

OVERLAY_PRESET_BASE = "wheel"
# The dependencies that an overlay takes from the machine. The wheel bundles all others.
OVERLAY_DEPENDENCIES = ("cuda", "mkl")


class CMakeBackend(Backend):
    """A build with a stored configuration, a ninja graph and a compilation database."""

    # Planning

    @classmethod
    def create_toolchain_plan(cls, inputs: PlanInputs) -> Plan:
        """Return the plan whose missing components `forge setup` installs."""
        return cls.create_plan(inputs)

    @classmethod
    @abstractmethod
    def get_cmake_inputs(cls, plan: Plan) -> CMakeInputs:
        """Return the cache variables and the environment of the CMake preset for `plan`."""

    @classmethod
    def get_test_index_root(cls, root: Path) -> Path | None:
        """Return `root`, because PyTorch's test suite is too large for pytest to collect."""
        return root

    def create_overlay_request(self, python: Path, base_commit: str) -> ConfigureRequest:
        """Return a request with this build's settings for an overlay on the wheel that is installed for `python`.

        `base_commit` is the commit that the wheel was built from.
        """
        request = self.state.request
        # A wheel has no C++ tests.
        suffixes = [suffix for suffix in self.configuration.preset.split("-")[1:] if suffix != "tests"]
        flags = replace(
            request.flags,
            preset="-".join([OVERLAY_PRESET_BASE, *suffixes]),
            python=str(python),
            roots={name: root for name, root in request.flags.roots.items() if name in OVERLAY_DEPENDENCIES},
            variables={**self._get_overlay_defines(), "FORGE_BASE": base_commit},
        )
        return replace(request, flags=flags)

    @abstractmethod
    def _get_overlay_defines(self) -> Mapping[str, str]:
        """Return the recorded `-D` flags that an overlay can apply."""

    # The stored configuration

    @property
    def is_configured(self) -> bool:
        return bool(self.state.input_signatures)

    def has_build_graph(self) -> bool:
        """Return whether this version of forge generated a `build.ninja` for the checkout at its current path."""
        return (
            self.is_configured
            and self.configuration.root == self.root
            and self.state.forge_version == __version__
            and (self.configuration.build_dir / "build.ninja").exists()
        )

    def check_configured(self) -> None:
        if self.state.forge_version != __version__:
            # The graph of another version lacks the records that this version reads.
            raise ForgeError(
                "not-configured",
                f"forge {self.state.forge_version} configured this build, and this is forge {__version__}.",
                fix="Run `forge build`, which keeps the configured settings.",
            )
        if not self.has_build_graph():
            raise create_not_configured_error(self.root)

    def get_outdated_reason(self) -> str:
        return staleness.get_outdated_reason(self.root, self.state)

    def find_changed_settings(self) -> dict[str, str]:
        return staleness.find_changed_settings(self.state)

    def check_recorded_settings(self, changed_settings: Mapping[str, str]) -> Iterable[Finding]:
        return staleness.check_recorded_settings(self.state, changed_settings)

    def finish_configure(self) -> list[Finding]:
        """Run the steps that follow an explicit configure, and return their warnings and notes."""
        return []

    # The build graph

    @abstractmethod
    def refresh_build_graph(self) -> None:
        """Update the ninja graph and `compile_commands.json` for added and removed sources."""

    @abstractmethod
    def preview_build(self, options: BuildOptions, *, is_current: bool = True) -> BuildPreview:
        """Describe the steps that `build(options)` would run. `is_current` means the configuration is up to date."""

    @abstractmethod
    def explain_rebuild(self, targets: Sequence[str], base_directory: Path) -> CommandOutput:
        """Return the output of `forge why` for `targets`, which are relative to `base_directory`."""

    @abstractmethod
    def get_profile(self) -> BuildProfile:
        """Return the step timings of the last build."""

    def update_compile_database(self) -> Path | None:
        self.refresh_build_graph()
        return self.configuration.build_dir / "compile_commands.json"

    def get_compile_commands(self, source: str) -> list[CompileCommand]:
        """Return one command for each vector variant of `source`, a path relative to the checkout.

        The generated headers that the commands include exist when this method returns.
        """
        self.refresh_build_graph()
        return find_compile_commands(self.configuration.build_dir, self.root / source)

    # Benchmarks and bisection

    @abstractmethod
    def get_sources_to_optimize(self, changed_paths: Collection[str]) -> list[str]:
        """Return the sources that FORGE_OPTIMIZE must list for the code in `changed_paths` to be optimized."""

    def check_timing_accuracy(self) -> list[Finding]:
        """Report properties of this kind of build that make benchmark timings unrepresentative."""
        return []

    def build_without_installing(self) -> dict[str, str]:
        """Build without modifying the target Python, and return an environment that imports the result."""
        self.build(BuildOptions(skip_import_check=True))
        return self.get_child_environment()

    def get_child_environment(self) -> dict[str, str]:
        """Put the build's Python ahead of the target Python, so that the child's descendants import the build too."""
        return activate_build_python(self._get_target_environment(), self.configuration, self.get_import_settings())

    def _get_target_environment(self) -> dict[str, str]:
        """Return the environment for the target Python, with the CUDA settings for extensions that it compiles."""
        configuration = self.configuration
        environment, findings = remove_foreign_torch_paths(
            super().get_child_environment(), configuration.root, configuration.package
        )
        self.reporter.report_findings(findings)
        return create_sanitizer_environment(
            add_extension_cuda_variables(environment, configuration), configuration.variables
        )

    # `forge clean`, which also removes the builds of presets that are no longer active

    @classmethod
    def remove_installed_files(cls, root: Path) -> None:
        """Remove what any build of this kind installed into the checkout at `root` or into a target Python."""

    @classmethod
    def find_outputs_outside_graph(cls, build_dir: Path) -> list[Path]:
        """Return the paths that a build of this kind created in `build_dir` and that its ninja graph does not list."""
        return []


def create_not_configured_error(root: Path) -> ForgeError:
    return ForgeError("not-configured", f"The checkout {root} has no configured build.", fix="Run `forge configure`.")


def create_partial_build_error(preset_name: str) -> ForgeError:
    return ForgeError(
        "not-a-whole-build",
        f"`forge wheel` needs a complete source build, and {preset_name} is an overlay or has kernels narrowed "
        "by --dtypes.",
        fix="Configure a source preset, or run `forge build --dtypes all`.",
    )

"""Selects the compilers, architectures and libraries that are compatible with one toolkit, or with a CPU build."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding
from torchforge.common.libraries import BLAS_LIBRARY_NAMES, CUDA_LIBRARY_NAMES, LIBRARY_SPECS
from torchforge.common.versions import Version
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.libraries import Library
from torchforge.discovery.machine import TOOLKIT_ORIGIN, Machine
from torchforge.discovery.toolkits import Toolkit
from torchforge.resolve import constraints
from torchforge.resolve.explicit_paths import add_explicit_path_evidence, create_empty_path_error
from torchforge.resolve.plan import RejectedCandidate, Selection
from torchforge.resolve.targets import select_targets
from torchforge.settings.architectures import Architecture
from torchforge.settings.model import Settings


@dataclass(frozen=True)
class SelectionAttempt:
    selection: Selection
    """Its toolkit is None if the attempted toolkit is itself unusable."""
    findings: tuple[Finding, ...]
    rejected_candidates: tuple[RejectedCandidate, ...]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def attempt_selection(
    checkout: Checkout, settings: Settings, machine: Machine, toolkit: Toolkit | None
) -> SelectionAttempt:
    """Return the best selection with `toolkit`, or the best without CUDA if `toolkit` is None."""
    return _Selector(checkout, settings, machine).select_components(toolkit)


def get_unused_reason(name: str, checkout: Checkout, settings: Settings, cusolver_version: Version) -> str:
    """Return why the build omits the library `name` even where it is installed, or "" if it uses the library."""
    setting = settings.dependencies[name]
    needs_distributed = name == "nvshmem" or (name == "nccl" and checkout.nccl_needs_distributed)
    if needs_distributed and not settings.is_enabled("USE_DISTRIBUTED", default=True) and not setting.is_from_flag:
        return "USE_DISTRIBUTED is off"
    if setting.switch or setting.has_explicit_path:
        return ""
    if name in checkout.disabled_by_default:
        return "off by default in this checkout"
    if name == "magma" and not checkout.magma_usage.is_called(cusolver_version):
        return "no CUDA operator calls it"
    return ""


class _Selector:
    """Accumulates the findings and the rejected candidates of one attempt."""

    def __init__(self, checkout: Checkout, settings: Settings, machine: Machine) -> None:
        self._checkout = checkout
        self._settings = settings
        self._machine = machine
        self._findings: list[Finding] = []
        self._rejected_candidates: list[RejectedCandidate] = []
        self._libraries: dict[str, Library] = {}
        self._disabled_reasons: dict[str, str] = {}
        self._uses_bundled_nccl = False

    def select_components(self, toolkit: Toolkit | None) -> SelectionAttempt:
        if toolkit:
            preset = self._settings.preset
            # An overlay links the wheel's libraries, and reports a missing header when a compiled source includes it.
            needs_libraries = preset.base != "wheel"
            self._add_findings(
                constraints.check_toolkit(toolkit, self._checkout, preset.cuda_version, needs_libraries=needs_libraries)
            )
            if self._findings:
                # Errors about compatibility with an unusable toolkit would obscure the root cause.
                toolkit = None

        # One compiler serves C++ and CUDA host code, unless the user specified a separate one for nvcc.
        if toolkit is None:
            compiler = self._select_compiler(toolkit=None)
            cuda_host_compiler = None
        elif "cuda_host" in self._settings.compilers:
            compiler = self._select_compiler(toolkit=None)
            cuda_host_compiler = self._select_explicit_host_compiler(toolkit)
        else:
            compiler = self._select_compiler(toolkit)
            cuda_host_compiler = compiler

        architectures: tuple[Architecture, ...] = ()
        architectures_origin = ""
        if toolkit:
            architectures, target_findings = select_targets(
                self._settings.architectures, self._machine.gpus.gpus, toolkit
            )
            self._add_findings(target_findings)
            architectures_origin = self._get_architectures_origin()
            capabilities = [architecture.capability for architecture in architectures]
            for name in CUDA_LIBRARY_NAMES:
                self._select_cuda_library(name, toolkit, capabilities)
        self._select_blas()

        selection = Selection(
            compiler=compiler,
            toolkit=toolkit,
            cuda_host_compiler=cuda_host_compiler,
            architectures=architectures,
            architectures_origin=architectures_origin,
            libraries=self._libraries,
            uses_bundled_nccl=self._uses_bundled_nccl,
            disabled_reasons=self._disabled_reasons,
        )
        return SelectionAttempt(selection, tuple(self._findings), tuple(self._rejected_candidates))

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        self._findings += self._settings.drop_skipped_findings(findings)

    def _get_architectures_origin(self) -> str:
        if self._settings.architectures:
            return self._settings.architectures.origin
        return self._machine.gpus.source

    def _select_candidate[T: (Compiler, Library)](
        self, name: str, candidates: Sequence[T], check_candidate: Callable[[T], Iterable[Finding]]
    ) -> tuple[T | None, tuple[Finding, ...]]:
        """Return the first of `candidates` without errors, and the errors of the first that has any.

        Every candidate but the selected one is recorded as rejected.
        """
        selected = None
        first_errors: tuple[Finding, ...] = ()
        for candidate in candidates:
            errors = self._settings.drop_skipped_findings(check_candidate(candidate))
            if not errors and selected is None:
                selected = candidate
                continue
            first_errors = first_errors or errors
            reason = " ".join(error.cause for error in errors) or "It is compatible, but another has a higher priority."
            path = candidate.cxx if isinstance(candidate, Compiler) else candidate.root
            self._rejected_candidates.append(RejectedCandidate(name, path, candidate.origin, reason))
        return selected, first_errors

    def _select_compiler(self, toolkit: Toolkit | None) -> Compiler | None:
        """Return the C++ compiler, which must also be a valid host compiler for `toolkit` if that is not None."""
        compiler, errors = self._select_candidate(
            "compiler",
            self._machine.compilers,
            lambda candidate: constraints.check_compiler(candidate, self._checkout, toolkit),
        )
        if compiler is None:
            self._findings += errors or [self._create_missing_compiler_error("cc", "cxx")]
        return compiler

    def _select_explicit_host_compiler(self, toolkit: Toolkit) -> Compiler | None:
        compiler = self._machine.cuda_host_compiler
        if compiler is None:
            self._findings.append(self._create_missing_compiler_error("cuda_host"))
        else:
            self._add_findings(constraints.check_compiler(compiler, self._checkout, toolkit))
        return compiler

    def _create_missing_compiler_error(self, *roles: str) -> Finding:
        explicit_compilers = [self._settings.compilers[role] for role in roles if role in self._settings.compilers]
        cause = "No C++ compiler was found."
        if explicit_compilers:
            cause = "The specified compiler is missing or does not run."
        return Finding(
            "compiler-not-found",
            "error",
            cause,
            ", ".join(f"{setting.origin}: {setting.value}" for setting in explicit_compilers),
            "Install GCC or Clang (`apt install g++`), and check CC, CXX and CUDAHOSTCXX if you set them.",
        )

    def _select_cuda_library(self, name: str, toolkit: Toolkit, capabilities: Sequence[Version]) -> None:
        if name not in self._checkout.dependencies:
            return
        setting = self._settings.dependencies[name]
        if setting.switch == "off":
            self._record_switched_off(name)
            return
        unused_reason = get_unused_reason(name, self._checkout, self._settings, toolkit.cusolver_version)
        if unused_reason:
            self._disabled_reasons[name] = unused_reason
            return
        library = None
        if setting.switch != "bundled":
            library = self._select_installation(name, toolkit, capabilities)
        if library:
            self._libraries[name] = library
        elif name == "nccl" and self._can_use_bundled_nccl():
            self._uses_bundled_nccl = True
        else:
            self._record_missing_library(name, qualifier=f"for CUDA {toolkit.version[0]} ")

    def _can_use_bundled_nccl(self) -> bool:
        setting = self._settings.dependencies["nccl"]
        must_be_installed = setting.switch == "system" or (setting.has_explicit_path and setting.switch != "bundled")
        return self._checkout.bundled_nccl.is_available and not must_be_installed

    def _select_blas(self) -> None:
        """Select the BLAS that the user requested, or else the first that is installed."""
        dependencies = self._settings.dependencies
        names = [name for name in BLAS_LIBRARY_NAMES if name in self._checkout.dependencies]
        if self._machine.host.processor != "x86_64":
            # MKL is preferred only on x86-64.
            names.sort(key=lambda name: name == "mkl")
        enabled_names = []
        for name in names:
            if dependencies[name].switch == "off":
                self._record_switched_off(name)
            else:
                enabled_names.append(name)
        requested_names = [
            name for name in enabled_names if dependencies[name].switch or dependencies[name].has_explicit_path
        ]
        for name in requested_names[:1] or enabled_names:
            library = self._select_installation(name, toolkit=None, capabilities=())
            if library is None:
                self._record_missing_library(name)
                continue
            self._libraries[name] = library
            for other_name in enabled_names:
                if other_name != name:
                    self._disabled_reasons[other_name] = f"{library.spec.title} is the BLAS"
            return
        if enabled_names and not requested_names:
            self._findings.append(
                Finding(
                    "lapack-not-found",
                    "warning",
                    "No MKL or OpenBLAS was found: matrix products will be slow and torch.linalg will lack LAPACK.",
                    fix="Run `pip install mkl-devel` in the target Python or install OpenBLAS. "
                    "Specify one with `--mkl DIR` or `--openblas DIR`, or build without either: `-D BLAS=Eigen`.",
                )
            )

    def _select_installation(
        self, name: str, toolkit: Toolkit | None, capabilities: Sequence[Version]
    ) -> Library | None:
        def is_in_other_toolkit(library: Library) -> bool:
            return library.origin == TOOLKIT_ORIGIN and (toolkit is None or library.root != toolkit.root)

        def check_candidate(library: Library) -> Iterator[Finding]:
            yield from constraints.check_library(library, self._checkout, self._machine.host.processor, toolkit)
            yield from constraints.check_library_capabilities(library, capabilities)
            has_archives = any(file.suffix == ".a" for file in library.files.values())
            if name == "mkl" and has_archives and not self._settings.is_enabled("USE_STATIC_MKL", default=True):
                cause = f"{library} has only static libraries, and USE_STATIC_MKL is off."
                yield Finding("library-incomplete", "error", cause, fix="Remove that setting, or install `mkl-devel`.")

        setting = self._settings.dependencies[name]
        # The sort is stable, so it only moves the installations in other toolkits to the end.
        candidates = sorted(self._machine.libraries.get(name, ()), key=is_in_other_toolkit)
        if LIBRARY_SPECS[name].is_part_of_toolkit and toolkit and not setting.has_explicit_path:
            candidates = [library for library in candidates if library.include_dir in toolkit.include_dirs]
        selected, errors = self._select_candidate(name, candidates, check_candidate)
        if selected is None and setting.has_explicit_path:
            if errors:
                self._findings += [add_explicit_path_evidence(error, setting) for error in errors]
            else:
                self._findings.append(create_empty_path_error(name, setting))
        return selected

    def _record_switched_off(self, name: str) -> None:
        self._disabled_reasons[name] = f"switched off by {self._settings.dependencies[name].switch_origin}"

    def _record_missing_library(self, name: str, qualifier: str = "") -> None:
        """Disable the library `name` and add its finding. `qualifier` is text such as "for CUDA 12 "."""
        setting = self._settings.dependencies[name]
        spec = LIBRARY_SPECS[name]
        reasons = [candidate.reason for candidate in self._rejected_candidates if candidate.dependency == name]
        self._disabled_reasons[name] = "no installation is compatible" if reasons else "not found"
        if setting.has_explicit_path and setting.switch != "bundled":
            # `_select_installation` has added the error.
            return
        evidence = "\n".join(reasons)
        fix = f"Install one and specify it with `--{name} DIR`, or pass `--{name} off`."
        if spec.is_part_of_toolkit:
            fix = f"{constraints.ADD_TO_TOOLKIT_FIX_PREFIX}, or pass `--{name} off`."
        if setting.switch == "bundled":
            cause = f"{setting.switch_origin} asks for {spec.title}, but this checkout has no bundled copy."
            self._findings.append(Finding("library-not-found", "error", cause, evidence, fix))
        elif setting.switch:
            cause = f"{setting.switch_origin} asks for {spec.title}, but none {qualifier}was found."
            self._findings.append(Finding("library-not-found", "error", cause, evidence, fix))
        elif name in CUDA_LIBRARY_NAMES:
            cause = f"No {spec.title} {qualifier}was found, so it is off: {spec.missing_consequence}."
            self._findings.append(Finding("optional-library-off", spec.missing_severity, cause, evidence, fix))

"""Builds the compiler launcher commands, which run `runtime/launcher/compile.py` with `NAME=value` settings.

The digests here are part of compile commands and of compiler cache keys. A change to their input or length
invalidates every user's objects and cache entries.
"""

from pathlib import Path

from torchforge.discovery.fingerprints import compute_compiler_fingerprint, compute_nvcc_fingerprint
from torchforge.resolve.plan import Plan
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_output_signature
from torchforge.runtime.workspace import get_package_copy_path
from torchforge.settings.secrets import get_secret_path

_DIGEST_LENGTH = 12
_CCACHE_SETTINGS = {
    # Without depend mode, ccache hashes only nvcc's device pass and misses an edit to host-only code.
    "CCACHE_DEPEND": "1",
    "CCACHE_DIRECT": "1",
    "CCACHE_CPP2": "1",
    # The modification time of a compiler differs between two installations of it.
    "CCACHE_COMPILERCHECK": "content",
    "CCACHE_SLOPPINESS": "locale",
    "CCACHE_ABSSTDERR": "1",
}
# These have the same path on every machine.
_SYSTEM_DIRECTORIES = (Path("/usr/include"), Path("/usr/lib"))


def get_launcher_variables(plan: Plan) -> dict[str, str]:
    """Return the value of `CMAKE_<LANG>_COMPILER_LAUNCHER` for C, C++ and CUDA."""
    return {
        f"CMAKE_{language}_COMPILER_LAUNCHER": _create_launcher_command(plan, language)
        for language in ("C", "CXX", "CUDA")
    }


def compute_preset_digest(value: object) -> str:
    """Return the digest of the JSON-serializable `value`, at the length that presets and build directories store."""
    return compute_json_digest(value, _DIGEST_LENGTH)


def _create_launcher_command(plan: Plan, language: str) -> str:
    """Return the launcher for `language` as a CMake list."""
    inner_launcher = _select_inner_launcher(plan, language)
    runner = get_package_copy_path(plan.checkout.root) / "runtime/run.py"
    command = [str(plan.machine.python.executable), "-E", "-S", str(runner), "launcher.compile"]
    command += [f"{name}={value}" for name, value in _get_launcher_settings(plan, language, inner_launcher).items()]
    command.append("--")
    if inner_launcher:
        command.append(inner_launcher)
    return ";".join(command)


def _select_inner_launcher(plan: Plan, language: str) -> str:
    """Return the program that forge's launcher wraps: the user's launcher, else ccache, else "" for none."""
    user_launcher = plan.settings.options.get(f"CMAKE_{language}_COMPILER_LAUNCHER")
    if user_launcher:
        return user_launcher.value
    ccache = plan.machine.tools.ccache
    if ccache and plan.settings.is_enabled("USE_CCACHE", default=True):
        return str(ccache.path)
    return ""


def _get_launcher_settings(plan: Plan, language: str, inner_launcher: str) -> dict[str, str]:
    uses_ccache = ";" not in inner_launcher and Path(inner_launcher).name == "ccache"
    # ninja recompiles when a command changes. A compiler replaced in place, or a new CPATH, would change none.
    settings = {"FORGE_TOOLCHAIN": _compute_toolchain_digest(plan)}
    if uses_ccache:
        settings |= _get_ccache_settings(plan, language)
        settings |= _get_remote_cache_settings(plan)
    if uses_ccache or not inner_launcher:
        settings |= _get_farm_settings(plan)
        if language == "CXX" and _uses_precompiled_headers(plan):
            settings["FORGE_PRECOMPILE"] = str(plan.checkout.root)
        if language == "CUDA" and not plan.settings.is_enabled("FORGE_CUDA_STAGES", default=True):
            settings["FORGE_CUDA_STAGES"] = "0"
    if plan.selection.compiler and language != "CUDA":
        settings["FORGE_COMPILER"] = plan.selection.compiler.family
    return settings


def _uses_precompiled_headers(plan: Plan) -> bool:
    return plan.settings.is_enabled("FORGE_PRECOMPILE", default=plan.settings.is_enabled("FORGE_DEV"))


def _get_ccache_settings(plan: Plan, language: str) -> dict[str, str]:
    base_directory = str(plan.checkout.root)
    if "$" in base_directory:
        # ccache would expand a variable there, so this checkout cannot share cache entries with others.
        base_directory = ""
    settings = dict(_CCACHE_SETTINGS)
    settings["CCACHE_BASEDIR"] = base_directory
    settings["CCACHE_NAMESPACE"] = _compute_cache_namespace(plan, language)
    for role, directory in _get_relocatable_directories(plan).items():
        settings[f"FORGE_ROOT_{role}"] = str(directory)
    return settings


def _compute_cache_namespace(plan: Plan, language: str) -> str:
    """Return a digest of the inputs that affect an object file but that ccache does not hash.

    Those are the programs that the compiler driver runs, nvcc's flags from the environment, and the use of
    precompiled headers, which changes the order in which headers are read.
    """
    language_inputs: object = None
    if language == "CXX":
        language_inputs = _uses_precompiled_headers(plan)
    elif language == "CUDA":
        language_inputs = {name: value for name, value in plan.settings.environment.items() if name.startswith("NVCC_")}
    return compute_preset_digest([_get_compiler_fingerprints(plan, language), language_inputs])


def _get_compiler_fingerprints(plan: Plan, language: str) -> list[str]:
    selection = plan.selection
    fingerprints = []
    if selection.compiler:
        fingerprints.append(compute_compiler_fingerprint(selection.compiler.cxx))
        if language == "C":
            fingerprints.append(compute_compiler_fingerprint(selection.compiler.cc, "cc1"))
    if language == "CUDA" and selection.toolkit and selection.cuda_host_compiler:
        fingerprints.append(compute_nvcc_fingerprint(selection.toolkit.nvcc))
        fingerprints.append(compute_compiler_fingerprint(selection.cuda_host_compiler.cxx))
    return fingerprints


def _get_remote_cache_settings(plan: Plan) -> dict[str, str]:
    remote_cache = plan.settings.remote_build.remote_cache
    if not remote_cache:
        return {}
    storage = remote_cache.value
    if plan.settings.remote_build.is_read_only:
        storage += "|read-only=true"
    return {"FORGE_REMOTE_CACHE": storage, "FORGE_REMOTE_CACHE_SECRET": str(get_secret_path(remote_cache.value))}


def _get_farm_settings(plan: Plan) -> dict[str, str]:
    farm = plan.settings.remote_build.farm
    sccache = plan.machine.tools.sccache
    if not farm or not sccache:
        return {}
    return {
        "FORGE_FARM": farm.value,
        "FORGE_FARM_SECRET": str(get_secret_path(farm.value)),
        "FORGE_FARM_PATIENCE": str(plan.settings.remote_build.farm_timeout_seconds),
        "FORGE_COMPILERS": compute_preset_digest(_get_compiler_fingerprints(plan, "CUDA")),
        "FORGE_SCCACHE": str(sccache.path),
    }


def _get_relocatable_directories(plan: Plan) -> dict[str, Path]:
    """Return, by role, the directories outside the checkout that hold headers and whose paths differ between users."""
    selection = plan.selection
    python = plan.machine.python
    directories: dict[str, Path | None] = {}
    if selection.toolkit:
        directories["cuda"] = selection.toolkit.root
    if selection.compiler:
        directories["compiler"] = selection.compiler.cxx.parent.parent
    if selection.cuda_host_compiler:
        directories["host_compiler"] = selection.cuda_host_compiler.cxx.parent.parent
    directories["python"] = python.include_dir
    directories["packages"] = python.site_packages
    directories["numpy"] = python.numpy_include_dir
    for name, library in sorted(selection.libraries.items()):
        directories[name] = library.include_dir
    for index, prefix in enumerate(plan.settings.prefix_path):
        directories[f"prefix{index}"] = Path(prefix)
    fixed_paths = (plan.checkout.root, *_SYSTEM_DIRECTORIES)
    return {
        role: directory
        for role, directory in directories.items()
        if directory and not any(path.is_relative_to(directory) for path in fixed_paths)
    }


def _compute_toolchain_digest(plan: Plan) -> str:
    """Return a digest of the compilers' sizes and times, the library versions, and the search path variables."""
    selection = plan.selection
    programs = [compiler.cxx for compiler in (selection.compiler, selection.cuda_host_compiler) if compiler]
    if selection.toolkit:
        programs.append(selection.toolkit.nvcc)
    program_signatures = [get_output_signature(program) for program in programs]
    # Package managers preserve the modification time of a header, so ninja cannot detect an upgrade by itself.
    library_versions = [library.version for library in selection.libraries.values()]
    environment = {
        name: value for name, value in plan.settings.environment.items() if "PATH" in name or "NVCC_" in name
    }
    return compute_preset_digest([program_signatures, library_versions, environment])

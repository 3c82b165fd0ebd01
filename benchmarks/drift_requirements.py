"""Compares what forge restates about versions, libraries and GPU architectures with a real PyTorch checkout.

    python benchmarks/drift_requirements.py CHECKOUT BUILD_DIRECTORY

BUILD_DIRECTORY is a CPU build that forge has configured. The script prints one line per mismatch, and writes to neither
directory. `upstream_drift.py` calls `check_requirement_assumptions` for each of its commits.
"""

import argparse
import ast
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from torchforge.checkout import magma
from torchforge.checkout.architectures import ARCHITECTURE_MODULE, load_default_names
from torchforge.checkout.release_metadata import read_compatibility_matrix, read_declared_release
from torchforge.checkout.releases import load_releases
from torchforge.checkout.tree import (
    CUDA_HEADER_INCLUDERS,
    Checkout,
    find_required_cuda_headers,
    list_build_files,
    read_checkout,
    read_cmake_code,
)
from torchforge.checkout.version_constraints import load_max_versions, read_enforced_min_versions
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.common.libraries import CMAKE_IDENTIFIERS, LIBRARY_SPECS
from torchforge.common.versions import Version, exceeds_series, format_version, parse_version
from torchforge.diagnose.checks import versions as version_checks
from torchforge.discovery.cuda_releases import load_cuda_releases
from torchforge.discovery.toolkits import COMPONENT_HEADERS
from torchforge.presets import libraries as library_presets
from torchforge.tools import git

# Deliberately looser than the patterns of version_constraints.py, so that it finds a check that they miss.
VERSION_CHECK = re.compile(r"if\s*\(([^()]*?)VERSION_LESS\s+\"?([0-9.]+)[^()]*\)\s*message\s*\(\s*FATAL_ERROR")
VERSION_CHECK_SUBJECTS = {
    "cuda": r"CUDA\w*_VERSION\W*$",
    "cudnn": "CUDNN_VERSION",
    "nccl": "NCCL_VERSION",
    "python": "Python_VERSION",
    "gcc": "GNU.*COMPILER_VERSION",
    "clang": r"\bClang.*COMPILER_VERSION",
}


def check_requirement_assumptions(root: Path, build_directory: Path) -> list[str]:
    """Return one line per mismatch between forge and the checkout at `root`; an empty list if there is none."""
    checkout = read_checkout(root)
    cmake_code = read_cmake_code(list_build_files(root, checkout.package))
    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (build_directory / "CMakeCache.txt").read_text(), re.M))
    return [
        *check_minimums(checkout, cmake_code),
        *check_release_metadata(checkout, cache),
        *check_release_table(checkout),
        *check_ceilings(checkout),
        *check_library_detection(checkout, cmake_code, cache),
        *check_find_module_variables(checkout, cmake_code),
        *check_magma_sources(checkout),
        *check_architectures(checkout, cache["CMAKE_COMMAND"]),
        *check_combinations(checkout),
    ]


def check_minimums(checkout: Checkout, cmake_code: str) -> Iterator[str]:
    minimums = {
        "python": checkout.packaging.min_python_version,
        **read_enforced_min_versions(checkout.root, cmake_code),
    }
    for name, minimum in minimums.items():
        # Trees before 2.13 have no Clang check.
        if not minimum and name != "clang":
            yield f"version_constraints.py: reads no minimum {name} version from the tree"
    for condition, version in VERSION_CHECK.findall(cmake_code):
        for name, subject in VERSION_CHECK_SUBJECTS.items():
            if re.search(subject, condition, re.S) and parse_version(version) > minimums[name]:
                yield (
                    f"version_constraints.py: reads '{format_version(minimums[name])}' as the minimum {name}, "
                    f"but CMake requires {version}"
                )


def check_release_metadata(checkout: Checkout, cache: dict[str, str]) -> Iterator[str]:
    stated = read_declared_release(checkout.root, checkout.version)
    values = {
        "highest Python version": stated.max_python_version,
        "CUDA versions of the wheels": stated.wheel_cuda_versions,
        "documented minimum cuDNN version": stated.min_versions.get("cudnn"),
        "compatibility matrix": read_compatibility_matrix(checkout.root),
    }
    for description, value in values.items():
        if not value:
            yield f"release_metadata.py: reads no {description} from the tree"
    if stated.cxx_standard != cache.get("CMAKE_CXX_STANDARD"):
        yield (
            f"release_metadata.py: reads C++{stated.cxx_standard}, but CMake configured "
            f"C++{cache.get('CMAKE_CXX_STANDARD')}"
        )
    for version in stated.wheel_cuda_versions:
        if parse_version(version) not in load_cuda_releases():
            yield f"cuda_releases.toml: has no row for CUDA {version}, which the tree builds wheels with"


def check_release_table(checkout: Checkout) -> Iterator[str]:
    table = load_releases(checkout.package)
    for version, stated in read_compatibility_matrix(checkout.root).items():
        # The row of the latest release branch changes until that release ships.
        is_provisional = version >= (checkout.version[0], checkout.version[1] - 1)
        row = table.get(version)
        if row is None:
            if version < checkout.version[:2]:
                yield f"releases.toml: has no row for {format_version(version)}, which RELEASE.md lists"
            continue
        recorded = (row.min_versions["python"], row.max_python_version, *row.wheel_cuda_versions)
        expected = (stated.min_versions.get("python", "?"), stated.max_python_version, *stated.wheel_cuda_versions)
        if recorded != expected and not is_provisional:
            yield (
                f"releases.toml: {format_version(version)} has the Python and CUDA versions {recorded}, "
                f"RELEASE.md {expected}"
            )
    # Minimums rise during development, so the row of the tree's own release may be higher than the tree, never lower.
    if own_row := table.get(checkout.version[:2]):
        for name, minimum in own_row.confirmed_min_versions.items():
            if minimum < checkout.version_constraints.min_versions[name]:
                required = format_version(checkout.version_constraints.min_versions[name])
                yield (
                    f"releases.toml: the minimum {name} is {format_version(minimum)}, but the tree requires {required}"
                )


def check_ceilings(checkout: Checkout) -> Iterator[str]:
    ceilings = load_max_versions(checkout.package, checkout.version)
    wheel_versions = read_declared_release(checkout.root, checkout.version).wheel_cuda_versions
    supported = [("cuda", parse_version(version)) for version in wheel_versions]
    for name, version in [*supported, *checkout.version_constraints.min_versions.items()]:
        if exceeds_series(version, ceilings.get(name, ())):
            yield (
                f"max_versions.toml: limits {name} to {format_version(ceilings[name])}, but the tree supports "
                f"{format_version(version)}"
            )


def check_library_detection(checkout: Checkout, cmake_code: str, cache: dict[str, str]) -> Iterator[str]:
    for name, switch in CMAKE_IDENTIFIERS.items():
        is_option = switch.startswith("USE_")
        # cmake_dependent_option leaves a disabled option out of the cache.
        is_declared = switch in cache or re.search(rf"option\(\s*{switch}\s", cmake_code)
        if name not in checkout.dependencies or (is_option and not is_declared):
            yield f"common/libraries.py: the tree has no switch {switch} for {name}"
    included = find_required_cuda_headers(checkout.root)
    for header, source in CUDA_HEADER_INCLUDERS.items():
        if header not in included:
            yield f"tree.py: {source} does not include <{header}>"
    for component in COMPONENT_HEADERS:
        if not checkout.links_cuda_component(component):
            yield f"toolkits.py: the tree does not link the CUDA component {component}"
    if not checkout.nccl_needs_distributed:
        yield "tree.py: finds no dependency of USE_NCCL on USE_DISTRIBUTED"
    if not checkout.bundled_nccl.is_available:
        yield "tree.py: finds no source, submodule or pin for the bundled NCCL"
    for name in ("nvtx3_dir", "USE_SYSTEM_NVTX", "USE_KINETO"):
        if name not in checkout.cmake_identifiers:
            yield f"needs.py: selects packages by {name}, which the tree's CMake does not mention"


def check_find_module_variables(checkout: Checkout, cmake_code: str) -> Iterator[str]:
    code = cmake_code + read_cmake_code(glob_sorted(checkout.root, "cmake/Modules_CUDA_fix/**/*.cmake"))
    search_results = set(re.findall(r"find_(?:path|library)\s*\(\s*(\w+)", code, re.I))
    for library, spec in LIBRARY_SPECS.items():
        for variable in filter(None, (spec.cmake_include_variable, *spec.cmake_library_variables)):
            # FindCUDAToolkit builds these names from a component's name.
            component = re.fullmatch(r"CUDA_(\w+)_LIBRARY", variable)
            if variable not in search_results and not (component and f"CUDA::{component[1]}" in code):
                yield f"common/libraries.py: no find_path or find_library stores {library} in {variable}"
    identifiers = set(re.findall(r"\w+", code))
    for node in ast.walk(ast.parse(Path(library_presets.__file__).read_text())):
        if isinstance(node, ast.Constant) and re.fullmatch(r"[A-Z]+(_[A-Z]+)+", str(node.value)):
            variable = str(node.value)
            if not variable.startswith(("CMAKE_", "FORGE_")) and variable not in identifiers:
                yield f"presets/libraries.py: sets {variable}, which the tree's CMake does not mention"


def check_magma_sources(checkout: Checkout) -> Iterator[str]:
    scanned = {file for pattern in magma.SOURCE_PATTERNS for file in glob_sorted(checkout.root, pattern)}
    if not scanned:
        yield "magma.py: no file matches SOURCE_PATTERNS"
    for name in (git.query(checkout.root, "grep", "-l", "-F", "magma", "--", "aten/src/ATen") or "").splitlines():
        file = checkout.root / name
        if file not in scanned and magma.find_call_conditions(read_text_if_readable(file)):
            yield f"magma.py: {name} calls MAGMA, and SOURCE_PATTERNS does not match it"


def check_architectures(checkout: Checkout, cmake: str) -> Iterator[str]:
    syntax, module = checkout.architecture_syntax, checkout.root / "cmake" / ARCHITECTURE_MODULE
    if not syntax.number_pattern or "common" not in syntax.declared_names:
        yield f"architectures.py: reads no numeric pattern or no common list from {module.name}"
        return
    names = set(re.findall(r'arch_name\W*STREQUAL\s+"([^"]+)"', module.read_text()))
    for name in sorted(names):
        call = f"cuda_select_nvcc_arch_flags(flags {name})"
        expected = evaluate_architecture_module(cmake, module, max(load_cuda_releases()), call, "flags_readable")
        actual = syntax.declared_names.get(name.lower())
        if actual != expected:
            yield f"architectures.py: reads {name} as {actual}, but CMake gives {expected}"
    for name, capabilities in load_default_names().items():
        if name != "common" and syntax.declared_names.get(name, capabilities) != capabilities:
            yield f"architectures.toml: {name} is {capabilities}, but the tree defines {syntax.declared_names[name]}"
    for text in read_declared_release(checkout.root, checkout.version).wheel_cuda_versions:
        release = load_cuda_releases().get(parse_version(text))
        if release is None:
            continue
        for capability in evaluate_architecture_module(
            cmake, module, release.version, "", "CUDA_ALL_GPU_ARCHITECTURES"
        ):
            # The tree's list keeps the architectures that a toolkit has dropped.
            if capability >= release.targets[0] and capability not in release.targets:
                yield f"cuda_releases.toml: {release} lacks {format_version(capability)}, which the tree lists for it"


def evaluate_architecture_module(
    cmake: str, module: Path, cuda: Version, call: str, variable: str
) -> tuple[Version, ...]:
    """Run `module` and then `call` with `cmake -P`, and return the unsuffixed compute capabilities in `variable`."""
    lines = [
        "cmake_minimum_required(VERSION 3.27)",
        f"set(CUDA_VERSION {format_version(cuda)})",
        f'include("{module}")',
    ]
    lines += [call, f'message(STATUS "${{{variable}}}")']
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "evaluate.cmake")
        script.write_text("\n".join(lines))
        output = subprocess.run([cmake, "-P", script], capture_output=True, text=True, check=False).stdout
    return tuple(sorted({(int(major), int(minor)) for major, minor in re.findall(r"([0-9]+)\.?([0-9])\b", output)}))


def check_combinations(checkout: Checkout) -> Iterator[str]:
    table = tomllib.loads(Path(version_checks.__file__).with_name("combinations.toml").read_text())
    for row in table[checkout.package]:
        if format_version(checkout.version) not in SpecifierSet(row["versions"].get(checkout.package, "")):
            continue
        for option in re.findall(r"\b[A-Z]+_\w+", " ".join(row.get("features", ()))):
            if option not in checkout.cmake_identifiers:
                yield f"combinations.toml: {row['finding']} depends on {option}, which the tree does not have"
        if "file" in row and not (checkout.root / row["file"]).exists():
            submodule = "/".join(row["file"].split("/")[:2])
            is_declared = submodule in read_text_if_readable(checkout.root / ".gitmodules")
            if not is_declared or (checkout.root / submodule / ".git").exists():
                yield f"combinations.toml: {row['finding']} reads {row['file']}, which the tree does not have"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("build_directory", type=Path)
    arguments = parser.parse_args()
    if not (arguments.build_directory / "CMakeCache.txt").is_file():
        parser.error(
            f"{arguments.build_directory} has no CMakeCache.txt. Run `forge configure --preset cpu-dev` first."
        )
    mismatches = check_requirement_assumptions(arguments.checkout.resolve(), arguments.build_directory)
    print("\n".join(mismatches) or "No mismatch.")
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())

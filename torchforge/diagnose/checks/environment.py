"""Check the shell and an installed torch for problems that affect extensions or later runs, not PyTorch's build."""

import base64
import csv
import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
lazy import tomllib

from torchforge.checkout.build_outputs import read_built_version
from torchforge.checkout.packaging import parse_requirement_name
from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.common.versions import format_version, parse_version
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks import variables
from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths
from torchforge.discovery.gpus import probe_gpus
from torchforge.discovery.host import read_host
from torchforge.discovery.python import TargetPython
from torchforge.discovery.search_paths import SearchLocation
from torchforge.discovery.symbols import find_strings
from torchforge.discovery.toolkits import Toolkit, inspect_toolkit
from torchforge.resolve.environment import format_pip_command
from torchforge.resolve.plan import Plan

_EXTENSION_BUILDER = "torch/utils/cpp_extension.py"


def check_extension_environment(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check that extensions built in `environ` would be compatible with the build of `plan`."""
    yield from _check_extension_builder(plan.machine.python)
    toolkit = plan.selection.toolkit
    if not toolkit:
        return
    extension_toolkit = _find_extension_toolkit(environ)
    if extension_toolkit and extension_toolkit.version[:2] != toolkit.version[:2]:
        yield create_finding(
            "mixed-cuda-toolkits/path",
            str(extension_toolkit.nvcc),
            version=format_version(extension_toolkit.version[:2]),
            toolkit=toolkit,
            root=toolkit.root,
        )


def check_without_checkout(directory: Path, python: TargetPython, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check the shell, the driver and the torch installed in `python`, for a `directory` outside any project."""
    yield from variables.check_unexpanded_values(variables.get_build_variables(environ))
    yield from _check_extension_builder(python)
    site_directory = next((entry for entry in python.search_path if (entry / "torch/__init__.py").exists()), None)
    if site_directory:
        _, path_findings = remove_foreign_torch_paths(environ, site_directory, "torch")
        yield from path_findings
        yield from _check_installed_cuda_version(site_directory, environ)
        yield from check_abi_flags(site_directory / "torch", environ)
    probe = probe_gpus(environ)
    if probe.problem and probe.gpus:
        yield create_finding("no-gpu-available/some", probe.problem, gpus=", ".join(gpu.name for gpu in probe.gpus))
    elif probe.problem:
        yield create_finding("no-gpu-available", probe.problem)
    yield create_finding("not-a-checkout", directory=directory)


def check_build_isolation(project_root: Path) -> Iterator[Finding]:
    """Check that a project whose `setup.py` imports torch lists it as a build requirement."""
    if "torch" not in map(parse_requirement_name, read_build_requirements(project_root)):
        yield create_finding("build-isolation-hides-torch", setup_py=project_root / "setup.py")


def read_build_requirements(project_root: Path) -> list[str]:
    """Return `build-system.requires`, or [] for a missing or invalid `pyproject.toml`, which setuptools reports."""
    try:
        pyproject = tomllib.loads(read_text_if_readable(project_root / "pyproject.toml"))
        return [str(requirement) for requirement in pyproject["build-system"]["requires"]]
    except KeyError, TypeError, ValueError:
        return []


def check_abi_flags(package_directory: Path, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Compare _GLIBCXX_USE_CXX11_ABI in CFLAGS and CXXFLAGS with the ABI of the torch in `package_directory`."""
    libc10 = package_directory / "lib/libc10.so"
    if not libc10.exists():
        return
    for variable in ("CFLAGS", "CXXFLAGS"):
        definition = re.search("_GLIBCXX_USE_CXX11_ABI=([01])", environ.get(variable, ""))
        if not definition:
            continue
        torch_abi = "1" if find_strings(libc10, rb"__cxx1112basic_string") else "0"
        if definition[1] != torch_abi:
            yield create_finding("cxx11-abi-mismatch", variable=variable, value=definition[1], torch_value=torch_abi)


def _check_extension_builder(python: TargetPython) -> Iterator[Finding]:
    """Compare the installed `cpp_extension.py` with its hash in the wheel's RECORD file.

    Forum posts advise changing `ninja -v` in that file to `ninja --version`, after which nothing is compiled.
    """
    torch = python.distributions.get("torch")
    if not torch:
        return
    file = torch.metadata_directory.parent / _EXTENSION_BUILDER
    for row in csv.reader(read_text_if_readable(torch.metadata_directory / "RECORD").splitlines()):
        if len(row) < 2 or row[0] != _EXTENSION_BUILDER:
            continue
        algorithm, _, recorded_hash = row[1].partition("=")
        if algorithm not in hashlib.algorithms_guaranteed or not file.is_file():
            continue
        actual_hash = base64.urlsafe_b64encode(hashlib.new(algorithm, file.read_bytes()).digest()).decode().rstrip("=")
        if actual_hash != recorded_hash:
            command = format_pip_command(python, "install", "--force-reinstall", "--no-deps", f"torch=={torch.version}")
            evidence = f"Its {algorithm} is {actual_hash}, and RECORD has {recorded_hash}."
            yield create_finding("extension-objects-missing", evidence, file=file, command=command)


def _check_installed_cuda_version(site_directory: Path, environ: Mapping[str, str]) -> Iterator[Finding]:
    version_text = read_text_if_readable(site_directory / "torch/version.py")
    match = re.search(r"""^cuda\b.*= ['"]([0-9.]+)""", version_text, re.MULTILINE)
    if not match:
        return
    torch_cuda = match[1]
    toolkit = _find_extension_toolkit(environ)
    if toolkit and toolkit.version[0] != parse_version(torch_cuda)[0]:
        yield create_finding(
            "mixed-cuda-toolkits/installed",
            f"torch {read_built_version(site_directory, 'torch')} and {toolkit.nvcc}",
            torch_cuda=torch_cuda,
            version=format_version(toolkit.version[:2]),
        )


def _find_extension_toolkit(environ: Mapping[str, str]) -> Toolkit | None:
    """Return the toolkit that `torch.utils.cpp_extension` would select in `environ`."""
    explicit_root = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=environ.get("PATH"))
    if explicit_root:
        location = Path(explicit_root)
    elif nvcc:
        location = Path(nvcc).parent
    else:
        location = Path("/usr/local/cuda")
    toolkit = inspect_toolkit(SearchLocation(location, "the shell"), read_host().processor)
    if toolkit and toolkit.version:
        return toolkit
    return None

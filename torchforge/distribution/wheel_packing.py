"""Packs a built checkout into a wheel. The checkout is only read, so the editable install is unaffected."""

import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from packaging.version import InvalidVersion, Version

from torchforge.checkout.tree import Checkout, read_checkout
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import glob_sorted
from torchforge.diagnose.catalog import format_evidence
from torchforge.discovery.python import TargetPython, inspect_python
from torchforge.distribution.wheel_contents import WheelContents, list_wheel_contents
from torchforge.distribution.wheel_format import WheelMember, format_wheel_metadata, write_wheel
from torchforge.distribution.wheel_verification import VerifiedWheel, verify_wheel
from torchforge.reporter import Reporter
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.elf import read_linkage
from torchforge.tools.process import run_captured

_PATCHELF_TIMEOUT_SECONDS = 600


def create_wheel(configuration: Configuration, output_directory: Path, reporter: Reporter) -> VerifiedWheel:
    """Pack the build of `configuration` into a wheel in `output_directory`, and verify that it imports."""
    if configuration.variables.get("FORGE_DEV") == "ON":
        cause = "This is a -dev build: the wheel will be slow, and may run only on machines like this one."
        fix = "For a wheel to distribute, use a preset without -dev."
        reporter.report_findings([Finding("dev-build-packed", "warning", cause, fix=fix)])
    checkout = read_checkout(configuration.root)
    with reporter.start_activity("Listing the files"):
        contents = list_wheel_contents(configuration, checkout)
    if contents.omitted_files:
        cause = "Files that git does not track, and that this build did not generate, were omitted from the wheel."
        fix = "Run `git add` on the files that belong in the wheel."
        reporter.report_findings(
            [Finding("files-left-out", "warning", cause, format_evidence(contents.omitted_files), fix)]
        )
    python = inspect_python(str(configuration.python.path), "the configuration", os.environ)
    with reporter.start_activity("Packing"):
        pending_wheel = _write_pending_wheel(configuration, checkout, python, contents, output_directory)
    with reporter.start_activity("Verifying the wheel"):
        return verify_wheel(pending_wheel, python, configuration.package, configuration.root)


def get_wheel_version(configuration: Configuration) -> str:
    """Return the normalized version of the wheel.

    That is PYTORCH_BUILD_VERSION from the shell or from `configuration`, or else the checkout's version with a local
    label such as `+cu121`.
    """
    environment = {**configuration.environment, **os.environ}
    explicit_version = environment.get("PYTORCH_BUILD_VERSION")
    cuda = configuration.dependencies["cuda"]
    if explicit_version:
        version = _add_build_number(explicit_version, environment.get("PYTORCH_BUILD_NUMBER") or "1")
    elif cuda:
        major_and_minor = "".join(str(cuda.version).split(".")[:2])
        version = f"{configuration.version}+cu{major_and_minor}"
    else:
        version = f"{configuration.version}+cpu"
    try:
        return str(Version(version))
    except InvalidVersion as error:
        fix = "Set PYTORCH_BUILD_VERSION to a version such as 2.6.0+cu121."
        raise ForgeError("bad-setting", f"'{version}' is not a version that pip accepts.", fix=fix) from error


def get_wheel_tag(python: TargetPython) -> str:
    """Return the compatibility tag for the extension suffix of `python`, which decides who can load the build."""
    match = re.match(r"\.cpython-([0-9]+)(\w*)-(\w+?)-linux", python.extension_suffix)
    if not match:
        cause = f"forge cannot derive a wheel tag from the extension suffix {python.extension_suffix}."
        raise ForgeError("unsupported-platform", cause, fix="Build for CPython: `forge configure --python EXE`.")
    version, abi_flags, processor = match.groups()
    return f"cp{version}-cp{version}{abi_flags}-linux_{processor}"


def _add_build_number(version: str, build_number: str) -> str:
    """Return `version` with a `build_number` above 1 as its post-release number, as upstream does."""
    if build_number in ("0", "1"):
        return version
    public_version, separator, local_label = version.partition("+")
    return f"{public_version}.post{build_number}{separator}{local_label}"


def _write_pending_wheel(
    configuration: Configuration,
    checkout: Checkout,
    python: TargetPython,
    contents: WheelContents,
    output_directory: Path,
) -> Path:
    """Write the wheel into `output_directory`, with a dot before its file name until it has been verified."""
    version = get_wheel_version(configuration)
    tag = get_wheel_tag(python)
    name = f"{configuration.package}-{version}"
    metadata = checkout.build_system.read_metadata(python.executable, configuration.get_build_environment())
    metadata["METADATA"] = re.sub(r"(?m)^Version: .*", f"Version: {version}", metadata["METADATA"], count=1)
    metadata["WHEEL"] = format_wheel_metadata(tag)
    metadata["top_level.txt"] = "".join(f"{package}\n" for package in contents.packages)
    metadata_files = _read_license_files(configuration.root)
    metadata_files |= {file_name: text.encode("utf-8", "surrogateescape") for file_name, text in metadata.items()}
    metadata_members = [WheelMember(f"{name}.dist-info/{path}", content) for path, content in metadata_files.items()]
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".forge-", dir=output_directory) as temporary_directory:
        wheel = Path(temporary_directory, f"{name}-{tag}.whl")
        package_members = _read_package_members(configuration, contents.files, version, Path(temporary_directory))
        write_wheel(wheel, chain(package_members, metadata_members))
        return wheel.replace(output_directory / f".{wheel.name}")


def _read_license_files(root: Path) -> dict[str, bytes]:
    files = [*glob_sorted(root, "LICENSE*"), *glob_sorted(root, "NOTICE*")]
    return {f"licenses/{file.name}": file.read_bytes() for file in files if file.is_file()}


def _read_package_members(
    configuration: Configuration, relative_paths: Iterable[str], version: str, temporary_directory: Path
) -> Iterator[WheelMember]:
    """Yield a member for each of `relative_paths`. They are read one at a time, since libraries can take gigabytes."""
    root = configuration.root
    for relative_path in relative_paths:
        file = root / relative_path
        if file == configuration.package_directory / "version.py":
            content = re.sub(rb"(?m)^__version__ = .*", f"__version__ = {version!r}".encode(), file.read_bytes())
        else:
            content = _read_without_checkout_rpath(file, root, temporary_directory)
        yield WheelMember(str(file.relative_to(root)), content, is_executable=os.access(file, os.X_OK))


def _read_without_checkout_rpath(file: Path, root: Path, temporary_directory: Path) -> bytes:
    """Return the content of `file`, with the directories under `root` removed from its RPATH or RUNPATH, if any."""
    linkage = read_linkage(file)
    search_path = linkage.runpath or linkage.rpath
    retained_path = ":".join(entry for entry in search_path.split(":") if not Path(entry).is_relative_to(root))
    if retained_path == search_path:
        return file.read_bytes()
    if not retained_path:
        options = ["--remove-rpath"]
    elif linkage.runpath:
        options = ["--set-rpath", retained_path]
    else:
        options = ["--force-rpath", "--set-rpath", retained_path]
    patchelf = shutil.which("patchelf", path=sysconfig.get_path("scripts")) or "patchelf"
    patched_file = temporary_directory / "patched"
    result = run_captured([patchelf, *options, "--output", patched_file, file], timeout=_PATCHELF_TIMEOUT_SECONDS)
    if not result.ok:
        raise ForgeError(
            "wheel-broken",
            f"patchelf could not change the library search path of {file}.",
            evidence=result.output,
            fix="Check that the disk has free space, and that patchelf is installed in forge's environment.",
        )
    return patched_file.read_bytes()

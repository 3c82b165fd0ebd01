"""The NVIDIA GPUs that are visible to CUDA programs.

Each probe runs in a child process with a timeout, because a faulty driver hangs its caller.
"""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.directories import TARGET_SCRIPTS_DIRECTORY
from torchforge.common.versions import Version, parse_version
from torchforge.discovery.cuda_releases import load_cuda_releases
from torchforge.tools.process import run_captured

_PROBE_TIMEOUT_SECONDS = 10.0
_PROBES_DIRECTORY = TARGET_SCRIPTS_DIRECTORY / "probes"
# The exit statuses of the probe scripts.
_EXIT_NO_DRIVER = 3
_EXIT_NO_DEVICE = 4
_GPU_ROW = re.compile(
    r"^(?P<uuid>\S+), *(?P<capability>[0-9]+\.[0-9]), *(?P<driver>[^,\n]+), *(?P<name>.*?)[ \t\r]*$", re.M
)
_MIN_MIG_CAPABILITY = (8, 0)


# The field names of these two classes are keys in `.forge/state.json`.
@dataclass(frozen=True)
class Gpu:
    uuid: str
    capability: Version
    name: str


@dataclass(frozen=True)
class GpuProbeResult:
    gpus: tuple[Gpu, ...] = ()
    driver: Version = ()
    """The version of the libcuda that programs load. With `cuda-compat`, it is newer than the kernel module."""
    source: str = ""
    """The probe that listed the GPUs: libcuda, NVML or nvidia-smi."""
    problem: str = ""
    """The first error from an installed driver that failed for some or all of its GPUs."""


def probe_gpus(environ: Mapping[str, str], timeout: float = _PROBE_TIMEOUT_SECONDS) -> GpuProbeResult:
    """Return the GPUs that libcuda lists. If it is missing or fails to initialize, query NVML, then nvidia-smi."""
    visible_devices = environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None and visible_devices.strip() in ("", "-1"):
        return GpuProbeResult()
    first_error = ""
    for source, command in _get_probe_commands(environ).items():
        result = run_captured(command, env=environ, timeout=timeout)
        gpus, driver = parse_gpu_rows(result.stdout)
        error = _GPU_ROW.sub("", result.output).strip().partition("\n")[0]
        is_driver_missing = source != "nvidia-smi" and result.status == _EXIT_NO_DRIVER
        if error and not is_driver_missing and not first_error:
            first_error = f"{source}: {error}"
        # libcuda applies CUDA_VISIBLE_DEVICES itself, so its result is final even if that hides every GPU.
        if source == "libcuda" and (gpus or (result.status == _EXIT_NO_DEVICE and visible_devices)):
            return GpuProbeResult(tuple(gpus), driver, source, first_error)
        if gpus:
            in_bus_order = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" and not error
            visible_gpus = select_visible_gpus(gpus, visible_devices, in_bus_order=in_bus_order)
            return GpuProbeResult(visible_gpus, driver, source, first_error)
    return GpuProbeResult(problem=first_error)


def _get_probe_commands(environ: Mapping[str, str]) -> dict[str, list[str | Path]]:
    commands: dict[str, list[str | Path]] = {
        "libcuda": [sys.executable, "-I", "-S", _PROBES_DIRECTORY / "libcuda.py"],
        "NVML": [sys.executable, _PROBES_DIRECTORY / "nvml.py"],
    }
    nvidia_smi = shutil.which("nvidia-smi", path=environ.get("PATH", os.defpath))
    if nvidia_smi:
        query = "--query-gpu=uuid,compute_cap,driver_version,name"
        commands["nvidia-smi"] = [nvidia_smi, query, "--format=csv,noheader"]
    return commands


def parse_gpu_rows(text: str) -> tuple[list[Gpu], Version]:
    """Return the GPUs and the driver version in the `uuid, capability, driver, name` rows of `text`.

    Other lines are ignored.
    """
    rows = list(_GPU_ROW.finditer(text))
    if not rows:
        return [], ()
    gpus = [Gpu(row["uuid"], parse_version(row["capability"]), row["name"]) for row in rows]
    return gpus, _parse_driver_version(rows[0]["driver"])


def _parse_driver_version(field: str) -> Version:
    """Parse a plain driver version, or the libcuda probe's `<CUDA version> libcuda.so.<suffix>`."""
    cuda_version, separator, suffix = field.partition(" libcuda.so")
    if not separator:
        return parse_version(field)
    file_version = parse_version(suffix.lstrip("."))
    if file_version >= (100,):
        return file_version
    # On Jetson and WSL the suffix is not the driver version, so use the driver that shipped with that CUDA version.
    release = load_cuda_releases().get(parse_version(cuda_version))
    if release is None:
        return ()
    return parse_version(release.driver)


def select_visible_gpus(gpus: Sequence[Gpu], visible_devices: str | None, *, in_bus_order: bool) -> tuple[Gpu, ...]:
    """Apply `visible_devices`, the value of CUDA_VISIBLE_DEVICES, to `gpus`, which are in PCI bus order.

    As in CUDA, the entries are indices or UUID prefixes, and the first entry that matches no GPU ends the list. Unless
    `in_bus_order` is true, CUDA numbers the fastest GPU first, so among different GPUs an index can refer to any.
    """
    if visible_devices is None:
        return tuple(gpus)
    is_index_ambiguous = not in_bus_order and len({gpu.capability for gpu in gpus}) > 1
    visible_gpus: list[Gpu] = []
    for entry in visible_devices.split(","):
        matches = _match_device_entry(gpus, entry.strip(), is_index_ambiguous)
        if not matches:
            break
        visible_gpus += matches
    return tuple(dict.fromkeys(visible_gpus))


def _match_device_entry(gpus: Sequence[Gpu], entry: str, is_index_ambiguous: bool) -> Sequence[Gpu]:
    if re.fullmatch(r"[0-9]{1,4}", entry):
        index = int(entry)
        if index >= len(gpus):
            return []
        if is_index_ambiguous:
            return gpus
        return [gpus[index]]
    if entry.startswith("MIG-"):
        parent_gpus = [gpu for gpu in gpus if gpu.uuid in entry]
        # The UUID of a MIG instance need not identify its GPU. Then every GPU that supports MIG matches.
        return parent_gpus or [gpu for gpu in gpus if gpu.capability >= _MIN_MIG_CAPABILITY]
    if entry.startswith("GPU-"):
        return [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    return []

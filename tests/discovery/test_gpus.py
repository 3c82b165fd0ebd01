import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import create_shared_library, write_script

from torchforge.discovery.gpus import Gpu, GpuProbeResult, parse_gpu_rows, probe_gpus, select_visible_gpus

GPUS = [Gpu("GPU-aa1", (7, 5), "T4"), Gpu("GPU-bb2", (8, 0), "A100"), Gpu("GPU-bb3", (9, 0), "H100")]
NVML_SOURCE = r"""
#include <stdlib.h>
#include <stdio.h>
int nvmlInitWithFlags(unsigned flags) { return getenv("NVML_FAILS") ? 9 : 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "470.82.01") < 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* device) {
  *device = index + 8;
  return index == 0 && getenv("LOST") ? 15 : 0;
}
int nvmlDeviceGetCudaComputeCapability(long device, int* major, int* minor) { *major = device; *minor = 0; return 0; }
int nvmlDeviceGetUUID(long device, char* text, unsigned size) { return snprintf(text, size, "GPU-%ld", device) < 0; }
int nvmlDeviceGetName(long device, char* text, unsigned size) { return snprintf(text, size, "Card %ld", device) < 0; }
"""
# The same two GPUs, fastest first. Like the real library, it applies CUDA_VISIBLE_DEVICES.
LIBCUDA_SOURCE = r"""
#include <stdlib.h>
#include <stdio.h>
#include <string.h>
static int first, count = 2;
int cuInit(unsigned flags) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible) first = atoi(visible), count = 1;
  return getenv("INIT") ? atoi(getenv("INIT")) : first > 1 ? 100 : 0;
}
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_OF_THE_TEST"; return 0; }
int cuDriverGetVersion(int* version) { *version = 11040; return 0; }
int cuDeviceGetCount(int* result) { *result = count; return 0; }
int cuDeviceGet(int* device, int index) { *device = 9 - first - index; return *device == 8 && getenv("LOST"); }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? device : 0;
  return attribute != 75 && attribute != 76;
}
int cuDeviceGetName(char* text, int size, int device) { return snprintf(text, size, "Card %d", device) < 0; }
int cuDeviceGetUuid(char* bytes, int device) { memset(bytes, device, 16); return 0; }
"""


@pytest.fixture(scope="module")
def stub_root(tmp_path_factory):
    """Stubs of the driver's libraries, in one subdirectory for each naming convention."""
    root = tmp_path_factory.mktemp("drivers")
    create_shared_library(root / "standard/libnvidia-ml.so.1", NVML_SOURCE)
    libcuda = create_shared_library(root / "libcuda.so.1", LIBCUDA_SOURCE)
    for name, suffix in {"standard": "470.82.01", "compat": "570.26", "jetson": "1.1"}.items():
        (root / name).mkdir(exist_ok=True)
        (root / name / "libcuda.so.1").symlink_to(shutil.copy(libcuda, root / name / f"libcuda.so.{suffix}"))
    return root


def run_probe(stub_root, subdirectories=("standard",), nvidia_smi_script="exit 9", timeout=60, **variables):
    write_script(stub_root / "bin/nvidia-smi", nvidia_smi_script)
    library_path = ":".join(str(stub_root / name) for name in subdirectories)
    return probe_gpus({"PATH": f"{stub_root}/bin:{os.defpath}", "LD_LIBRARY_PATH": library_path, **variables}, timeout)


def get_gpu_names(result):
    return [gpu.name for gpu in result.gpus]


def test_libcuda_resolves_device_index(stub_root):
    gpu = Gpu("GPU-09090909-0909-0909-0909-090909090909", (9, 0), "Card 9")
    assert run_probe(stub_root, CUDA_VISIBLE_DEVICES="0") == GpuProbeResult((gpu,), (470, 82, 1), "libcuda")
    assert run_probe(stub_root, CUDA_VISIBLE_DEVICES="2").gpus == ()


def test_driver_version_comes_from_loaded_libcuda(stub_root):
    assert run_probe(stub_root, ["compat", "standard"]).driver == (570, 26)


def test_driver_version_on_jetson_comes_from_supported_cuda_version(stub_root):
    result = run_probe(stub_root, ["jetson"])
    assert get_gpu_names(result) == ["Card 9", "Card 8"]
    assert result.driver[0] == 470


@pytest.mark.parametrize(("source", "variables"), [("libcuda", {}), ("NVML", {"INIT": "999"})])
def test_failed_gpu_does_not_hide_working_gpu(stub_root, source, variables):
    result = run_probe(stub_root, LOST="1", **variables)
    assert result.source == source
    assert get_gpu_names(result) == ["Card 9"]
    assert "CUDA_ERROR_OF_THE_TEST" in result.problem


def test_falls_back_to_nvidia_smi_when_both_libraries_fail(stub_root):
    script = "echo 'Unable to determine the device handle'; echo 'GPU-1, 8.9, 535.1, NVIDIA RTX 4090, D'; exit 15"
    result = run_probe(stub_root, nvidia_smi_script=script, INIT="803", NVML_FAILS="1")
    assert result.source == "nvidia-smi"
    assert result.gpus == (Gpu("GPU-1", (8, 9), "NVIDIA RTX 4090, D"),)


def test_device_index_without_libcuda_is_exact_only_in_bus_order(stub_root):
    variables = {"INIT": "34", "CUDA_VISIBLE_DEVICES": "0"}
    assert get_gpu_names(run_probe(stub_root, **variables)) == ["Card 8", "Card 9"]
    assert get_gpu_names(run_probe(stub_root, CUDA_DEVICE_ORDER="PCI_BUS_ID", **variables)) == ["Card 8"]


def test_hung_driver_times_out(tmp_path):
    for name, function in {"libcuda.so.1": "cuInit", "libnvidia-ml.so.1": "nvmlInitWithFlags"}.items():
        create_shared_library(tmp_path / name, f"int pause(void); int {function}(int flags) {{ return pause(); }}")
    result = run_probe(tmp_path, ["."], nvidia_smi_script="sleep 600", timeout=0.3)
    assert result.gpus == ()
    assert "timed out" in result.problem


@pytest.mark.parametrize(
    ("visible_devices", "expected_names"),
    [
        (None, ["T4", "A100", "H100"]),
        ("2,0", ["H100", "T4"]),
        ("1,7,0", ["A100"]),
        ("GPU-aa", ["T4"]),
        ("MIG-x", ["A100", "H100"]),
        ("no", []),
    ],
)
def test_applies_cuda_visible_devices(visible_devices, expected_names):
    assert [gpu.name for gpu in select_visible_gpus(GPUS, visible_devices, in_bus_order=True)] == expected_names


@given(st.lists(st.sampled_from(GPUS), max_size=4), st.text(alphabet="abc ,.\n[]N/A", max_size=30))
def test_row_parser_ignores_surrounding_text(gpus, noise):
    rows = "".join(f"{gpu.uuid}, {gpu.capability[0]}.{gpu.capability[1]}, 550.1, {gpu.name}\r\n" for gpu in gpus)
    assert parse_gpu_rows(f"{noise}\n{rows}{noise}")[0] == gpus

"""Prints the GPUs that NVML lists, in nvidia-smi's CSV format. It runs under forge's Python."""

import sys

import pynvml

EXIT_NO_DRIVER = 3


def format_gpu_row(index: int, driver_version: str) -> str:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    uuid = pynvml.nvmlDeviceGetUUID(device)
    name = pynvml.nvmlDeviceGetName(device)
    return f"{uuid}, {major}.{minor}, {driver_version}, {name}\n"


def main() -> None:
    try:
        pynvml.nvmlInit()
        driver_version = pynvml.nvmlSystemGetDriverVersion()
        device_count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        sys.stderr.write(f"{error}\n")
        sys.exit(EXIT_NO_DRIVER if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else 1)
    for index in range(device_count):
        try:
            sys.stdout.write(format_gpu_row(index, driver_version))
        except pynvml.NVMLError as error:
            sys.stderr.write(f"GPU {index}: {error}\n")


if __name__ == "__main__":
    main()

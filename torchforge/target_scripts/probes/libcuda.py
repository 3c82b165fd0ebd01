"""Prints the GPUs that libcuda exposes to a CUDA program, in nvidia-smi's CSV format. It runs under forge's Python.

The driver column has the highest CUDA version that the driver supports, a space, and the name of the loaded file.
"""

import ctypes
import re
import sys
import uuid

EXIT_NO_DRIVER = 3
EXIT_NO_DEVICE = 4
_CUDA_ERROR_NO_DEVICE = 100
_ATTRIBUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_CAPABILITY_MINOR = 76


def call_function(libcuda: ctypes.CDLL, function_name: str, *arguments: object) -> None:
    """Call a function of the driver API. If it fails, raise OSError with its status as `errno`."""
    status = libcuda[function_name](*arguments)
    if status:
        error_name = ctypes.c_char_p()
        libcuda.cuGetErrorName(status, ctypes.byref(error_name))
        raise OSError(status, f"{function_name} returned {(error_name.value or b'an error').decode()} ({status})")


def query_integer(libcuda: ctypes.CDLL, function_name: str, *arguments: int) -> int:
    """Return the integer that a function of the driver API stores through its first parameter."""
    result = ctypes.c_int()
    call_function(libcuda, function_name, ctypes.byref(result), *arguments)
    return result.value


def read_libcuda_file_name() -> str:
    """Return the real name of the loaded libcuda, which usually ends in the driver version."""
    with open("/proc/self/maps", "rb") as maps:
        match = re.search(rb"/(libcuda\.so[.0-9]*)", maps.read())
    if match is None:
        return ""
    return match[1].decode()


def format_gpu_row(libcuda: ctypes.CDLL, index: int, driver: str) -> str:
    device = query_integer(libcuda, "cuDeviceGet", index)
    major = query_integer(libcuda, "cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MAJOR, device)
    minor = query_integer(libcuda, "cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MINOR, device)
    name_buffer = ctypes.create_string_buffer(256)
    call_function(libcuda, "cuDeviceGetName", name_buffer, len(name_buffer), device)
    uuid_buffer = ctypes.create_string_buffer(16)
    call_function(libcuda, "cuDeviceGetUuid", uuid_buffer, device)
    name = name_buffer.value.decode(errors="replace")
    return f"GPU-{uuid.UUID(bytes=uuid_buffer.raw)}, {major}.{minor}, {driver}, {name}\n"


def main() -> None:
    try:
        libcuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit(EXIT_NO_DRIVER)
    try:
        call_function(libcuda, "cuInit", 0)
        device_count = query_integer(libcuda, "cuDeviceGetCount")
        encoded_version = query_integer(libcuda, "cuDriverGetVersion")
    except OSError as error:
        sys.stderr.write(f"{error.strerror}\n")
        sys.exit(EXIT_NO_DEVICE if error.errno == _CUDA_ERROR_NO_DEVICE else 1)
    driver = f"{encoded_version // 1000}.{encoded_version % 1000 // 10} {read_libcuda_file_name()}"
    for index in range(device_count):
        try:
            row = format_gpu_row(libcuda, index, driver)
        except OSError as error:
            sys.stderr.write(f"GPU {index}: {error.strerror}\n")
        else:
            sys.stdout.write(row)


if __name__ == "__main__":
    main()

import os


def cuda_arch_flags():
    supported_arches = ["7.5", "8.0", "8.6", "9.0", "9.0a", "10.0", "12.0"]
    requested_arches = os.environ["TORCH_CUDA_ARCH_LIST"].split(";")
    if unsupported_arches := [
        entry for entry in requested_arches if entry.removesuffix("+PTX") not in supported_arches
    ]:
        raise ValueError(f"Unknown CUDA arch ({unsupported_arches[0]}) or GPU not supported")
    return [f"-arch=sm_{entry.removesuffix('+PTX').replace('.', '')}" for entry in requested_arches]

import platform
from dataclasses import replace

from fake_machine import RECENT_EXAMPLE, FakeMachine
from support import create_fake_toolkit, run_command, write_file

from torchforge.presets.extensions import add_extension_cuda_variables

CUDA_TARGET = {"x86_64": "x86_64-linux", "aarch64": "sbsa-linux"}[platform.machine()]


def test_extensions_get_cuda_home_and_architectures_that_cpp_extension_accepts(tmp_path):
    machine = FakeMachine.from_recent_example(tmp_path)
    conda_toolkit = create_fake_toolkit(machine.usr_local / "cuda", sdk_subdirectory=f"targets/{CUDA_TARGET}")
    source = (RECENT_EXAMPLE / "tinytorch/utils/cpp_extension.py").read_text()
    cpp_extension = write_file(machine.root / "torch/utils/cpp_extension.py", source)
    configuration = replace(machine.create_plan().configuration, cuda_arch_list="8.6(8.0);9.0a;12.0f;12.1")

    environment = add_extension_cuda_variables({"CUDA_HOME": "/elsewhere"}, configuration)
    cuda_home = configuration.records_directory / "cuda-home"
    assert (cuda_home / "bin").resolve() == conda_toolkit / "bin"
    assert (cuda_home / "include/cuda_runtime_api.h").exists()
    assert environment == {"CUDA_HOME": str(cuda_home), "TORCH_CUDA_ARCH_LIST": "8.6;9.0a;12.0+PTX"}
    script = "import cpp_extension; cpp_extension.cuda_arch_flags()"
    run_command(machine.python.executable, "-Bc", script, cwd=cpp_extension.parent, env=environment)

    user_environment = add_extension_cuda_variables({"TORCH_CUDA_ARCH_LIST": "7.5"}, configuration)
    assert user_environment["TORCH_CUDA_ARCH_LIST"] == "7.5"

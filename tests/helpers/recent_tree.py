"""A small checkout that declares its MAGMA calls, NCCL minimum and GPU architectures as PyTorch 2.16 does."""

from fake_machine import FakeMachine
from support import create_fake_toolkit, create_pytorch_skeleton, write_file

from torchforge.checkout.architectures import ARCHITECTURE_MODULE
from torchforge.checkout.version_constraints import NCCL_HEADER

LINALG_SOURCE = "aten/src/ATen/native/cuda/linalg/BatchLinearAlgebra.cpp"
_GUARDED_MAGMA_CALLS = """
#if AT_MAGMA_ENABLED()
void start() { magma_init(); report(magma_strerror(0), "magma_dgesv(a) failed"); }  // not magma_sgesv(a)
#  ifdef USE_ROCM
void solve() { magmablas_dtrsm(a); }
#  endif
#  if defined(CUSOLVER_VERSION) && \\
      CUSOLVER_VERSION >= 11702
void eigenvalues() { use_cusolver(); }
#  else
void eigenvalues() { magma_dgeev(a); }
#  endif
#endif
"""
_ARCHITECTURE_DEFINITIONS = """
set(CUDA_COMMON_GPU_ARCHITECTURES "8.0")
list(APPEND CUDA_COMMON_GPU_ARCHITECTURES "9.0" "10.3a" "10.7")
if(${arch_name} STREQUAL "Ampere")
  set(arch_bin 8.0)
elseif(${arch_name} STREQUAL "Rubin")
  set(arch_bin 10.7)
endif()
"""
CUDA_132_TARGETS = "75 80 86 89 90 100 103 120 121"


def create_machine_with_recent_tree(directory):
    machine = FakeMachine(directory)
    create_pytorch_skeleton(machine.root, "2.17.0a0")
    write_file(machine.root / LINALG_SOURCE, _GUARDED_MAGMA_CALLS)
    write_file(machine.root / "cmake" / ARCHITECTURE_MODULE, _ARCHITECTURE_DEFINITIONS)
    assertion = 'static_assert(\n  NCCL_VERSION_CODE >= NCCL_VERSION(2, 23, 0),\n  "too old");\n'
    write_file(machine.root / NCCL_HEADER, assertion)
    return machine


def install_fake_toolkit(
    machine: FakeMachine, version="13.2.51", cusolver_version=(12, 1, 0), targets=CUDA_132_TARGETS
):
    root = create_fake_toolkit(machine.usr_local / "cuda", version, targets)
    components = zip(("MAJOR", "MINOR", "PATCH"), cusolver_version, strict=True)
    header = "".join(f"#define CUSOLVER_VER_{name} {number}\n" for name, number in components)
    write_file(root / "include/cusolver_common.h", header)

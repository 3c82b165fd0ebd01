"""The launcher compiles CUDA sources with the stages of a real nvcc."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import REPOSITORY, run_command, write_file, write_script

from torchforge.runtime.elf import ElfFile
from torchforge.runtime.launcher.invocation import FAST_DEVICE_CODE_FLAG, read_dependencies

LAUNCHER = (sys.executable, "-E", "-S", REPOSITORY / "torchforge/runtime/run.py", "launcher.compile")
FLAGS = ("-std=c++17", "-gencode=arch=compute_90,code=sm_90", "-Xcompiler=-Wall,-Wextra")
KERNELS = Path(__file__).with_name("kernels.cu").read_text()
WRAPPED_FUNCTIONS = (
    "RegisterFatBinary",
    "RegisterFatBinaryEnd",
    "UnregisterFatBinary",
    "RegisterFunction",
    "RegisterVar",
)

pytestmark = [pytest.mark.slow, pytest.mark.nvcc]


class CudaProject:
    def __init__(self, directory, toolkit_root):
        self.directory = directory
        self.nvcc = toolkit_root / "bin/nvcc"
        self.object_path = directory / "a.o"
        self.write_header(3)

    def write_header(self, scale):
        write_file(self.directory / "my headers/scale.h", f"#define SCALE {scale}\n")

    def compile_source(self, text, *flags, check=True):
        write_file(self.directory / "a.cu", text)
        stage_log = write_file(self.directory / "stages")
        command = [self.nvcc, *FLAGS, "-Imy headers", *flags, "-MD", "-MF", "a.d", "-c", "a.cu", "-o", "a.o"]
        settings = [f"FORGE_CUDA_STAGE_LOG={stage_log}", "FORGE_LOCAL_JOBS=2"]
        return run_command(*LAUNCHER, *settings, "--", *command, cwd=self.directory, check=check)

    def compile_with_plain_nvcc(self, *flags):
        command = [self.nvcc, *FLAGS, "-Imy headers", *flags, "-MD", "-MF", "plain.d", "-c", "a.cu", "-o", "plain.o"]
        return run_command(*command, cwd=self.directory, check=False)

    def count_stages(self):
        """Return how often the last compile ran each program. The host compiler is counted by its output's suffix."""
        rows = [line.split("\t") for line in (self.directory / "stages").read_text().splitlines()]
        return Counter(Path(row[1]).suffix if row[1].endswith((".ii", ".o", ".gch")) else row[0] for row in rows)

    def run_program(self, *link_arguments):
        run_command(self.nvcc, "-Wno-deprecated-gpu-targets", "a.o", *link_arguments, cwd=self.directory)
        return run_command("./a.out", cwd=self.directory, check=False)

    def read_kernel_code(self, object_name="a.o"):
        """Return the distinct (section name, machine code) pairs of all modules, which must not be compressed."""
        data = ElfFile(self.directory / object_name).read_section(".nv_fatbin")
        code = set()
        for match in re.finditer(rb"\x7fELF", data):
            cubin_path = self.directory / f"{object_name}.{match.start()}.cubin"
            cubin_path.write_bytes(data[match.start() :])
            cubin = ElfFile(cubin_path)
            names = re.findall(rb"\0(\.text\.[^\0]+)", cubin.read_section(".shstrtab"))
            code.update((name, cubin.read_section(name.decode())) for name in names)
        return code


@pytest.fixture
def project(tmp_path, real_toolkit):
    return CudaProject(tmp_path, real_toolkit[0])


def test_modules_match_plain_nvcc_and_edits_rerun_only_their_stages(project):
    assert project.compile_source(KERNELS, "-lineinfo").stderr == ""
    assert project.count_stages()["ptxas"] == 6
    project.compile_with_plain_nvcc("-lineinfo")
    original_code = project.read_kernel_code()
    assert len(original_code) == 7
    assert original_code == project.read_kernel_code("plain.o")
    dependencies = read_dependencies(project.directory / "a.d")
    assert "my headers/scale.h" in dependencies
    assert sorted(dependencies) == sorted(read_dependencies(project.directory / "plain.d"))

    run_command("g++", "-c", Path(__file__).with_name("recording_runtime.cpp"), cwd=project.directory)
    wrap_option = "-Xlinker=" + ",".join(["--wrap=main", *(f"--wrap=__cuda{name}" for name in WRAPPED_FUNCTIONS)])
    rows = [line.split() for line in project.run_program("recording_runtime.o", wrap_option).stdout.splitlines()]
    assert [row[2] for row in rows] == ["defined"] * 9
    fatbins = {name: fatbin for name, fatbin, _ in rows}
    assert len(set(fatbins.values())) == 6
    assert (
        fatbins["counter"] == fatbins["offsets"] == fatbins["_Z12read_counterPi"] == fatbins["_Z17increment_counterPi"]
    )

    source = KERNELS.replace("+= offsets[1]", "-= offsets[1]")
    project.compile_source(source, "-lineinfo")
    stages = project.count_stages()
    assert (stages["ptxas"], stages[".o"]) == (1, 0)
    assert [name for name, _ in project.read_kernel_code() - original_code] == [b".text._Z17increment_counterPi"]

    project.compile_source(source.replace("return 77", "return 78").replace("!= cudaSuccess", "|| true"), "-lineinfo")
    stages = project.count_stages()
    assert (stages["ptxas"], stages[".gch"], stages[".o"]) == (0, 1, 1)
    assert project.run_program().returncode == 78

    project.write_header(4)
    project.compile_source(source, "-lineinfo")
    assert len(project.read_kernel_code() - original_code) == 6


def test_source_error_is_reported_like_nvcc_does(project):
    result = project.compile_source("__global__ void f() { undefined(); }", check=False)
    expected = project.compile_with_plain_nvcc()
    assert (result.returncode, result.stderr) == (expected.returncode, expected.stdout + expected.stderr)
    assert not project.object_path.exists()


def test_kernel_beyond_stack_limit_is_compiled_again_with_optimization(project):
    if "--Ofast-compile" not in run_command(project.nvcc, "--help").stdout:
        pytest.skip("needs an nvcc with fast compile")
    source = "__device__ void g(int* a) { *a = 5; }\n__global__ void f(int* p) { int a[SIZE]; g(a + 1); *p = a[1]; }"
    assert project.compile_source(source, FAST_DEVICE_CODE_FLAG, "-DSIZE=3").stderr == ""
    assert project.count_stages()["cicc"] == 1
    unoptimized_code = project.read_kernel_code()
    assert project.compile_source(source, FAST_DEVICE_CODE_FLAG, "-DSIZE=3000").stderr == ""
    assert project.count_stages()["cicc"] == 2
    optimized_code = project.read_kernel_code()
    assert optimized_code != unoptimized_code
    project.compile_source(source, FAST_DEVICE_CODE_FLAG, "-DSIZE=3", "-DFORGE_OPTIMIZE")
    assert project.read_kernel_code() == optimized_code


def test_unknown_stage_runs_plain_nvcc_and_warns_once(project):
    script = 'case "$*" in *--dryrun*) echo "#$ new-stage a.cu";; *) touch a.o;; esac'
    project.nvcc = write_script(project.directory / "nvcc", script)
    assert "it runs new-stage" in project.compile_source("").stderr
    assert project.object_path.exists()
    assert project.compile_source("").stderr == ""


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), (FAST_DEVICE_CODE_FLAG,)])
def test_kernels_compute_expected_values(project, flags):
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("needs an NVIDIA GPU")
    project.compile_source(KERNELS, "-gencode=arch=compute_80,code=[sm_80,compute_80]", *flags)
    result = project.run_program()
    assert (result.returncode, result.stdout) == (0, "wrong results: 0\n")

"""Builds through a real scheduler and two real workers."""

import os
import re
import shutil
import signal
import stat
from typing import NamedTuple

import pytest
from services import TOKEN, count_compiles_by_worker, find_free_port, find_secret_leaks
from support import run_command, wait_until, write_file, write_script

from torchforge.discovery.services import query_farm_status
from torchforge.discovery.tools import find_tools

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("runtime_directory")]
ADD_KERNEL = "aten/src/ATen/native/cpu/AddKernel.cpp"
CUDA_HOOKS = "aten/src/ATen/native/cuda/Hooks.cu"
ADD_EXPRESSION = "_C.add([1], [2], False)"


class ObjectCounts(NamedTuple):
    total: int
    cached: int
    remote: int
    local: int


def configure_with_farm(project, farm, *arguments, preset="cpu"):
    return project.run_forge_json("configure", "--preset", preset, *farm.flags, *arguments)


def parse_object_counts(output):
    summary = re.search(r"(\d+) objects?, (\d+) from the cache \(\d+ shared\), (\d+) remote, (\d+) local", output)
    return ObjectCounts(*map(int, summary.groups()))


def find_farm_warnings(output):
    return re.findall(r"warning: .*\[farm-[a-z-]+\]", output)


def get_cuda_runtime_version(project):
    return project.evaluate_expression("tinytorch.cuda_info()")["runtime"]


def list_small_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and path.stat().st_size < 10**4]


@pytest.mark.nvcc
def test_workers_compile_current_cxx_and_cuda_sources(example, farm, real_toolkit, runtime_directory):
    toolkit_root, cuda_preset = real_toolkit
    cuda_arguments = ["--cuda", toolkit_root, "--cudnn", "off"]
    plan = configure_with_farm(example, farm, *cuda_arguments, preset=f"{cuda_preset}-sm90")
    assert (plan["farm"]["url"], plan["jobs_origin"]) == (farm.url, "farm")

    cxx_sources = [
        path for path in sorted(example.root.glob("aten/src/ATen/**/*.cpp")) if "test" not in path.parent.name
    ]
    cxx_build = example.run_forge("build", "--compile-only", "-j", "3", *cxx_sources)
    cxx_compiles = count_compiles_by_worker(runtime_directory)
    assert cxx_compiles.keys() == {worker.port for worker in farm.workers}
    counts = parse_object_counts(cxx_build.stdout)
    assert counts.remote == counts.total == sum(cxx_compiles.values())

    cuda_build = example.run_forge("build", "--compile-only", *example.root.glob("aten/src/ATen/native/cuda/*.cu"))
    assert parse_object_counts(cuda_build.stdout) == ObjectCounts(total=2, cached=0, remote=2, local=0)
    assert all(count > cxx_compiles[port] for port, count in count_compiles_by_worker(runtime_directory).items())
    assert find_farm_warnings(cxx_build.stderr + cuda_build.stderr + example.run_forge("build").stderr) == []
    assert b"sm_90" in (example.root / "tinytorch/lib/libtinytorch_cuda.so").read_bytes()
    assert example.evaluate_expression(ADD_EXPRESSION) == [3]

    # An edit of host-only code, and its revert.
    example.replace_text(CUDA_HOOKS, "= CUDART_VERSION", "= 4242")
    assert parse_object_counts(example.run_forge("build").stdout).remote == 1
    assert get_cuda_runtime_version(example) == 4242
    example.run_git("checkout", ".")
    assert parse_object_counts(example.run_forge("build").stdout) == ObjectCounts(total=1, cached=1, remote=0, local=0)
    assert get_cuda_runtime_version(example) != 4242

    # A flag that nvcc reads from the environment.
    example.replace_text(CUDA_HOOKS, "= CUDART_VERSION", "= TEST_VALUE")
    for value in (1, 2):
        variables = ["-D", f"NVCC_APPEND_FLAGS=-DTEST_VALUE={value}", "-D", "USE_CCACHE=0"]
        configure_with_farm(example, farm, *cuda_arguments, *variables, preset=f"{cuda_preset}-sm90")
        assert parse_object_counts(example.run_forge("build").stdout).remote > 0
        assert get_cuda_runtime_version(example) == value


def test_build_warns_once_and_succeeds_when_worker_or_scheduler_dies(example, farm):
    def build_and_kill_server(server, min_running_jobs):
        with example.start_forge("build", CCACHE_RECACHE=1) as build:
            wait_until(lambda: query_farm_status(farm.url, "").busy >= min_running_jobs)
            server.kill()
            output = build.communicate()[0]
        assert build.returncode == 0, output
        assert len(find_farm_warnings(output)) == 1, output
        assert example.evaluate_expression(ADD_EXPRESSION) == [3]
        return parse_object_counts(output)

    configure_with_farm(example, farm)
    counts = build_and_kill_server(farm.workers[0], min_running_jobs=2)
    assert counts.remote > 0
    assert counts.local > 0

    for path in example.root.glob("build/**/AddKernel*.o"):
        path.unlink()
    build_and_kill_server(farm.scheduler, min_running_jobs=1)

    example.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + 1")
    # A new settings file makes forge reconfigure, which detects the same outage as the build does.
    write_file(example.root / "forge.toml")
    result = example.run_forge("build")
    assert len(find_farm_warnings(result.stderr)) == 1
    counts = parse_object_counts(result.stdout)
    assert counts.local == counts.total > 0
    assert example.evaluate_expression(ADD_EXPRESSION) == [4]


def test_timed_out_worker_cannot_overwrite_newer_local_object(example, farm):
    configure_with_farm(example, farm, "-D", "FORGE_FARM_PATIENCE=1")
    for worker in farm.workers:
        worker.send_signal(signal.SIGSTOP)
    result = example.run_forge("build", "--compile-only", ADD_KERNEL)
    (warning,) = find_farm_warnings(result.stderr)
    assert "is slower than this machine" in warning
    assert parse_object_counts(result.stdout).remote == 0

    example.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + 1")
    example.run_forge("build", "--compile-only", ADD_KERNEL)
    local_objects = {path: path.read_bytes() for path in example.root.glob("build/**/AddKernel*.o")}
    for worker in farm.workers:
        worker.send_signal(signal.SIGCONT)
    example.run_forge("build")
    wait_until(lambda: not query_farm_status(farm.url, "").busy)
    assert {path: path.read_bytes() for path in local_objects} == local_objects
    assert example.evaluate_expression(ADD_EXPRESSION) == [4]


def test_presets_use_farm_without_leaking_secrets(example, farm, runtime_directory, tmp_path):
    plan = configure_with_farm(example, farm)
    local_job_count = example.run_forge_json("configure", "--dry-run")["jobs"]
    assert example.read_presets()["buildPresets"][0]["jobs"] == plan["jobs"] > local_job_count
    environment = {name: os.environ[name] for name in ("CCACHE_DIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR")}
    environment |= {"PATH": os.defpath, "CLOUD_KEY": "not-for-workers"}
    run_command(find_tools(os.environ).cmake.path, "--build", "--preset", "cpu", cwd=example.root, env=environment)
    assert sum(count_compiles_by_worker(runtime_directory).values()) > 3

    # The sccache server is restarted if its log was deleted.
    example.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + 0")
    next(runtime_directory.glob("*/*/log")).unlink()
    assert parse_object_counts(example.run_forge("build").stdout).local == 0

    # A compile error is not reported as a failure of the farm.
    example.replace_text(ADD_KERNEL, "+ right[i]", "+ undeclared_name[i]")
    failed_build = example.run_forge("build", check=False)
    assert failed_build.returncode == 1
    assert "undeclared_name" in failed_build.stdout + failed_build.stderr
    assert find_farm_warnings(failed_build.stderr) == []

    results = [
        failed_build,
        example.run_forge("status", "--json"),
        example.run_forge("doctor", "--report", "--no-audit"),
    ]
    logs = [path.read_text() for path in (*runtime_directory.glob("*/*/log"), *farm.directory.glob("*.log"))]
    outputs = [str(plan), *logs, *(result.stdout + result.stderr for result in results)]
    # The rest of the token can appear in escaped forms.
    token_prefix = TOKEN[:5]
    assert find_secret_leaks(token_prefix, example, *outputs) == []
    assert find_secret_leaks("not-for-workers", example, *outputs) == []
    token_files = [
        path
        for directory in (tmp_path / "config", runtime_directory, farm.directory)
        for path in list_small_files(directory)
        if token_prefix.encode() in path.read_bytes()
    ]
    assert len(token_files) >= 6
    assert {stat.S_IMODE(path.stat().st_mode) for path in token_files} == {0o600}


def test_local_fallback_respects_local_job_limit(example, tmp_path):
    lock_directory = tmp_path / "compiler-running"
    overlap_marker = tmp_path / "overlap"
    compiler = write_script(
        tmp_path / "bin/g++",
        'case "$*" in *" -MD "*) ;; *) exec g++ "$@";; esac\n'
        f"mkdir {lock_directory} || touch {overlap_marker}\n"
        f'{shutil.which("g++")} "$@"; status=$?\n'
        f"rmdir {lock_directory}\n"
        "exit $status",
    )
    unreachable_farm = f"127.0.0.1:{find_free_port()}"
    example.run_forge("configure", "--farm", unreachable_farm, "-D", f"CXX={compiler}", FORGE_FARM_TOKEN=TOKEN)
    # One core limits the local jobs to one, as a small amount of memory would.
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(original_cores)])
    try:
        assert parse_object_counts(example.run_forge("build", "-j", "50").stdout).local > 3
    finally:
        os.sched_setaffinity(0, original_cores)
    assert not overlap_marker.exists()

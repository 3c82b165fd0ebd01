"""Compile one CUDA source in stages, with a thread for each chain of stages that can run beside the others."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import NamedTuple

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import read_bytes_or_empty, write_atomically
from torchforge.runtime.launcher import circuit_breaker
from torchforge.runtime.launcher.cuda import host_object, resource_limits, stage_cache
from torchforge.runtime.launcher.cuda.dependencies import write_dependencies
from torchforge.runtime.launcher.cuda.job_slots import JobSlots
from torchforge.runtime.launcher.cuda.partition import MAX_MODULE_COUNT, partition_kernels
from torchforge.runtime.launcher.cuda.stage_plan import (
    StageCommand,
    StagePlan,
    UnknownStagesError,
    is_supported_command,
    query_stage_plan,
)
from torchforge.runtime.launcher.cuda.stage_runner import StageFailedError, StageRunner, store_outputs
from torchforge.runtime.launcher.invocation import FAST_DEVICE_CODE_FLAG, get_option_value, try_lock

_FINDING_KIND = "nvcc-stages-unknown"
_WORK_DIRECTORY = f"{stage_cache.CUDA_DIRECTORY}/work"
_FAST_COMPILE_OPTION = "--Ofast-compile=max"
_OPTIMIZATION_CHOICE = re.compile(r"-DFORGE_OPTIMIZE|-G|--device-debug|(-Ofc|--Ofast-compile|--?dopt)(=.*)?")
_GENERATE_MODULE_ID_OPTION = "--gen_module_id_file"


class _OptimizationRequiredError(Exception):
    """nvcc has no fast compile, or an unoptimized kernel might need more registers or stack than its launch allows."""


class _PackedModule(NamedTuple):
    fatbin: bytes
    diagnostics: bytes


def try_compile_in_stages(command: list[str]) -> int | None:
    """Compile with the stages of the nvcc `command` and return the exit status, or None if nvcc itself has to run."""
    if not is_supported_command(command):
        return None
    try:
        with _lock_work_directory(get_option_value(command, "-o")) as work_directory:
            if FAST_DEVICE_CODE_FLAG in command and not any(map(_OPTIMIZATION_CHOICE.fullmatch, command)):
                with contextlib.suppress(_OptimizationRequiredError):
                    return _run_stages(command, work_directory, is_fast=True)
            return _run_stages(command, work_directory, is_fast=False)
    except UnknownStagesError as error:
        cause = f"forge does not know the stages of {command[0]} ({error}), so it runs nvcc without its stage cache."
        circuit_breaker.warn_once(_FINDING_KIND, cause)
    except OSError:
        pass  # For example, the disk can have space for an object but not for the stage cache.
    return None


@contextlib.contextmanager
def _lock_work_directory(object_path: str) -> Iterator[str]:
    """Yield an empty directory. Its path is in the stages' outputs, so it is the same for each compile of an object."""
    work_directory = f"{_WORK_DIRECTORY}/{compute_digest(object_path)}"
    os.makedirs(_WORK_DIRECTORY, exist_ok=True)
    descriptor = try_lock(f"{work_directory}.lock")
    if descriptor is None:
        raise BlockingIOError(f"another process is compiling {object_path}")
    try:
        shutil.rmtree(work_directory, ignore_errors=True)
        os.mkdir(work_directory)
        yield work_directory
    finally:
        shutil.rmtree(work_directory, ignore_errors=True)
        os.close(descriptor)
        stage_cache.evict_least_recently_used()


def _run_stages(command: list[str], work_directory: str, *, is_fast: bool) -> int | None:
    """Return the exit status, or None if nvcc itself has to run. `is_fast` may raise _OptimizationRequiredError."""
    plan = query_stage_plan([*command, _FAST_COMPILE_OPTION] if is_fast else command, work_directory)
    if plan is None:
        if is_fast:
            raise _OptimizationRequiredError
        return None
    with contextlib.closing(JobSlots()) as slots:
        compilation = _StagedCompilation(command, plan, StageRunner(plan.environment, slots), is_fast=is_fast)
        try:
            diagnostics = compilation.write_object()
        except StageFailedError as failure:
            if not compilation.is_source_error(failure):
                return None
            sys.stderr.buffer.write(plan.driver_output + failure.diagnostics)
            return failure.status
    sys.stderr.buffer.write(plan.driver_output + diagnostics)
    return 0


class _StagedCompilation:
    def __init__(self, command: list[str], plan: StagePlan, runner: StageRunner, *, is_fast: bool) -> None:
        self._command = command
        self._plan = plan
        self._runner = runner
        self._is_fast = is_fast
        self._executor = ThreadPoolExecutor(max_workers=len(plan.device_compilers) + MAX_MODULE_COUNT + 2)
        self._module_id_path = plan.host_frontend.get_path("--module_id_file_name")
        # The module ID makes the names in anonymous namespaces unique, and often contains the process ID of cudafe++.
        # Reusing the last one keeps the stages' outputs comparable, and lets cicc start before cudafe++ ends.
        self._history_key = runner.compute_key(plan.host_frontend, [b"history"])
        self._previous_module_id, self._previous_stub = stage_cache.load_entry_parts(self._history_key) or (b"", b"")

    def write_object(self) -> bytes:
        """Write the object and the depfile, and return the diagnostics in the order of nvcc's stages."""
        try:
            return self._run_all_stages()
        finally:
            self._runner.cancel_stages()
            self._executor.shutdown()

    def is_source_error(self, failure: StageFailedError) -> bool:
        """Return whether nvcc would fail in the same way. The launcher changes the inputs of the later stages."""
        if failure.status < 0 or failure.command.program_name in ("ptxas", "fatbinary"):
            return False
        if failure.command.program_name == "cicc":
            return not self._is_fast
        return failure.command.output_name != self._plan.host_compiler.output_name

    def _run_all_stages(self) -> bytes:
        plan = self._plan
        submit = self._executor.submit
        diagnostics = b"".join(self._executor.map(self._runner.run_stage, plan.preprocessors.values()))
        if self._previous_module_id:
            write_atomically(self._module_id_path, self._previous_module_id)
        frontend = submit(self._run_host_frontend)
        if not self._previous_module_id:
            frontend.result()
        device_compiles = [submit(self._run_device_compiler, compiler) for compiler in plan.device_compilers]
        host_compile = submit(self._compile_host_code, frontend, device_compiles[plan.stub_compiler_index])
        if plan.depfile:
            target = get_option_value(self._command, "-MT") or get_option_value(self._command, "-o")
            write_dependencies(plan.depfile, target, plan.preprocessors)
        for stage in (frontend, *device_compiles):
            diagnostics += stage.result()

        stub = read_bytes_or_empty(plan.stub_path)
        stage_cache.save_entry_parts(self._history_key, [read_bytes_or_empty(self._module_id_path), stub])
        ptx_texts = [read_bytes_or_empty(compiler.get_path("-o")) for compiler in plan.device_compilers]
        if self._is_fast and any(map(resource_limits.has_unbounded_instructions, ptx_texts)):
            raise _OptimizationRequiredError
        partition = partition_kernels(
            ptx_texts, host_object.list_registered_kernels(stub), is_optimized=not self._is_fast
        )
        modules = self._pack_modules(partition.ptx_by_module)
        diagnostics += b"".join(module.diagnostics for module in modules) + host_compile.result()

        fatbins = [module.fatbin for module in modules]
        content = host_object.embed_device_code(plan.host_compiler.get_path("-o"), fatbins, partition.module_indexes)
        write_atomically(get_option_value(self._command, "-o"), content)
        return diagnostics

    def _run_host_frontend(self) -> bytes:
        generating_command = self._plan.host_frontend
        if _GENERATE_MODULE_ID_OPTION not in generating_command.arguments:
            raise UnknownStagesError("cudafe++ does not generate the module ID")
        command = generating_command.replace_text({f" {_GENERATE_MODULE_ID_OPTION} ": " "})
        output_paths = [command.get_path("--gen_c_file_name")]
        if self._previous_module_id:
            return self._runner.run_cached_stage(command, self._read_frontend_inputs(command), output_paths)
        diagnostics = self._runner.run_stage(generating_command)
        key = self._runner.compute_key(command, self._read_frontend_inputs(command))
        store_outputs(key, diagnostics, output_paths)
        return diagnostics

    def _run_device_compiler(self, command: StageCommand) -> bytes:
        output_paths = [command.get_path("-o"), command.get_path("--stub_file_name")]
        return self._runner.run_cached_stage(command, self._read_frontend_inputs(command), output_paths)

    def _read_frontend_inputs(self, command: StageCommand) -> list[bytes]:
        return [read_bytes_or_empty(command.find_path(".ii")), read_bytes_or_empty(self._module_id_path)]

    def _compile_host_code(self, frontend: Future[bytes], stub_compile: Future[bytes]) -> bytes:
        """Run the host compiler. Few edits change the launch stubs, so it starts early with the previous ones."""
        plan = self._plan
        frontend.result()
        early_diagnostics = None
        # cicc writes most of the stubs long before it exits.
        if self._previous_stub and self._previous_stub.startswith(read_bytes_or_empty(plan.stub_path)):
            with contextlib.suppress(StageFailedError):
                early_diagnostics = host_object.compile_host_code(self._runner, plan, self._previous_stub)
        stub_compile.result()
        stub = read_bytes_or_empty(plan.stub_path)
        if early_diagnostics is not None and stub == self._previous_stub:
            return early_diagnostics
        return host_object.compile_host_code(self._runner, plan, stub)

    def _pack_modules(self, ptx_by_module: list[list[bytes]]) -> list[_PackedModule]:
        # The largest modules start first, so that the cores finish at about the same time.
        indexes = sorted(range(len(ptx_by_module)), key=lambda index: -sum(map(len, ptx_by_module[index])))
        futures = {index: self._executor.submit(self._pack_module, index, ptx_by_module[index]) for index in indexes}
        for future in as_completed(futures.values()):
            future.result()
        return [futures[index].result() for index in sorted(futures)]

    def _pack_module(self, module_index: int, ptx_texts: list[bytes]) -> _PackedModule:
        """Assemble one module for each architecture and pack the results, in a directory of its own."""
        plan = self._plan
        work_directory = os.path.dirname(plan.stub_path)
        relocation = {f"{work_directory}/": f"{work_directory}/module{module_index}/"}
        for compiler, ptx in zip(plan.device_compilers, ptx_texts):
            write_atomically(f"{work_directory}/module{module_index}/{compiler.output_name}", ptx)
        diagnostics = b"".join(self._assemble(assembler.replace_text(relocation)) for assembler in plan.assemblers)
        packer = plan.packer.replace_text(relocation)
        diagnostics += self._runner.run_stage(packer)
        host_object.check_embedded_fatbin(read_bytes_or_empty(packer.get_assigned_path("--embedded-fatbin")))
        return _PackedModule(read_bytes_or_empty(packer.get_assigned_path("--create")), diagnostics)

    def _assemble(self, command: StageCommand) -> bytes:
        ptx = read_bytes_or_empty(command.find_path(".ptx"))
        output_paths = [command.get_path("-o")]
        if not self._is_fast:
            return self._runner.run_cached_stage(command, [ptx], output_paths)
        is_report_requested = not {"-v", "--verbose"}.isdisjoint(command.arguments)
        options = "" if is_report_requested else " -v"
        if "maxrregcount" not in command.text:
            options += f" --maxrregcount={resource_limits.MAX_UNBOUNDED_REGISTERS}"
        report = self._runner.run_cached_stage(StageCommand.parse(command.text + options), [ptx], output_paths)
        if not resource_limits.is_within_limits(ptx, report):
            raise _OptimizationRequiredError
        return report if is_report_requested else resource_limits.remove_report(report)

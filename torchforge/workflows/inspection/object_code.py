"""Read the functions of a compiled unit: their resource usage and their code."""

import re
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from torchforge.common.errors import ForgeError
from torchforge.common.files import glob_sorted
from torchforge.tools.process import Command, run_captured
from torchforge.workflows.inspection.compilation import COMPILER_OUTPUT_FILE, OBJECT_FILE

# The keys are part of the `--json` output.
_PTXAS_METRIC_PATTERNS = {
    "registers": r"Used (\d+) registers",
    "spill_stores": r"(\d+) bytes spill stores",
    "spill_loads": r"(\d+) bytes spill loads",
    "stack": r"(\d+) bytes stack frame",
    "shared": r"(\d+) bytes smem",
}
_COMPILER_GENERATED_SYMBOL = re.compile(r"^_GLOBAL__sub_|^__cxx_global_|\.(cold|localalias)$")
_DISASSEMBLER_TIMEOUT_SECONDS = 600
_MAX_EVIDENCE_LENGTH = 500


class CompiledFunction(NamedTuple):
    symbol: str
    symbol_index: int
    section: str
    address: int
    metrics: dict[str, int]
    """`code`, and for a CUDA kernel the values that ptxas reports. All except `registers` are in bytes."""


def read_functions(output_directory: Path, *, is_cuda: bool) -> list[CompiledFunction]:
    """Return the kernels of a CUDA unit, or the functions that a C++ unit defines itself.

    Weak symbols are excluded from the latter: they are inline functions that every user of a header has.
    """
    kernel_metrics = parse_ptxas_output(_read_text(output_directory / COMPILER_OUTPUT_FILE))
    functions = []
    with (output_directory / OBJECT_FILE).open("rb") as file:
        elf_file = ELFFile(file)
        symbol_table = elf_file.get_section_by_name(".symtab")
        if not isinstance(symbol_table, SymbolTableSection):
            return []
        for index, symbol in enumerate(symbol_table.iter_symbols()):
            if symbol["st_info"]["type"] != "STT_FUNC" or not symbol["st_size"]:
                continue
            if is_cuda:
                is_listed = symbol.name in kernel_metrics
            else:
                is_weak = symbol["st_info"]["bind"] == "STB_WEAK"
                is_listed = not is_weak and not _COMPILER_GENERATED_SYMBOL.search(symbol.name)
            if is_listed:
                section = elf_file.get_section(symbol["st_shndx"]).name
                metrics = kernel_metrics.get(symbol.name, {}) | {"code": symbol["st_size"]}
                functions.append(CompiledFunction(symbol.name, index, section, symbol["st_value"], metrics))
    return functions


def parse_ptxas_output(output: str) -> dict[str, dict[str, int]]:
    """Return the metrics of each kernel in the `output` of `ptxas -v`, by mangled name."""
    kernel_metrics = {}
    for block in output.split("Compiling entry function '")[1:]:
        symbol = block.partition("'")[0]
        # The functions that the kernel calls are reported in the same format.
        kernel_text = re.sub(rf"Function properties for (?!{re.escape(symbol)}\s).*\n.*", "", block)
        # ptxas omits the shared memory of a kernel that uses none.
        metrics = dict.fromkeys(_PTXAS_METRIC_PATTERNS, 0)
        for metric, pattern in _PTXAS_METRIC_PATTERNS.items():
            match = re.search(pattern, kernel_text)
            if match:
                metrics[metric] = int(match[1])
        kernel_metrics[symbol] = metrics
    return kernel_metrics


def extract_ptx(output_directory: Path, function: CompiledFunction) -> str:
    """Return the PTX of the kernel `function` without line directives, or "" if there is none."""
    ptx = "".join(_read_text(file) for file in glob_sorted(output_directory, "*.ptx"))
    # The kernel ends at the first unindented brace that does not belong to inline assembly.
    pattern = rf"^[^\n/]*\.entry {re.escape(function.symbol)}\(.*?^\}}\n(?!\s*// end inline|\t)"
    match = re.search(pattern, ptx, re.MULTILINE | re.DOTALL)
    if not match:
        return ""
    return re.sub(r"^\t\.loc\t.*\n|^\n", "", match[0], flags=re.MULTILINE)


def disassemble_kernel(output_directory: Path, function: CompiledFunction, nvdisasm: str) -> str:
    """Return the SASS of the CUDA kernel `function`."""
    options = ("--print-code", "--print-line-info", "-fun", str(function.symbol_index))
    text = _run_disassembler([nvdisasm, *options, output_directory / OBJECT_FILE])
    # Shorten each source location to the file's base name and the line number.
    text = re.sub(r'//## File "(?:[^"]*/)?([^"]*)", line (\d+).*', r"// \1:\2", text)
    # Remove the directives before the first instruction, and the sections that follow the kernel.
    body = text.partition(f"\n.text.{function.symbol}:\n")[2] or text
    return body.partition("\n//-----")[0]


def disassemble_host_function(output_directory: Path, function: CompiledFunction, objdump: str) -> str:
    end_address = function.address + function.metrics["code"]
    options = ["-dr", "--no-show-raw-insn", "-j", function.section]
    options += [f"--start-address={function.address}", f"--stop-address={end_address}"]
    body = _run_disassembler([objdump, *options, output_directory / OBJECT_FILE]).partition(">:\n")[2]
    # Remove the symbolic targets, which would repeat the function's name at every jump.
    return re.sub(r" +(# [0-9a-f]+ )?<[^>\n]*>$", "", body, flags=re.MULTILINE)


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _run_disassembler(command: Command) -> str:
    result = run_captured(command, timeout=_DISASSEMBLER_TIMEOUT_SECONDS)
    if not result.ok:
        raise ForgeError(
            "tool-failed",
            f"{command[0]} cannot disassemble {command[-1]}.",
            evidence=result.output[-_MAX_EVIDENCE_LENGTH:],
            fix=f"Use a version of {command[0]} that is at least as new as the compiler.",
        )
    return result.stdout

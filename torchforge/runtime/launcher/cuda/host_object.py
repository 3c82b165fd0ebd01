"""Compile the host half without the device code, and add the device code to the finished object.

nvcc includes the device code in the host source, so its host compile has to wait for ptxas and to run after any edit.
"""

from __future__ import annotations

import itertools
import os
import re
import struct
from pathlib import Path

from torchforge.runtime.elf import ElfFile, InvalidElfError
from torchforge.runtime.files import read_bytes_or_empty, write_atomically
from torchforge.runtime.launcher.cuda.host_prefix import try_compile_with_prefix
from torchforge.runtime.launcher.cuda.partition import MAX_MODULE_COUNT
from torchforge.runtime.launcher.cuda.stage_plan import StagePlan, UnknownStagesError
from torchforge.runtime.launcher.cuda.stage_runner import StageRunner, restore_outputs, store_outputs

_FATBIN_INCLUDE = re.compile(rb'^#include "([\w.+-]+\.fatbin\.c)"$', re.M)
_BINARY_REGISTRATION = b"__cudaRegisterBinary(__nv_cudaEntityRegisterCallback);"
_ENTITY_REGISTRATION = re.compile(rb"\b__cudaRegister(?!Binary\()(\w+)\(__T\d+,")
_KERNEL_REGISTRATION = re.compile(rb"__cudaRegisterEntry\([^;]*, ([\w$]+), [^,;]+\);")
_CONDITIONAL_DIRECTIVE = re.compile(rb"\n#(if 0(?=\n)|if|el|endif)")
_WRAPPER_INITIALIZER = b"{ 0x466243b1, 1, fatbinData, 0 }"
_FATBIN_HEADER = struct.Struct("<4xHHQ")
_SECTION_RANGE = struct.Struct("<QQ")
_HEADER_TABLE_FIELD = slice(40, 48)
_SECTION_ALIGNMENT = 8
_PLACEHOLDER_SIZE = 8


def compile_host_code(runner: StageRunner, plan: StagePlan, stub: bytes) -> bytes:
    """Compile the output of cudafe++ with the launch stubs `stub`, and return the diagnostics."""
    fatbin_include = _FATBIN_INCLUDE.search(stub)
    if not fatbin_include or stub.count(_BINARY_REGISTRATION) != 1:
        raise UnknownStagesError("the launch stubs register the device code in an unknown way")
    frontend_output = plan.host_frontend.get_path("--gen_c_file_name")
    source = read_bytes_or_empty(frontend_output)
    # cicc may still be writing its own stubs beside the output of cudafe++.
    directory = f"{os.path.dirname(frontend_output)}/host"
    source_path = f"{directory}/{os.path.basename(frontend_output)}"
    registration_code = b"#define __FORGE_MAX_MODULE_COUNT %d\n" % MAX_MODULE_COUNT
    registration_code += Path(__file__).with_name("register_modules.h").read_bytes()
    files = {
        source_path: remove_disabled_code(source),
        f"{directory}/{os.path.basename(plan.stub_path)}": _register_by_module(stub),
        f"{directory}/{fatbin_include[1].decode()}": registration_code,
    }
    for path, content in files.items():
        write_atomically(path, content)
    command = plan.host_compiler.replace_text({frontend_output: source_path})
    if b".incbin" in source:
        return runner.run_stage(command)
    key = runner.compute_key(command, list(files.values()))
    output_paths = [command.get_path("-o")]
    diagnostics = restore_outputs(key, output_paths)
    if diagnostics is None:
        is_gcc = "--clang" not in plan.host_frontend.arguments
        is_compiled = is_gcc and try_compile_with_prefix(runner, command, source_path, files[source_path])
        diagnostics = b"" if is_compiled else runner.run_stage(command)
        store_outputs(key, diagnostics, output_paths)
    return diagnostics


def remove_disabled_code(source: bytes) -> bytes:
    """Return `source` with empty lines for the `#if 0` blocks, in which cudafe++ leaves the device code."""
    parts = []
    position = 0
    block_start = 0
    depth = 0
    for directive in _CONDITIONAL_DIRECTIVE.finditer(source):
        if depth == 0:
            if directive[1] == b"if 0":
                block_start = directive.end()
                depth = 1
        elif directive[1].startswith(b"if"):
            depth += 1
        elif depth == 1:
            parts += [source[position:block_start], b"\n" * source.count(b"\n", block_start, directive.start())]
            position = directive.start()
            depth = 0
        elif directive[1] == b"endif":
            depth -= 1
    return b"".join([*parts, source[position:]])


def list_registered_kernels(stub: bytes) -> list[bytes]:
    """Return the names of the kernels that `stub` registers, in order."""
    names: list[bytes] = _KERNEL_REGISTRATION.findall(stub)
    if len(names) != _ENTITY_REGISTRATION.findall(stub).count(b"Entry"):
        raise UnknownStagesError("the launch stubs register a kernel in an unknown way")
    return names


def check_embedded_fatbin(source: bytes) -> None:
    """Raise UnknownStagesError unless `source`, fatbinary's C file, is equivalent to `register_modules.h`."""
    if _WRAPPER_INITIALIZER not in source or b".section .nv_fatbin," not in source:
        raise UnknownStagesError("fatbinary embeds the device code in an unknown way")


def embed_device_code(object_path: str, fatbins: list[bytes], module_indexes: list[int]) -> bytes:
    """Return the object from `compile_host_code` with `fatbins` in it. `module_indexes` has one item per kernel."""
    for fatbin in fatbins:
        _, header_size, payload_size = _FATBIN_HEADER.unpack_from(fatbin)
        if header_size != _FATBIN_HEADER.size or header_size + payload_size != len(fatbin) or len(fatbin) % 8:
            raise UnknownStagesError("a fat binary has an unknown header")
    try:
        elf_file = ElfFile(Path(object_path))
    except InvalidElfError as error:
        raise UnknownStagesError("the host compiler wrote no 64-bit ELF object") from error
    content = bytearray(read_bytes_or_empty(object_path))
    header_table_offset = int.from_bytes(content[_HEADER_TABLE_FIELD], "little")
    header_table = content[header_table_offset:]
    if header_table_offset % _SECTION_ALIGNMENT or elf_file.get_section_range(".symtab")[0] > header_table_offset:
        raise UnknownStagesError("the host object does not end with its section headers")
    # cuobjdump requires the section headers to stay last.
    del content[header_table_offset:]
    sections = {".nv_fatbin": b"".join(fatbins), ".rodata.forge_modules": bytes([len(fatbins), *module_indexes])}
    for name, data in sections.items():
        start, end = elf_file.get_section_range(name)
        placeholder_range = _SECTION_RANGE.pack(start, _PLACEHOLDER_SIZE)
        if end - start != _PLACEHOLDER_SIZE or header_table.count(placeholder_range) != 1:
            raise UnknownStagesError(f"the host object has no placeholder in its section {name}")
        header_table = header_table.replace(placeholder_range, _SECTION_RANGE.pack(len(content), len(data)))
        content += data + bytes(-len(data) % _SECTION_ALIGNMENT)
    content[_HEADER_TABLE_FIELD] = len(content).to_bytes(8, "little")
    return bytes(content + header_table)


def _register_by_module(stub: bytes) -> bytes:
    """Return `stub` changed to register each kernel in the module that the object's table names, and the rest in 0."""
    table_indexes = itertools.count(1)

    def add_condition(registration: re.Match[bytes]) -> bytes:
        module_index = b"__forge_module_table[%d]" % next(table_indexes) if registration[1] == b"Entry" else b"0"
        return b"__forge_current_module != %s ? (void)0 : %s" % (module_index, registration[0])

    stub = _ENTITY_REGISTRATION.sub(add_condition, stub)
    registration = _BINARY_REGISTRATION + b" __forge_register_modules(__nv_cudaEntityRegisterCallback);"
    return stub.replace(_BINARY_REGISTRATION, registration)

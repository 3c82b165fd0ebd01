"""Divide the kernels of a source among several CUDA modules, each of which is assembled and cached on its own.

Every module is an unmodified output of ptxas and fatbinary. A module has its own copy of each variable, so the kernels
that use a variable which can change are all in module 0, the one in which the host code registers the variables.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from torchforge.runtime.launcher.cuda.ptx import PtxFile, UnsupportedPtxError, Variable

MAX_MODULE_COUNT = 16
# Unoptimized kernels call shared functions, which each module assembles again. 16 modules double the work of ptxas.
_MAX_UNOPTIMIZED_MODULE_COUNT = 4
# ptxas needs about 0.1 s for this much PTX.
_MIN_BYTES_TO_SPLIT = 100_000
_MAX_COPIED_VARIABLE_BYTES = 2**16
# String literals, constant temporaries, the math library's tables, and the function objects of Thrust and libcu++.
_CONSTANT_NAME = re.compile(rb"\$str|__const_\$|_Z\w+\$\d+$|__cudart_|_ZN\d+_INTERNAL_\w+?(6thrust|4cuda3std)")
# The address of a function is valid only in its own module.
_INDIRECT_CALL_DIRECTIVES = (b".callprototype", b".calltargets")


class Partition(NamedTuple):
    ptx_by_module: list[list[bytes]]
    """For each module, its PTX for each virtual architecture."""
    module_indexes: list[int]
    """For each registered kernel, the index of its module."""


def partition_kernels(
    ptx_texts: list[bytes], registered_kernels: Sequence[bytes], *, is_optimized: bool = True
) -> Partition:
    """Partition a source that has one of `ptx_texts` for each architecture. One that cannot be split has one module.

    Optimized modules have the SASS of the whole file. The others omit unused variables, so that an edit changes fewer.
    """
    single_module = Partition([ptx_texts], [0] * len(registered_kernels))
    if len(registered_kernels) < 2 or max(map(len, ptx_texts)) < _MIN_BYTES_TO_SPLIT:
        return single_module
    if any(directive in text for text in ptx_texts for directive in _INDIRECT_CALL_DIRECTIVES):
        return single_module
    try:
        files = [PtxFile(text) for text in ptx_texts]
    except UnsupportedPtxError:
        return single_module
    if not all(file.kernels.keys() == set(registered_kernels) and _can_copy_variables(file) for file in files):
        return single_module

    indexes_by_kernel = _assign_modules(files, MAX_MODULE_COUNT if is_optimized else _MAX_UNOPTIMIZED_MODULE_COUNT)
    ptx_by_module: list[list[bytes]] = [[] for _ in set(indexes_by_kernel.values())]
    for file in files:
        table_order = _AddressTableOrder(file)
        for module_index, module_texts in enumerate(ptx_by_module):
            kernel_names = [name for name in file.kernels if indexes_by_kernel[name] == module_index]
            if is_optimized:
                kernel_names = table_order.arrange_kernels(kernel_names)
            keep_unused_variables = is_optimized or module_index == 0
            module_texts.append(file.extract_kernels(kernel_names, keep_unused_variables=keep_unused_variables))
    return Partition(ptx_by_module, [indexes_by_kernel[name] for name in registered_kernels])


def _can_copy_variables(file: PtxFile) -> bool:
    variables = [variable for variable in file.variables.values() if variable.space != b"shared"]
    has_address_initializer = any(file.find_symbols(variable.initializer) for variable in variables)
    return not has_address_initializer and sum(variable.size for variable in variables) <= _MAX_COPIED_VARIABLE_BYTES


def _may_hold_state(name: bytes, variable: Variable) -> bool:
    """Return whether a kernel or the host may write a value to `variable` that a later kernel reads."""
    if name.startswith(b"__unnamed_"):
        # cicc gives such names to the string in `__func__`, but also to a temporary that a static reference keeps.
        characters = bytes(int(value) % 256 for value in re.findall(rb"\d+", variable.initializer)).rstrip(b"\0")
        is_text = characters.isascii() and characters.decode().isprintable()
        return not (is_text and 0 < len(characters) == variable.size - 1)
    return variable.space != b"shared" and not _CONSTANT_NAME.match(name)


def _assign_modules(files: list[PtxFile], max_module_count: int) -> dict[bytes, int]:
    """Return the module index of each kernel. Neighbors share a module, because an edit tends to change all of them."""
    stateful_kernels: set[bytes] = set()
    for file in files:
        mutable_variables = {name for name, variable in file.variables.items() if _may_hold_state(name, variable)}
        if mutable_variables:
            stateful_kernels.update(
                name for name in file.kernels if not mutable_variables.isdisjoint(file.find_reachable_symbols([name]))
            )
    other_kernels = [name for name in files[0].kernels if name not in stateful_kernels]
    first_index = 1 if stateful_kernels else 0
    module_count = min(len(other_kernels), max_module_count - first_index)
    indexes_by_kernel = dict.fromkeys(stateful_kernels, 0)
    for kernel_index, name in enumerate(other_kernels):
        indexes_by_kernel[name] = first_index + kernel_index * module_count // len(other_kernels)
    return indexes_by_kernel


class _AddressTableOrder:
    """Gives a module the same address table as the whole file, so that its instructions have the same offsets into it.

    ptxas assembles the last kernel first. The table has the external functions of that kernel, then all variables, and
    then the other external functions as they are met. Any order is correct; this only keeps the SASS comparable.
    """

    def __init__(self, file: PtxFile) -> None:
        self._file = file
        self._calls_by_kernel = {name: file.list_external_calls(name) for name in file.kernels}
        self._table = self._predict_table(list(file.kernels))
        self._leading_kernels = self._select_leading_kernels()

    def arrange_kernels(self, kernel_names: list[bytes]) -> list[bytes]:
        """Return `kernel_names`, followed if necessary by other modules' kernels that determine the table."""
        table = self._predict_table(kernel_names)
        used_symbols = self._file.find_reachable_symbols(kernel_names)
        uses_table = not used_symbols.isdisjoint([*self._file.variables, *self._file.external_functions])
        if not uses_table or table == self._table[: len(table)]:
            return kernel_names
        return [*(name for name in kernel_names if name not in self._leading_kernels), *self._leading_kernels[::-1]]

    def _predict_table(self, kernel_names: list[bytes]) -> list[bytes]:
        """Return the order of the entries. An empty name stands for all variables."""
        entries = [entry for name in reversed(kernel_names) for entry in (*self._calls_by_kernel[name], b"")]
        return list(dict.fromkeys(entries))

    def _select_leading_kernels(self) -> list[bytes]:
        """Return small kernels that give the whole file's table if ptxas assembles them first, in this order."""
        kernels = self._file.kernels
        leading_kernels = []
        entries: set[bytes] = set()
        for name in reversed(kernels):
            calls = self._calls_by_kernel[name]
            if not entries.issuperset([*calls, b""]):
                entries.update([*calls, b""])
                equivalent_kernels = [other for other in kernels if self._calls_by_kernel[other] == calls]
                leading_kernels.append(min(equivalent_kernels, key=lambda other: len(kernels[other])))
        return leading_kernels

"""Check that unoptimized kernels need no more registers or stack than any launch of the optimized ones allows."""

from __future__ import annotations

import math
import re

MAX_UNBOUNDED_REGISTERS = 64
"""A kernel without launch bounds may be launched with 1024 threads, and a block has 65536 registers."""

_REGISTERS_PER_BLOCK = 65536
_WARP_SIZE = 32
# The driver reserves the largest stack for every thread that the GPU can run, which is 1 GiB at this size on an H100.
_MAX_STACK_BYTES = 4096
# ptxas cannot bound the stack of an indirect call or of `alloca`, and `setmaxnreg` assumes the optimized registers.
_UNBOUNDED_INSTRUCTIONS = (b".callprototype", b".calltargets", b"\talloca.", b"setmaxnreg.")
_UNKNOWN_STACK_WARNING = b"cannot be statically determined"
_KERNEL_HEAD = re.compile(rb"\.entry\s+([\w$]+)([^{;]*)\{")
_THREAD_BOUND = re.compile(rb"\.(?:max|req)ntid\s+([\d, ]+)")
_KERNEL_REPORT_START = re.compile(rb"Compiling entry function '([^']+)'")
_REGISTER_COUNT = re.compile(rb"Used (\d+) registers")
_STACK_SIZE = re.compile(rb"(\d+) bytes (?:cumulative stack size|stack frame)")
_REPORT_LINE = re.compile(rb"^(?:ptxas info +:| +\d+ bytes stack frame).*\n", re.M)


def has_unbounded_instructions(ptx: bytes) -> bool:
    return any(instruction in ptx for instruction in _UNBOUNDED_INSTRUCTIONS)


def is_within_limits(ptx: bytes, report: bytes) -> bool:
    """Return whether `report`, the output of `ptxas -v`, shows every kernel of `ptx` to be within the limits."""
    if _UNKNOWN_STACK_WARNING in report or any(int(size) > _MAX_STACK_BYTES for size in _STACK_SIZE.findall(report)):
        return False
    parts = _KERNEL_REPORT_START.split(report)
    reports_by_kernel = dict(zip(parts[1::2], parts[2::2]))
    for name, directives in _KERNEL_HEAD.findall(ptx):
        register_count = _REGISTER_COUNT.search(reports_by_kernel.get(name, b""))
        if not register_count or int(register_count[1]) > _get_register_limit(directives):
            return False
    return True


def remove_report(diagnostics: bytes) -> bytes:
    """Return the `diagnostics` of ptxas without the lines that `-v` adds."""
    return _REPORT_LINE.sub(b"", diagnostics)


def _get_register_limit(directives: bytes) -> int:
    bound = _THREAD_BOUND.search(directives)
    if not bound:
        return MAX_UNBOUNDED_REGISTERS
    warp_count = math.ceil(math.prod(map(int, bound[1].split(b","))) / _WARP_SIZE)
    return _REGISTERS_PER_BLOCK // (warp_count * _WARP_SIZE)

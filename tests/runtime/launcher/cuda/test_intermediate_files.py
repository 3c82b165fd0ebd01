"""The parts of a staged compile that only read or write text."""

import os

import pytest

from torchforge.runtime.launcher.cuda import stage_cache
from torchforge.runtime.launcher.cuda.host_object import remove_disabled_code
from torchforge.runtime.launcher.cuda.job_slots import JobSlots, _count_locked_slots
from torchforge.runtime.launcher.cuda.partition import partition_kernels
from torchforge.runtime.launcher.cuda.resource_limits import is_within_limits
from torchforge.runtime.launcher.cuda.stage_plan import is_supported_command

KERNEL_NAMES = [b"first", b"second", b"third"]


def create_ptx(declaration, instruction):
    """Return PTX in which the kernels `first` and `third` reach `instruction` through a function."""
    text = f".version 8.1\n.target sm_90\n{declaration}\n.func helper()\n{{\n{instruction}\n}}\n"
    for name in KERNEL_NAMES:
        call = "" if name == b"second" else "call helper;"
        text += f".visible .entry {name.decode()}()\n{{\n{call}\n{{\n.reg .b32 t;\n}}\n{' ' * 40_000}\n}}\n"
    return text.encode()


@pytest.mark.parametrize(
    ("declaration", "instruction", "expected_indexes"),
    [
        (".global .align 1 .b8 $str[2] = {65};", "mov.u64 %rd1, $str;", [0, 1, 2]),
        (".global .align 1 .b8 __unnamed_1[3] = {65, 66};", "mov.u64 %rd1, __unnamed_1;", [0, 1, 2]),
        (".global .align 4 .b8 __unnamed_1[8] = {5, 0, 0, 0, 6};", "mov.u64 %rd1, __unnamed_1;", [0, 1, 0]),
        (".global .align 4 .u32 state;", "ld.global.u32 %r1, [state+0];", [0, 1, 0]),
        (".const .align 4 .b8 table[8];", "ld.const.u32 %r1, [table+4];", [0, 1, 0]),
        (".global .align 4 .b8 large[1000000];", "", [0, 0, 0]),
        (".global .align 8 .u64 pointer = helper;", "", [0, 0, 0]),
        (".global .attribute(.managed) .align 4 .u32 state;", "", [0, 0, 0]),
        ("", "prototype_0 : .callprototype ()_ ();", [0, 0, 0]),
    ],
)
def test_kernels_that_share_state_share_a_module(declaration, instruction, expected_indexes):
    partition = partition_kernels([create_ptx(declaration, instruction)], KERNEL_NAMES)
    assert partition.module_indexes == expected_indexes
    for name, module_index in zip(KERNEL_NAMES, expected_indexes, strict=True):
        (ptx,) = partition.ptx_by_module[module_index]
        assert b".entry " + name in ptx
        assert (b".func helper" in ptx) == (b"call helper" in ptx)


def test_state_of_any_architecture_keeps_kernels_together():
    texts = [create_ptx("", ""), create_ptx(".global .align 4 .u32 state;", "ld.global.u32 %r1, [state];")]
    assert partition_kernels(texts, KERNEL_NAMES).module_indexes == [0, 1, 0]


@pytest.mark.parametrize(
    ("directive", "usage", "expected"),
    [
        ("", "Used 64 registers, 4096 bytes cumulative stack size", True),
        ("", "Used 65 registers", False),
        (".maxntid 128, 2, 1", "Used 255 registers", True),
        (".maxntid 128, 4, 1", "Used 129 registers", False),
        ("", "Used 8 registers, 4104 bytes cumulative stack size", False),
        ("", "Used 8 registers\nStack size for entry function 'f' cannot be statically determined", False),
        ("", "an unknown report", False),
    ],
)
def test_resource_limits(directive, usage, expected):
    ptx = f".entry f(\n.param .u64 p\n)\n{directive}\n{{\n}}"
    assert is_within_limits(ptx.encode(), f"Compiling entry function 'f' for 'sm_90'\n{usage}".encode()) == expected


def test_disabled_code_is_removed_without_moving_lines():
    source = b"a\n#if 0\nb\n#if 0\nc\n#endif\n#endif\nd\n#if 0\ne\n#else\nf\n#endif\n#ifdef G\nh\n#endif\n"
    expected = b"a\n#if 0\n\n\n\n\n#endif\nd\n#if 0\n\n#else\nf\n#endif\n#ifdef G\nh\n#endif\n"
    assert remove_disabled_code(source) == expected


@pytest.mark.parametrize("flag", ["-rdc=true", "-dlto", "--keep", "-MP", "-arch=native", "second.cu"])
def test_unsupported_commands_are_left_to_nvcc(flag):
    command = ["nvcc", "-c", "a.cu", "-o", "a.o"]
    assert is_supported_command(command)
    assert not is_supported_command([*command, flag])


def test_cache_evicts_least_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for age, key in enumerate("abc"):
        stage_cache.save_entry_parts(key, [os.urandom(1000)])
        os.utime(f"forge/cuda/cache/{key}", (100 - age, 100 - age))
    stage_cache.load_entry_parts("c")
    stage_cache.evict_least_recently_used(max_total_bytes=2500)
    assert [key for key in "abc" if stage_cache.load_entry_parts(key)] == ["a", "c"]


def test_each_compile_may_run_one_process_beyond_the_job_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORGE_LOCAL_JOBS", "2")
    first = JobSlots()
    with first.acquire_slot(), first.acquire_slot():
        second = JobSlots()
        with second.acquire_slot():
            assert _count_locked_slots() == 3
    assert _count_locked_slots() == 2
    first.close()
    second.close()
    assert _count_locked_slots() == 0


def test_unoptimized_modules_after_the_first_omit_unused_variables():
    texts = [create_ptx(".global .align 1 .b8 $str[2] = {65};", "mov.u64 %rd1, $str;")]
    for is_optimized, expected in ((True, [True, True, True]), (False, [True, False, True])):
        partition = partition_kernels(texts, KERNEL_NAMES, is_optimized=is_optimized)
        assert [b"$str[2]" in ptx for (ptx,) in partition.ptx_by_module] == expected

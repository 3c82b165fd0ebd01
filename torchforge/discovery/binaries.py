"""Reads the processor, the linkage and the CUDA version of a shared library or static archive."""

import mmap
import re
import struct
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torchforge.common.versions import Version, parse_version
from torchforge.discovery.cache import run_cached_probe
from torchforge.discovery.device_code import detect_cuda_version
from torchforge.runtime import elf

_NCCL_BANNER = re.compile(rb"NCCL version ([0-9]+\.[0-9]+\.[0-9]+)[^\0+]{0,20}\+cuda([0-9]+\.[0-9]+)")
_CUDA_SONAME = re.compile(r"(?:libcudart|libcublas(?:Lt)?)\.so\.([0-9.]+)")
_ARCHIVE_MAGIC = b"!<arch>\n"
_ELF32_MAGIC = elf.MAGIC + b"\x01"
_ELF_HEADER_SIZE = 64
# An archive has no index of its data sections, so the search for strings and device code is bounded.
_MAX_ARCHIVE_SEARCH_BYTES = 256 * 2**20

type _ByteRange = tuple[int, int]


@dataclass(frozen=True)
class BinaryInfo:
    processor: str
    soname: str = ""
    needed: tuple[str, ...] = ()
    """The DT_NEEDED entries."""
    nccl_version: Version = ()
    cuda_version: Version = ()
    """The CUDA version that it was built with. Some files record only the major version, or none."""
    cuda_evidence: str = ""


def read_binary_info(path: Path) -> BinaryInfo | None:
    """Return the facts about `path`, or None if it is neither an ELF file nor an archive of ELF objects."""

    def read_fields() -> dict[str, Any]:
        try:
            return asdict(_parse_binary(path))
        except OSError, ValueError, struct.error:
            return {}

    fields = run_cached_probe("binary", [path], read_fields)
    if not fields:
        return None
    return BinaryInfo(**fields)


def _parse_binary(path: Path) -> BinaryInfo:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[: len(_ARCHIVE_MAGIC)] == _ARCHIVE_MAGIC:
            member_offset = data.find(elf.MAGIC)
            if member_offset > 0:
                processor, _ = elf.read_header(data[member_offset : member_offset + _ELF_HEADER_SIZE])
                search_range = (0, min(len(data), _MAX_ARCHIVE_SEARCH_BYTES))
                return _add_cuda_version(BinaryInfo(processor), data, search_range, search_range)
        processor, _ = elf.read_header(data[:_ELF_HEADER_SIZE])
        if data[: len(_ELF32_MAGIC)] == _ELF32_MAGIC:
            # A 32-bit file is for another processor, so its other fields are irrelevant.
            return BinaryInfo(processor)
        elf_file = elf.ElfFile(path)
        soname, needed = elf_file.linkage[:2]
        info = BinaryInfo(processor, soname, tuple(needed))
        return _add_cuda_version(
            info, data, elf_file.get_section_range(".rodata"), elf_file.get_section_range(".nv_fatbin")
        )


def _add_cuda_version(
    info: BinaryInfo, data: mmap.mmap, string_range: _ByteRange, device_code_range: _ByteRange
) -> BinaryInfo:
    """Return `info` with the CUDA version from the most precise source that `data` has.

    A library that links CUDA statically records the version only in its strings and its device code.
    """
    banner = _find_nccl_banner(data, string_range)
    if banner:
        return replace(
            info,
            nccl_version=parse_version(banner[1].decode()),
            cuda_version=parse_version(banner[2].decode()),
            cuda_evidence=f'it contains the string "{banner[0].decode(errors="replace")}"',
        )
    version = detect_cuda_version(data, *device_code_range)
    if version:
        return replace(info, cuda_version=version, cuda_evidence="its device code says so")
    for soname in info.needed:
        match = _CUDA_SONAME.fullmatch(soname)
        if match:
            return replace(info, cuda_version=parse_version(match[1])[:1], cuda_evidence=f"it links {soname}")
    # A library that calls dlopen has the SONAME among its strings.
    for soname_prefix in (b"libcudart.so.", b"libcublasLt.so.", b"libcublas.so."):
        offset = data.find(soname_prefix, *string_range)
        if offset < 0:
            continue
        soname = data[offset : offset + 32].partition(b"\0")[0].decode(errors="replace")
        match = _CUDA_SONAME.fullmatch(soname)
        if match:
            return replace(info, cuda_version=parse_version(match[1])[:1], cuda_evidence=f"it loads {soname}")
    return info


def _find_nccl_banner(data: mmap.mmap, string_range: _ByteRange) -> re.Match[bytes] | None:
    start, end = string_range
    offset = data.find(b"NCCL version ", start, end)
    if offset < 0:
        return None
    return _NCCL_BANNER.search(data, offset, end)

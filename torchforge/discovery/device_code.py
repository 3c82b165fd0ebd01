"""Detects which CUDA version compiled the device code (fat binaries) in a library.

NVIDIA does not document the fat binary format. The offsets here were checked against code from CUDA 10.2, 12.0, 12.1,
12.2, 12.9 and 13.0.
"""

import mmap
import re
import struct

from torchforge.common.versions import Version
from torchforge.runtime import elf

# A fat binary starts with a magic number, a format version, the header size and then the payload size.
_FATBIN_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_FATBIN_HEADER_SIZE = 16
_ENTRY_HEADER = struct.Struct("<HHIQ8xHH12xQ")
_KIND_PTX = 1
_KIND_CUBIN = 2
_FLAG_LZ4 = 0x2000
_FLAG_ZSTD = 0x8000
_MAX_FATBINS = 32
_CUBIN_PREFIX_SIZE = 4096
# CUDA 9 and 10 share PTX ISA 6. From ISA 7 (CUDA 11) on, the two major versions increase together.
_PTX_TO_CUDA_MAJOR_OFFSET = 4
_LZ4_MIN_MATCH_LENGTH = 4


def detect_cuda_version(data: bytes | mmap.mmap, start: int, end: int) -> Version:
    """Return the CUDA version of the device code in `data[start:end]`, or () if no device code there records one."""
    offset = start
    for _ in range(_MAX_FATBINS):
        offset = data.find(_FATBIN_SIGNATURE, offset, end)
        if offset < 0 or offset + _FATBIN_HEADER_SIZE > end:
            break
        (payload_size,) = struct.unpack_from("<Q", data, offset + len(_FATBIN_SIGNATURE))
        offset += _FATBIN_HEADER_SIZE
        version = _read_fatbin_version(data, offset, min(offset + payload_size, end))
        if version:
            return version
    return ()


def _read_fatbin_version(data: bytes | mmap.mmap, offset: int, end: int) -> Version:
    """Return the version in the first cubin that has one, or else the major version that the PTX implies."""
    version_from_ptx: Version = ()
    while offset + _ENTRY_HEADER.size <= end:
        kind, _, header_size, payload_size, _, ptx_major, flags = _ENTRY_HEADER.unpack_from(data, offset)
        if header_size < _ENTRY_HEADER.size:
            break
        offset += header_size
        if kind == _KIND_PTX and 7 <= ptx_major < 20:
            version_from_ptx = (ptx_major + _PTX_TO_CUDA_MAJOR_OFFSET,)
        elif kind == _KIND_CUBIN and not flags & _FLAG_ZSTD:
            cubin_prefix = data[offset : offset + min(payload_size, _CUBIN_PREFIX_SIZE)]
            if flags & _FLAG_LZ4:
                cubin_prefix = _decompress_lz4_prefix(cubin_prefix)
            version = _read_cubin_version(cubin_prefix)
            if version:
                return version
        offset += payload_size
    return version_from_ptx


def _read_cubin_version(cubin_prefix: bytes) -> Version:
    if len(cubin_prefix) < 24 or not cubin_prefix.startswith(elf.MAGIC):
        return ()
    _, elf_version = elf.read_header(cubin_prefix)
    if 50 <= elf_version < 200:
        return divmod(elf_version, 10)
    # Newer cubins have 1 in the ELF version field and record the toolkit in a note.
    note = re.search(rb"Cuda compilation tools, release ([0-9]{1,3})\.([0-9]{1,3})", cubin_prefix)
    if note is None:
        return ()
    return int(note[1]), int(note[2])


def _decompress_lz4_prefix(block: bytes) -> bytes:
    """Return the first few kilobytes of the LZ4 `block`, which may be truncated anywhere."""
    output = bytearray()
    offset = 0

    def read_length(nibble: int) -> int:
        """Return the length that starts with `nibble` and consume its continuation bytes."""
        nonlocal offset
        length = nibble
        has_continuation = nibble == 15
        while has_continuation and offset < len(block):
            length += block[offset]
            has_continuation = block[offset] == 255
            offset += 1
        return length

    while offset < len(block) and len(output) < _CUBIN_PREFIX_SIZE:
        token = block[offset]
        offset += 1
        literal_length = read_length(token >> 4)
        output += block[offset : offset + literal_length]
        offset += literal_length
        match_distance = int.from_bytes(block[offset : offset + 2], "little")
        offset += 2
        if not 0 < match_distance <= len(output):
            break
        match_length = read_length(token & 15) + _LZ4_MIN_MATCH_LENGTH
        for _ in range(min(match_length, _CUBIN_PREFIX_SIZE)):
            output.append(output[-match_distance])
    return bytes(output)

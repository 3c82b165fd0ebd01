"""Runs under `forge run`, and reports each way in which the wheel's old code for one source is still reachable.

    forge run python benchmarks/overlay_probe.py build/wheel/overlay SOURCE

It reads binaries with `nm` and `objdump` and the process's own memory, so that it shares no mistake with forge.
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import torch

POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)


def capture_output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def get_cached_listing(directory, library, name, *command):
    """Listing a wheel's library takes seconds, so it is kept."""
    cache_file = directory / f"probe-{library.name}-{library.stat().st_mtime_ns}.{name}"
    if not cache_file.exists():
        cache_file.write_text(capture_output(*command, library))
    return cache_file


def find_rows(listing_file, names):
    matches = subprocess.run(
        ["grep", "-wFf", "-", listing_file], input="\n".join(names), capture_output=True, text=True
    )
    return [row for row in map(str.split, matches.stdout.splitlines()) if row[-1].partition("@")[0] in names]


def find_mapped_range(name):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(f"/{name}")]
    spans = [[int(bound, 16) for bound in line.split()[0].split("-")] for line in lines]
    return range(spans[0][0], spans[-1][1]) if spans else range(0)


def read_pointer(address):
    return ctypes.c_size_t.from_address(address).value


def main(directory, source):
    objects = sorted(directory.glob(f"objects/{source}*.o"))
    rows = [line.split()[-2:] for line in capture_output("nm", *objects).splitlines() if " " in line]
    defined = {name: kind for kind, name in rows if kind in "TDBR"}
    process, overlay = ctypes.CDLL(None), find_mapped_range("libforge_overlay.so")
    is_cuda = source.endswith(".cu")
    libraries = [Path(torch.__file__).parent / "lib" / f"libtorch_{part}.so" for part in ("cpu", "cuda")]
    stale, checked = [], 0

    def is_new(address):
        """In the overlay, counting its zero-filled variables, which follow it without a name."""
        info = (ctypes.c_char_p * 4)()
        return bool(process.dladdr(ctypes.c_void_p(address), info)) and b"libforge_overlay" in info[0]

    for library in filter(Path.exists, libraries):
        base = find_mapped_range(library.name).start
        if library == libraries[is_cuda]:
            for address, kind, name in find_rows(
                get_cached_listing(directory, library, "nm", "nm", "-p", "--defined-only"), defined
            ):
                if kind in "tT":
                    entry, checked = base + int(address, 16), checked + 1
                    if ctypes.string_at(entry, 6) != b"\xff\x25\0\0\0\0" or read_pointer(entry + 6) not in overlay:
                        stale += (
                            [name]
                            if kind == "t" or not is_new(ctypes.cast(process[name], ctypes.c_void_p).value)
                            else []
                        )
        for address, _, name in find_rows(
            get_cached_listing(directory, library, "relocations", "objdump", "-R"), defined
        ):
            if defined[name.partition("@")[0]] != "T":
                checked += 1
                stale += [] if is_new(read_pointer(base + int(address, 16))) else [name]

    for kind, name in rows if is_cuda else ():
        # REGISTER_DISPATCH makes a variable `<stub>__register`; the stub's second word is its CUDA kernel.
        if registered := re.fullmatch(r"_ZN2at6native.*?L[0-9]+(\w+)__registerE", name) if kind in "bd" else None:
            stub = f"_ZN2at6native{len(registered[1])}{registered[1]}E"
            kernel, checked = (
                read_pointer(ctypes.cast(process[stub], ctypes.c_void_p).value + POINTER_SIZE),
                checked + 1,
            )
            stale += [] if kernel in overlay or not kernel else [stub]
    print(json.dumps({"checked": checked, "stale": stale}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

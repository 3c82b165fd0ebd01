"""Content fingerprints of compilers, independent of the install path.

A driver or a wrapper script does not identify a compiler, so a fingerprint also covers the programs that it runs.
"""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from torchforge.discovery.cache import run_cached_probe
from torchforge.tools.process import run_captured

_NVCC_SUBPROGRAMS = ("cudafe++", "ptxas", "../nvvm/bin/cicc")
_READ_BLOCK_SIZE = 2**20


def compute_compiler_fingerprint(driver: Path, compiler_proper: str = "cc1plus") -> str:
    """Return the fingerprint of `driver`, its assembler and `compiler_proper`, GCC's subprogram for the language."""

    def query_subprogram_names() -> list[str]:
        return [run_captured([driver, f"-print-prog-name={name}"]).stdout.strip() for name in (compiler_proper, "as")]

    names = run_cached_probe(f"subprograms with {compiler_proper}", [driver], query_subprogram_names)
    paths = [shutil.which(name) for name in names if name]
    return _compute_fingerprint(driver, [Path(path) for path in paths if path])


def compute_nvcc_fingerprint(nvcc: Path) -> str:
    paths = [nvcc.resolve().parent / name for name in _NVCC_SUBPROGRAMS]
    return _compute_fingerprint(nvcc, [path for path in paths if path.is_file()])


def _compute_fingerprint(driver: Path, subprograms: Sequence[Path]) -> str:
    programs = [driver, *subprograms]

    def hash_programs() -> str:
        version_output = run_captured([driver, "--version"]).stdout
        # Clang also prints its install directory.
        version_lines = [line for line in version_output.splitlines() if " /" not in line]
        # The programs total hundreds of megabytes, so they are streamed and not passed to `compute_digest`.
        digest = hashlib.sha256(repr(version_lines).encode())
        for program in programs:
            with program.open("rb") as file:
                while block := file.read(_READ_BLOCK_SIZE):
                    digest.update(block)
        return digest.hexdigest()

    return run_cached_probe("fingerprint", programs, hash_programs)

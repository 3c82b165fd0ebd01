"""Verify after a build that the libraries load as configured.

Every `forge build` imports this module for `compute_linkage_digest`, so the audit's own modules are imported lazily.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

from torchforge.common.errors import Finding, sort_by_severity
from torchforge.common.files import glob_sorted
from torchforge.resolve.configuration import Configuration
from torchforge.runtime.elf import read_linkage
lazy from torchforge.diagnose.audit import import_probe, loader


def compute_linkage_digest(package_directory: Path) -> str:
    """Return a digest of the names, dependencies and search paths of the libraries in `package_directory`.

    Relinking a library with different code does not change it. The value is stored in the build directory.
    """
    linkages = [(library.name, read_linkage(library)) for library in find_built_libraries(package_directory)]
    return f"{zlib.crc32(ascii(linkages).encode()):08x}"


def find_built_libraries(package_directory: Path) -> list[Path]:
    return [*glob_sorted(package_directory, "*.so"), *glob_sorted(package_directory, "lib/*.so")]


def audit_build(configuration: Configuration, environ: Mapping[str, str], cwd: Path) -> list[Finding]:
    """Load and import the built package, and compare it with `configuration`.

    The import runs in `cwd`, which must not contain another copy of the package.
    """
    trace = loader.trace_built_libraries(find_built_libraries(configuration.package_directory), configuration, environ)
    import_result = import_probe.run_import_probe(configuration, environ, cwd)
    # Only the real import shows the libraries that are opened with dlopen().
    loaded_files = [*trace.loaded_files, *import_result.mapped_files]
    return sort_by_severity(
        [
            *trace.findings,
            *loader.check_loaded_files(loaded_files, configuration),
            *import_probe.check_import_result(import_result, configuration),
        ]
    )

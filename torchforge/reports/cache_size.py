"""Warns if the compiler cache is too small for the build, which otherwise shows only as unexplained cache misses."""

import os
import re

from torchforge.common.errors import Finding
from torchforge.reports.timings import load_timings
from torchforge.resolve.configuration import Configuration
from torchforge.tools.process import run_captured

# The factor by which ccache compresses object files. See docs/performance.md.
_COMPRESSION_RATIO = 5
# The current build, and one more for another branch or preset.
_CACHED_BUILD_COUNT = 2
_MIN_SUGGESTED_GIGABYTES = 25
_EXPONENTS_BY_PREFIX = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def check_cache_size(configuration: Configuration) -> list[Finding]:
    """Return a warning if the build uses ccache, and its `max_size` cannot hold `_CACHED_BUILD_COUNT` such builds."""
    ccache = configuration.variables.get("CMAKE_CXX_COMPILER_LAUNCHER", "").rpartition(";")[2]
    if os.path.basename(ccache) != "ccache":
        return []
    result = run_captured([ccache, "--get-config", "max_size"], env=configuration.get_build_environment())
    max_bytes = parse_size(result.stdout)
    required_bytes = _measure_object_files(configuration) * _CACHED_BUILD_COUNT // _COMPRESSION_RATIO
    if max_bytes == 0 or max_bytes >= required_bytes:
        return []
    suggested_gigabytes = max(_MIN_SUGGESTED_GIGABYTES, 2 * required_bytes // 10**9 + 1)
    return [
        Finding(
            "cache-too-small",
            "warning",
            "ccache's max_size is too small for this build, so it will evict objects that you still need.",
            evidence=f"The limit is {max_bytes / 1e6:,.2f} MB; "
            f"two builds like this one take about {required_bytes / 1e6:,.2f} MB.",
            fix=f"Run: ccache --max-size {suggested_gigabytes}G",
        )
    ]


def parse_size(text: str) -> int:
    """Return the bytes in a size as ccache prints it, such as `5.0G`, `5.0 GiB` or `500 kB`. 0 means no limit."""
    match = re.match(r"\s*([0-9]{1,15}(?:\.[0-9]+)?) ?([kKMGT]?)(i?)", text)
    if not match:
        return 0
    number, prefix, binary_marker = match.groups()
    base = 1024 if binary_marker else 1000
    return int(float(number) * base ** _EXPONENTS_BY_PREFIX[prefix.upper()])


def _measure_object_files(configuration: Configuration) -> int:
    """Return the total size in bytes of the existing object files that have a recorded compile time."""
    outputs = load_timings(configuration.build_dir).seconds_by_output
    object_files = [configuration.build_dir / output for output in outputs if output.endswith(".o")]
    return sum(file.stat().st_size for file in object_files if file.exists())

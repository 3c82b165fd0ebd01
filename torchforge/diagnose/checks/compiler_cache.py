"""Check that ccache can write to its cache directory. Otherwise every compile fails."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.checks.resources import find_existing_ancestor
from torchforge.resolve.plan import Plan
from torchforge.tools.process import run_captured


def check_cache_directory(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    ccache = plan.machine.tools.ccache
    if not ccache or not _uses_ccache(plan):
        return
    config = _read_ccache_config(ccache.path, environ)
    if config.get("disable") == "true" or config.get("read_only") == "true" or not config.get("cache_dir"):
        return
    cache_directory = Path(config["cache_dir"]).absolute()
    try:
        # ccache creates missing directories itself. Permission bits would not reveal a read-only mount.
        tempfile.TemporaryFile(dir=find_existing_ancestor(cache_directory)).close()
    except OSError as error:
        yield create_finding("compiler-cache-unwritable", f"{error.strerror}.", directory=cache_directory)


def _uses_ccache(plan: Plan) -> bool:
    launcher = plan.settings.options.get("CMAKE_CXX_COMPILER_LAUNCHER")
    if launcher:
        return os.path.basename(launcher.value) == "ccache"
    return plan.settings.is_enabled("USE_CCACHE", default=True)


def _read_ccache_config(ccache: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Parse the lines `(origin) name = value` of `ccache --show-config`."""
    config = {}
    for line in run_captured([ccache, "--show-config"], env=environ).stdout.splitlines():
        origin_and_name, _, value = line.partition(" = ")
        config[origin_and_name.rpartition(" ")[2]] = value
    return config

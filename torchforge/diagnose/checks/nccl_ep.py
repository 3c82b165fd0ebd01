"""Check the clone of NCCL EP, which PyTorch's CMake creates if it is missing but never updates."""

from collections.abc import Iterator, Mapping

from torchforge.checkout.nccl_ep import OPTION, NcclEpSource, read_nccl_ep_source
from torchforge.common.errors import Finding
from torchforge.diagnose.catalog import create_finding
from torchforge.resolve.plan import Plan
from torchforge.tools import git
from torchforge.tools.git_submodules import is_empty_checkout, is_repository


def get_required_source(plan: Plan) -> NcclEpSource | None:
    """Return the pinned NCCL EP source if `plan` compiles it from a clone, or else None."""
    nccl = plan.selection.libraries.get("nccl")
    if not (nccl or plan.selection.uses_bundled_nccl) or not plan.settings.is_enabled(OPTION, default=True):
        return None
    source = read_nccl_ep_source(plan.checkout.root)
    if source is None or (nccl and nccl.version < source.min_nccl_version):
        return None
    capabilities = (architecture.capability for architecture in plan.selection.architectures)
    if all(major * 10 + minor < source.min_architecture for major, minor in capabilities):
        return None
    return source


def is_outdated(plan: Plan, source: NcclEpSource) -> bool:
    """Return whether the clone exists and lacks `source.revision`. The user's commits on top of it are accepted."""
    clone = plan.checkout.root / source.path
    if not is_repository(clone):
        return False
    # git also fails if the revision has not been fetched, which means the same.
    return not git.run_command(clone, "merge-base", "--is-ancestor", source.revision, "HEAD").ok


def check_clone(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    source = get_required_source(plan)
    if source is None:
        return
    clone = plan.checkout.root / source.path
    if not clone.exists():
        yield create_finding("clone-during-configure", path=source.path, url=source.url, preset=plan.name)
    elif is_empty_checkout(clone) or is_outdated(plan, source):
        yield create_finding("clone-out-of-date", path=source.path, revision=source.revision, preset=plan.name)

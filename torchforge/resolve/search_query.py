"""Converts the settings to the query that discovery runs."""

from torchforge.checkout.tree import Checkout
from torchforge.common.libraries import CUDA_LIBRARY_NAMES, LIBRARY_SPECS
from torchforge.discovery.machine import SearchQuery
from torchforge.discovery.search_paths import SearchLocation, get_install_prefix
from torchforge.settings.layer import SettingValue
from torchforge.settings.model import Settings

_UNSET = SettingValue("", "")


def create_checkout_query(checkout: Checkout, settings: Settings) -> SearchQuery:
    """Return the query for the dependencies that `checkout` supports and `settings` do not exclude."""
    names = [name for name in checkout.dependencies if not settings.dependencies[name].excludes_installation]
    if "cuda" not in names:
        names = [name for name in names if name not in CUDA_LIBRARY_NAMES]
    return create_search_query(names, settings)


def create_search_query(dependency_names: list[str], settings: Settings) -> SearchQuery:
    cc = settings.compilers.get("cc", _UNSET)
    cxx = settings.compilers.get("cxx", _UNSET)
    cuda_host = settings.compilers.get("cuda_host", _UNSET)
    return SearchQuery(
        dependencies=dependency_names,
        explicit_locations=_get_explicit_locations(settings),
        static_libraries=[name for name, spec in LIBRARY_SPECS.items() if settings.is_enabled(spec.static_switch)],
        prefix_path=settings.prefix_path,
        cxx=cxx.value,
        cc=cc.value,
        compiler_origin=cxx.origin or cc.origin,
        cuda_host_cxx=cuda_host.value,
        cuda_host_origin=cuda_host.origin,
    )


def _get_explicit_locations(settings: Settings) -> dict[str, SearchLocation]:
    locations = {}
    for name, setting in settings.dependencies.items():
        directory = setting.root or setting.include_dir or setting.library_dir
        if directory:
            root = setting.root or get_install_prefix(directory)
            locations[name] = SearchLocation(root, setting.origin, setting.include_dir, setting.library_dir)
    return locations

"""Check the remote cache and the compile farm. An unreachable service is only a warning: the build runs without it."""

import os
from collections.abc import Iterator, Mapping

from torchforge.common.errors import Finding
from torchforge.diagnose.catalog import create_finding
from torchforge.discovery.services import FarmStatus, query_cache_status
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import SettingValue
from torchforge.settings.secrets import get_secret_path
from torchforge.settings.service_addresses import strip_attributes


def check_remote_services(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    services = plan.settings.remote_build
    service_setting = services.farm or services.remote_cache
    if not service_setting:
        return
    for name, launcher in plan.settings.options.items():
        if name.endswith("_COMPILER_LAUNCHER") and os.path.basename(launcher.value) not in ("", "ccache"):
            yield create_finding(
                "conflicting-settings/launcher",
                name=name,
                origin=launcher.origin,
                service_origin=service_setting.origin,
            )
    if services.remote_cache:
        yield from _check_remote_cache(plan, services.remote_cache)
    if services.farm and plan.machine.farm:
        if plan.machine.tools.sccache is None:
            yield create_finding("sccache-missing", origin=services.farm.origin)
        if services.farm.value not in services.secrets:
            yield create_finding("farm-token-missing", url=services.farm.value)
        yield from check_farm_status(services.farm.value, plan.machine.farm)


def check_farm_status(url: str, status: FarmStatus) -> list[Finding]:
    if status.is_refused:
        return [create_finding("farm-token-refused", url=url)]
    if not status.is_usable:
        return [create_finding("farm-unavailable", url=url, problem=status.problem or "it has no workers")]
    return []


def _check_remote_cache(plan: Plan, address: SettingValue) -> Iterator[Finding]:
    if not plan.settings.is_enabled("USE_CCACHE", default=True):
        yield create_finding("remote-cache-needs-ccache", origin=address.origin, state="disabled by USE_CCACHE")
    elif plan.machine.tools.ccache is None:
        yield create_finding("remote-cache-needs-ccache", origin=address.origin, state="missing or older")
    services = plan.settings.remote_build
    url = strip_attributes(address.value)
    status = query_cache_status(
        url, services.secrets.get(address.value, ""), needs_write_access=not services.is_read_only
    )
    if status.is_refused:
        yield create_finding("remote-cache-refused", url=url, file=get_secret_path(url))
    elif status.problem:
        yield create_finding("remote-cache-unavailable", url=url, problem=status.problem)

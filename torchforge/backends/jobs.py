"""Computes the job count for each build, because the available memory and farm workers change between builds."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torchforge.discovery.host import read_host
from torchforge.reporter import Reporter
from torchforge.resolve.configuration import Configuration
from torchforge.settings.variables import JOB_COUNT_VARIABLES, parse_job_count
lazy from torchforge.diagnose.checks.remote_services import check_farm_status
lazy from torchforge.discovery.services import query_farm_status
lazy from torchforge.settings.secrets import read_stored_secret

_LOCAL_JOBS_VARIABLE = "FORGE_LOCAL_JOBS"


class JobAllocation(NamedTuple):
    configuration: Configuration
    """Its environment gives the compiler launcher the local job limit and the state of the farm."""
    job_count: int


def allocate_jobs(configuration: Configuration, requested_job_count: int | None, reporter: Reporter) -> JobAllocation:
    """Choose the job count: `requested_job_count`, else the user's setting, else from the host and the farm."""
    job_count = requested_job_count or _get_job_count_setting(configuration)
    host = read_host()
    if not configuration.farm:
        job_count = job_count or host.default_jobs
        return JobAllocation(_add_environment(configuration, {_LOCAL_JOBS_VARIABLE: str(job_count)}), job_count)
    farm_core_count = _query_farm_core_count(configuration.farm.url, reporter)
    if farm_core_count:
        # The launcher and sccache both run local compilers, so each gets half of the memory.
        local_job_count = replace(host, memory=host.memory // 2).default_jobs
        variables = {_LOCAL_JOBS_VARIABLE: str(local_job_count)}
    else:
        variables = {_LOCAL_JOBS_VARIABLE: str(host.default_jobs), "FORGE_FARM_IS_DOWN": "1"}
    return JobAllocation(_add_environment(configuration, variables), job_count or host.get_job_count(farm_core_count))


def halve_local_jobs(configuration: Configuration) -> Configuration:
    """Return `configuration` with half the limit on local compilers, if it has such a limit."""
    local_job_count = configuration.environment.get(_LOCAL_JOBS_VARIABLE)
    if not local_job_count:
        return configuration
    return _add_environment(configuration, {_LOCAL_JOBS_VARIABLE: str(max(1, int(local_job_count) // 2))})


def _get_job_count_setting(configuration: Configuration) -> int | None:
    """Return the job count from the current environment, else from the configured settings, else None."""
    for name in JOB_COUNT_VARIABLES:
        if os.environ.get(name):
            return parse_job_count(os.environ[name], name)
    if configuration.jobs_origin == "settings":
        return configuration.jobs
    return None


def _add_environment(configuration: Configuration, variables: Mapping[str, str]) -> Configuration:
    return replace(configuration, environment={**configuration.environment, **variables})


def _query_farm_core_count(url: str, reporter: Reporter) -> int:
    """Return the number of cores in the farm at `url`. Warn and return 0 if the farm is unusable."""
    status = query_farm_status(url, read_stored_secret(url))
    reporter.report_findings(replace(finding, severity="warning") for finding in check_farm_status(url, status))
    if not status.is_usable:
        return 0
    return status.cores

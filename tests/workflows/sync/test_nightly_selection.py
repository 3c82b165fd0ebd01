from datetime import date
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.errors import ForgeError, UsageError
from torchforge.workflows.nightlies.index import parse_nightly
from torchforge.workflows.sync.nightly_selection import NightlyQuery, parse_nightly_query, select_nightly

VERSION_PREFIX = "2.7.0.dev2025"
VERSION_SUFFIXES = ["0103+cu118", "0103+cu126", "0103+cu128", "0102+cpu", "0102+cu124", "0101+cpu"]
DATE_FORMATS = ["%Y-%m-%d", " %Y%m%d", "%Y/%m/%d", "torch==2.7.0.dev%Y%m%d+cpu"]


def select_from_stub_index(query, cuda_version):
    nightlies = [parse_nightly(VERSION_PREFIX + suffix) for suffix in VERSION_SUFFIXES]
    index = SimpleNamespace(iter_nightlies=lambda: iter(nightlies))
    commits_by_day = {nightly.day: "commit" for nightly in nightlies}
    return select_nightly(index, query, cuda_version, commits_by_day, None)


@given(st.dates(date(2018, 1, 1)), st.sampled_from(DATE_FORMATS))
def test_query_accepts_each_date_format(day, date_format):
    assert parse_nightly_query(day.strftime(date_format), None).day == day


@pytest.mark.parametrize(
    ("date_or_version", "variant"),
    [("2025-13-01", None), ("2.6.0", None), ("", None), (None, "gpu"), ("2.7.0.dev20250101+cpu", "cu126")],
)
def test_invalid_query_is_usage_error(date_or_version, variant):
    with pytest.raises(UsageError):
        parse_nightly_query(date_or_version, variant)


@pytest.mark.parametrize(
    ("query", "cuda_version", "expected_suffix"),
    [
        (NightlyQuery(), (), "0102+cpu"),
        (NightlyQuery(), (12, 1), "0103+cu126"),
        (NightlyQuery(), (12, 9), "0103+cu128"),
        (NightlyQuery(variant="cu124"), (12, 4), "0102+cu124"),
        (NightlyQuery(date(2025, 1, 1)), (), "0101+cpu"),
    ],
)
def test_newest_compatible_nightly_is_selected(query, cuda_version, expected_suffix):
    assert select_from_stub_index(query, cuda_version).version == VERSION_PREFIX + expected_suffix


@pytest.mark.parametrize(
    ("query", "cuda_version", "expected_fix"),
    [
        (NightlyQuery(date(2025, 1, 3)), (), "The nearest are 2.7.0.dev20250102+cpu"),
        (NightlyQuery(), (13, 0), "/nightly/cu130"),
    ],
)
def test_missing_nightly_suggests_alternative(query, cuda_version, expected_fix):
    with pytest.raises(ForgeError) as error:
        select_from_stub_index(query, cuda_version)
    assert expected_fix in error.value.findings[0].fix

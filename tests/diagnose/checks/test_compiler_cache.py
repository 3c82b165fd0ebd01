import shutil

import pytest
from support import write_file


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_reports_unwritable_cache_directory_if_ccache_is_used(doctor):
    unwritable_directory = write_file(doctor.directory / "file") / "cache"
    finding = doctor.expect_single_finding(
        "compiler-cache-unwritable", "error", USE_CCACHE=1, CCACHE_DIR=unwritable_directory
    )
    assert "CCACHE_DIR" in finding["fix"]
    assert doctor.has_no_findings(USE_CCACHE=0, CCACHE_DIR=unwritable_directory)
    assert doctor.has_no_findings(USE_CCACHE=1, CCACHE_DIR=doctor.directory / "new/cache")

import re

from torchforge.common.finding_kinds import load_finding_kinds
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.diagnose.manual import render_troubleshooting_page


def test_page_has_exactly_one_entry_for_each_kind():
    page = render_troubleshooting_page()
    headings = re.findall(r"^### (\S+)$", page, re.MULTILINE)
    table_rows = re.findall(r"^\| `(\S+)` \|", page, re.MULTILINE)
    assert sorted(headings + table_rows) == sorted(load_finding_kinds(libraries=LIBRARY_SPECS))

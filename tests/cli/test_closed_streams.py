import pytest
from support import FORGE, run_command, write_file


@pytest.mark.parametrize("redirections", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_command_succeeds_with_closed_standard_streams(tmp_path, redirections):
    log = write_file(tmp_path / "log", "c++: fatal error: Killed signal terminated program cc1plus\n")
    assert run_command("sh", "-c", f'"$@" {redirections}', "sh", *FORGE, "explain", log).stderr == ""

"""The output of `forge completion` in real shells."""

import shutil

import pytest
from support import FORGE, run_command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("con", "configure"), ("-C x build --comp", "--compile-only"), ("configure --preset cpu-dev", "cpu-dev")],
)
def test_bash_completes_the_last_argument(arguments, expected):
    script = run_command(*FORGE, "completion", "bash").stdout
    query = f"COMP_WORDS=(forge {arguments}); COMP_CWORD={len(arguments.split())}; _forge; echo ${{COMPREPLY[@]}}"
    assert run_command("bash", "-c", f"{script}\n{query}").stdout.split() == [expected]


@pytest.mark.parametrize(
    ("shell", "query", "expected"),
    [("fish", "complete -C 'forge build --comp'", "--compile-only"), ("zsh", "echo $_comps[forge]", "_forge")],
)
def test_shell_loads_its_completion_script(shell, query, expected, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    script = run_command(*FORGE, "completion", shell).stdout
    assert expected in run_command("env", f"HOME={tmp_path}", shell, "-c", f"{script}\n{query}").stdout

"""Start the user's shell.

Startup files often activate a Python environment, so forge's variables are set again after those files have run.
"""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.project.child_process import to_shell_status
from torchforge.resolve.configuration import Configuration
from torchforge.tools import process
from torchforge.workflows.shell.environment import EnvironmentChanges
from torchforge.workflows.shell.syntax import format_changes

_BASHRC_TEMPLATE = """\
if [ -f ~/.bashrc ]; then . ~/.bashrc; fi
{assignments}
PS1="(forge $FORGE_SHELL) $PS1"
"""
# zsh has no option for another startup file. ZDOTDIR points it at these two, which run the user's files.
_ZSHENV_TEMPLATE = """\
{restore_zdotdir}
if [ -f "${{ZDOTDIR:-$HOME}}/.zshenv" ]; then . "${{ZDOTDIR:-$HOME}}/.zshenv"; fi
_forge_zdotdir=${{ZDOTDIR:-$HOME}} ZDOTDIR={startup_directory}
"""
_ZSHRC_TEMPLATE = """\
ZDOTDIR=$_forge_zdotdir; unset _forge_zdotdir
if [ -f "$ZDOTDIR/.zshrc" ]; then . "$ZDOTDIR/.zshrc"; fi
{assignments}
PS1="(forge $FORGE_SHELL) $PS1"
"""
_FISH_PROMPT = """\
functions -c fish_prompt _forge_prompt
function fish_prompt; set -l prompt (_forge_prompt); printf '(forge %s) ' $FORGE_SHELL; string join \\n -- $prompt; end
"""


def get_user_shell() -> str:
    return os.environ.get("SHELL") or "/bin/sh"


def run_shell(changes: EnvironmentChanges, configuration: Configuration, cwd: Path, command_line: str | None) -> int:
    """Run `command_line` in the user's shell, or an interactive shell if it is None. Return the exit status."""
    program = shutil.which(get_user_shell())
    if program is None:
        cause = f"SHELL is {get_user_shell()}, which is not an executable program."
        raise ForgeError("command-not-found", cause, fix="Set SHELL to the path of a shell.")
    shell_name = Path(program).name
    environment = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    assignments = format_changes(shell_name, changes, configuration)
    command = [program]
    with tempfile.TemporaryDirectory(prefix="forge-shell-") as startup_directory:
        if shell_name == "bash":
            rc_file = Path(startup_directory, "rc")
            rc_file.write_bytes(os.fsencode(_BASHRC_TEMPLATE.format(assignments=assignments)))
            command += ["--rcfile", str(rc_file)]
        elif shell_name == "zsh" and command_line is None and os.isatty(0):
            _write_zsh_startup_files(startup_directory, assignments)
            environment["ZDOTDIR"] = startup_directory
        elif shell_name == "fish":
            init_command = assignments
            if command_line is None:
                init_command += f"\n{_FISH_PROMPT}"
            command += ["--init-command", init_command]
        if command_line is not None:
            command += ["-c", command_line]
        return to_shell_status(process.run_attached(command, cwd=cwd, env=environment))


def _write_zsh_startup_files(directory: str, assignments: str) -> None:
    restore_zdotdir = "unset ZDOTDIR"
    user_zdotdir = os.environ.get("ZDOTDIR")
    if user_zdotdir:
        restore_zdotdir = f"ZDOTDIR={shlex.quote(user_zdotdir)}"
    zshenv = _ZSHENV_TEMPLATE.format(restore_zdotdir=restore_zdotdir, startup_directory=shlex.quote(directory))
    Path(directory, ".zshenv").write_bytes(os.fsencode(zshenv))
    Path(directory, ".zshrc").write_bytes(os.fsencode(_ZSHRC_TEMPLATE.format(assignments=assignments)))

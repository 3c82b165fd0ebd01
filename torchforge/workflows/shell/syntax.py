"""Format environment changes for shells, `.env` files and Jupyter."""

import json
import shlex

from torchforge.backends.build_python import get_child_python
from torchforge.common.errors import ForgeError
from torchforge.resolve.configuration import Configuration
from torchforge.workflows.shell.environment import EnvironmentChanges

OUTPUT_FORMATS = ("sh", "bash", "zsh", "fish", "dotenv", "jupyter")


def format_changes(output_format: str, changes: EnvironmentChanges, configuration: Configuration) -> str:
    """Format `changes` in one of `OUTPUT_FORMATS`. Any other `output_format` is treated as a POSIX shell."""
    match output_format:
        case "jupyter":
            return _format_kernel_spec(changes, configuration)
        case "fish":
            format_assignment = _format_fish_assignment
        case "dotenv":
            format_assignment = _format_dotenv_assignment
        case _:
            format_assignment = _format_posix_assignment
    return "\n".join(format_assignment(name, value) for name, value in changes.items())


def _format_posix_assignment(name: str, value: str | None) -> str:
    # The semicolon keeps the statements apart in an unquoted `eval $(...)`, which joins the lines.
    if value is None:
        return f"unset {name};"
    return f"export {name}={shlex.quote(value)};"


def _format_fish_assignment(name: str, value: str | None) -> str:
    if value is None:
        return f"set -e {name};"
    escaped_value = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"set -gx {name} '{escaped_value}';"


def _format_dotenv_assignment(name: str, value: str | None) -> str:
    # Parsers of this format agree only on plain text in single quotes, and none can unset a variable.
    if value and ("'" in value or "\n" in value or "${" in value):
        cause = f"The value of {name} contains a quote, a newline or `${{`, which a .env file cannot represent."
        raise ForgeError("bad-path", cause, fix="Start the editor from `forge shell` instead.")
    return f"{name}='{value or ''}'"


def _format_kernel_spec(changes: EnvironmentChanges, configuration: Configuration) -> str:
    python = get_child_python({"PATH": changes.get("PATH") or ""}, configuration.python.path)
    kernel_spec = {
        "argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": f"{configuration.root.name} ({configuration.preset})",
        "language": "python",
        # Jupyter expands `$` in the values.
        "env": {name: (value or "").replace("$", "$$") for name, value in changes.items()},
    }
    return json.dumps(kernel_spec, indent=2)

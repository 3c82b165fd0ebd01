"""The state that every command receives: its working directory, its terminal and its JSON document."""

import argparse
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from torchforge.cli.terminal import Terminal
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.redaction import REDACTED, contains_secret, redact_secrets
from torchforge.project.project import Project
from torchforge.reporter import CommandOutput


class Context:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._directory_argument = arguments.directory or "."
        self.is_json_output = bool(getattr(arguments, "json", False))
        # Standard output may be reserved for the JSON document or for the command's child process.
        is_stdout_reserved = self.is_json_output or getattr(arguments, "runs_child", False)
        message_stream = sys.stderr if is_stdout_reserved else sys.stdout
        self.terminal = Terminal(message_stream, arguments.verbose, arguments.quiet)
        self.document: dict[str, Any] = {}
        """The output of `--json`. A command adds each field as soon as it is known, so a failure prints it too."""

    @cached_property
    def working_directory(self) -> Path:
        """The directory that relative paths start from: the value of `-C`, or else the current directory."""
        return Path(self._directory_argument).expanduser().absolute()

    @cached_property
    def project(self) -> Project:
        return Project(self.working_directory, self.terminal)

    @property
    def project_root(self) -> Path | None:
        """The root of the project, or None if the working directory is outside any project."""
        try:
            return self.project.root
        except ForgeError:
            return None

    def show_output(self, output: CommandOutput) -> None:
        """Print the text of `output`, and add its fields to the JSON document."""
        self.document |= output.document
        for item in output.text:
            if isinstance(item, str):
                self.terminal.log_info(item)
            elif isinstance(item, Finding):
                self.terminal.report_findings([item])
            else:
                self.terminal.print_table(item)

    def finish_command(self, exit_status: int = 0) -> int:
        """Print the JSON document if `--json` was passed, and return `exit_status`."""
        if self.is_json_output:
            print(json.dumps(_redact_json(self.document), indent=2))
        return exit_status

    def report_failure(self, error: ForgeError) -> int:
        """Print `error`, put its findings first in the JSON document, and return its exit status."""
        self.terminal.report_findings(error.findings)
        if error.log:
            print(f"The full log is {error.log}", file=sys.stderr)
        error_findings = [finding.to_json() for finding in error.findings]
        other_findings = [finding for finding in self.document.get("findings", []) if finding not in error_findings]
        self.document["findings"] = error_findings + other_findings
        return self.finish_command(error.exit_code)


def _redact_json(value: Any, key: str = "") -> Any:
    """Return a copy of `value` without secrets. `key` is the name that `value` has in its parent object."""
    if isinstance(value, dict):
        return {name: _redact_json(member, name) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_json(element) for element in value]
    if not isinstance(value, str):
        return value
    redacted_value = redact_secrets(value)
    is_variable = key.isupper()
    if is_variable and redacted_value == value and contains_secret(key, value):
        # Only the name of the variable identifies the secret, so the entire value is replaced.
        return REDACTED
    return redacted_value

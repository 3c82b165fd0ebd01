"""The interface through which the lower layers report progress and findings. Only `cli` prints."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torchforge.common.errors import Finding
lazy from torchforge.resolve.plan import Plan

Table = Sequence[Sequence[str]]


@dataclass
class CommandOutput:
    """A command's result in both formats: the fields of its JSON document, and its text."""

    document: dict[str, Any] = field(default_factory=dict)
    text: list[str | Table | Finding] = field(default_factory=list)

    @property
    def has_error(self) -> bool:
        return any(isinstance(item, Finding) and item.severity == "error" for item in self.text)


class Activity(Protocol):
    def update_progress(self, done: int, total: int, step: str) -> None: ...

    def log_output(self, line: str) -> None:
        """Show a line of a tool's output, such as a compiler diagnostic."""

    def log_verbose(self, line: str) -> None:
        """Show `line` only under `-v`."""


class Reporter(Protocol):
    is_verbose: bool

    def log_info(self, text: str) -> None: ...

    def report_findings(self, findings: Iterable[Finding]) -> None: ...

    def request_confirmation(self, question: str) -> bool | None:
        """Ask a yes/no `question`. Return None if there is no terminal to read the response from."""

    def print_plan(self, plan: Plan) -> None: ...

    def start_activity(self, title: str) -> AbstractContextManager[Activity]: ...

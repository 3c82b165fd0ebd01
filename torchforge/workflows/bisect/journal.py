"""Store the completed steps of a bisection, so that the same command resumes after an interrupt."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import read_text_or_empty, remove_files, write_atomically
from torchforge.workflows.bisect.search import Verdict

_FORMAT_VERSION = 1
_SHA256_LENGTH = 64


@dataclass(frozen=True)
class BisectStep:
    """The result of testing one commit."""

    commit: str
    verdict: Verdict
    reason: str
    """Why the commit was skipped, or how the command failed."""
    built_with: str
    """The preset or nightly wheel that built the commit. Empty if no build succeeded."""
    exit_status: int | None
    """The command's exit status, or None if it did not run."""
    is_importable: bool
    """False if importing the built package failed."""
    is_nightly: bool
    """Whether the step tested the nightly wheel of this commit."""
    seconds: float
    log_path: str | None

    def to_json(self) -> dict[str, Any]:
        """Return the step as it appears in the journal and in the `--json` output."""
        return {
            "commit": self.commit,
            "verdict": self.verdict.value,
            "reason": self.reason,
            "built_with": self.built_with,
            "status": self.exit_status,
            "imports": self.is_importable,
            "is_nightly": self.is_nightly,
            "seconds": self.seconds,
            "log": self.log_path,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> BisectStep:
        return cls(
            commit=document["commit"],
            verdict=Verdict(document["verdict"]),
            reason=document["reason"],
            built_with=document["built_with"],
            exit_status=document["status"],
            is_importable=document["imports"],
            is_nightly=document["is_nightly"],
            seconds=document["seconds"],
            log_path=document["log"],
        )


class BisectJournal:
    def __init__(self, directory: Path, inputs: object) -> None:
        """Open the journal in `directory` for the bisection that the JSON value `inputs` identifies.

        A corrupt journal, or one that was written for other inputs, is ignored. The first new step overwrites it.
        """
        self._path = directory / "journal.json"
        self._inputs_digest = compute_digest(json.dumps(inputs), _SHA256_LENGTH)
        self.steps = self._load_steps()

    def add_step(self, step: BisectStep) -> None:
        self.steps.append(step)
        document = {
            "format": _FORMAT_VERSION,
            "question": self._inputs_digest,
            "steps": [step.to_json() for step in self.steps],
        }
        write_atomically(self._path, json.dumps(document, indent=1) + "\n")

    def delete_file(self) -> None:
        remove_files(self._path)

    def _load_steps(self) -> list[BisectStep]:
        try:
            document = json.loads(read_text_or_empty(self._path))
            if document["format"] != _FORMAT_VERSION or document["question"] != self._inputs_digest:
                return []
            return [BisectStep.from_json(step) for step in document["steps"]]
        except KeyError, TypeError, ValueError:
            return []

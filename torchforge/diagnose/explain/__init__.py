"""Diagnose a build or crash log with the rules in `knowledge/`.

The stages are:

1. `reader` decodes the bytes and truncates very long lines.
2. `cleanup` removes escape sequences and CI prefixes.
3. `scanner` matches the rules' signatures, and assigns each match to a log and a step (`log_steps`).
4. `ranking` selects and orders the matches to report.
5. `refinement` extracts facts from each match's excerpt and selects the most specific message.

In a checkout, `diagnose.investigation` then checks the result against the build and the history.
"""

from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.diagnose.explain.cleanup import clean_chunks
from torchforge.diagnose.explain.ranking import rank_matches
from torchforge.diagnose.explain.reader import decode_stream, split_into_chunks, truncate_long_lines
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.diagnose.explain.rules import load_rules
from torchforge.diagnose.explain.scanner import find_matches
lazy from torchforge.diagnose.investigation import investigate_diagnoses

__all__ = ["diagnose_text", "explain_stream", "explain_text"]


def explain_stream(stream: BufferedReader, root: Path | None = None, build_dir: Path | None = None) -> list[Finding]:
    """Return the findings, root cause first. Read `stream` once without seeking; raise ForgeError if it is not text.

    The history of the checkout `root` is searched for a fix. Causes are checked against `build_dir`, which must be a
    complete source build of `root`.
    """
    return _create_findings(_diagnose_chunks(decode_stream(stream)), root, build_dir)


def explain_text(text: str, root: Path | None = None, build_dir: Path | None = None) -> list[Finding]:
    """Return the findings for the log `text`, as `explain_stream` does."""
    return _create_findings(diagnose_text(text), root, build_dir)


def diagnose_text(text: str) -> list[Diagnosis]:
    """Return the unverified diagnoses for the log `text`, root cause first."""
    return _diagnose_chunks(split_into_chunks(text))


def _diagnose_chunks(chunks: Iterable[str]) -> list[Diagnosis]:
    return rank_matches(find_matches(clean_chunks(truncate_long_lines(chunks)), load_rules()))


def _create_findings(diagnoses: list[Diagnosis], root: Path | None, build_dir: Path | None) -> list[Finding]:
    if root is None:
        return [diagnosis.to_finding() for diagnosis in diagnoses]
    return investigate_diagnoses(diagnoses, root, build_dir)

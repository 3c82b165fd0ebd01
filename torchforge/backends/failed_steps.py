"""Reports each failed step of a build with `--keep-going`. The diagnosis of a whole log names only one of each kind."""

import re
import shlex
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from torchforge.backends.overlay.engine.config import REFUSAL_PHRASE
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import read_text_if_readable
from torchforge.common.units import format_count
from torchforge.diagnose.explain import explain_text
from torchforge.tools.compile_commands import resolve_wrapped_source

# ninja prints the outputs, the command and then its messages, up to the next status line or a message of its own.
_FAILED_STEP = re.compile(
    r"^FAILED: (?:\[code=[0-9]+\] )?(?P<outputs>.*)\n(?P<command>.*)\n(?:(?!FAILED: |ninja: |\[[0-9]+/[0-9]+\] ).*\n)*",
    re.MULTILINE,
)
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".S")


def add_failed_steps(error: ForgeError, root: Path) -> ForgeError:
    """Return `error` with a diagnosis of each failed step in its log, and a list of them relative to `root`."""
    steps = list(_FAILED_STEP.finditer(read_text_if_readable(error.log))) if error.log else []
    if not steps:
        return error
    # The overlay's refusal of a source gives better advice than the compiler's message does.
    findings = [finding for finding in error.findings if finding.kind == "cannot-overlay"]
    refused_paths = {finding.cause.partition(f" {REFUSAL_PHRASE}")[0] for finding in findings}
    names = [_get_step_name(step, root) for step in steps]
    for name, step in dict(zip(names, steps, strict=True)).items():
        if name not in refused_paths:
            findings += [finding for finding in explain_text(step[0]) if finding.severity == "error"]
    unique_names = sorted(set(names))
    cause = f"The build failed for {format_count(len(unique_names), 'file')}."
    summary = Finding("failed-steps", "error", cause, "\n".join(unique_names))
    return ForgeError.from_findings([*(findings or error.findings), summary], log=error.log)


def _get_step_name(step: re.Match[str], root: Path) -> str:
    """Return the source of a compile step, or the outputs of any other."""
    with suppress(ValueError):
        for option, value in pairwise(shlex.split(step["command"])):
            if option == "-c" and value.endswith(_SOURCE_SUFFIXES) and Path(value).is_absolute():
                return str(resolve_wrapped_source(Path(value))).removeprefix(f"{root}/")
    return step["outputs"].strip()

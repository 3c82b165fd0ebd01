"""Offer to compile the edited CUDA kernels for only the dtypes that their tests use."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.presets.tuning import get_narrowed_kernels
from torchforge.workflows.testing.pytest_process import EventKind, RunResult

# The harness ends the name of a generated test with its device and then its dtypes.
_CUDA_TEST_SUFFIX = re.compile(r"_cuda((?:_(?:bool|u?int(?:8|16|32|64)|b?float16|float(?:32|64)|complex(?:64|128)))*)$")
# With more dtypes than this, narrowing a kernel saves little.
_MAX_DTYPE_COUNT = 3


def suggest_dtypes(
    root: Path, changed_paths: Sequence[str], results: Sequence[RunResult], variables: Mapping[str, str]
) -> list[Finding]:
    """Return a note with the `forge build --dtypes` command, if every CUDA test in `results` names its dtypes.

    It is not applied, because a test may also use a dtype that its name does not show, as for a reference result.
    """
    events = [event for result in results for event in result.list_events(EventKind.COMPLETED)]
    matches = [_CUDA_TEST_SUFFIX.search(event.node_id) for event in events if event.detail != "skipped"]
    suffixes = [match[1] for match in matches if match]
    dtypes = sorted({dtype for suffix in suffixes for dtype in suffix.split("_") if dtype})
    if not all(suffixes) or not 0 < len(dtypes) <= _MAX_DTYPE_COUNT:
        return []
    kernels = [
        path
        for path in changed_paths
        if path.endswith(".cu")
        and path not in get_narrowed_kernels(variables)
        and "AT_DISPATCH_" in read_text_if_readable(root / path)
    ]
    if not kernels:
        return []
    cause = (
        f"The CUDA tests that ran name only {', '.join(dtypes)}, and your kernels are compiled for all their dtypes."
    )
    command = shlex.join(["forge", "build", *kernels, "--dtypes", ",".join(dtypes)])
    return [Finding("fewer-dtypes-suffice", "note", cause, fix=f"To compile later edits faster, run: {command}")]

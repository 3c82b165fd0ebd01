"""Extract facts from a Python exception: the script that raised it, and the missing module or attribute."""

import re

from torchforge.diagnose.explain.excerpts import PYTHON_FRAME, Excerpt
from torchforge.diagnose.explain.owners import Facts, get_file_facts

_MISSING_MODULE = re.compile(r"No module named ['\u2018]?(?P<name>[\w.]*\w)")
_MISSING_MEMBER_PATTERNS = (
    re.compile(r"cannot import name .(?P<member>\w+).(?: from (?:partially initialized module )?.(?P<name>[\w.]+))?"),
    re.compile(r"module .(?P<name>[\w.]+). has no attribute .(?P<member>\w+)"),
)
# The usual names of modules that are compiled from C++ or CUDA.
_COMPILED_MODULE_NAME = re.compile(r"_C|_?ext|\w*_(?:ext|cuda|cpp|backend|kernels?)|\w+CUDA")
_QUOTED_UPPERCASE_KEY = re.compile(r"\s*.([A-Z][A-Z\d_]+).\s*")
# Scripts raise these types deliberately. The others mostly indicate a bug.
_DELIBERATE_EXCEPTIONS = ("RuntimeError", "AssertionError", "OSError", "ValueError", "Exception", "SystemExit")


def extract_python_facts(excerpt: Excerpt, exception: re.Match[str]) -> Facts:
    """Return the facts for `exception`, which is a match of `PYTHON_EXCEPTION` in `excerpt.line`."""
    message = " ".join([excerpt.line[exception.end() :], *excerpt.after])
    facts = {"tool": "python", "exception": exception["type"], "message": message} | _extract_import_facts(message)
    traceback_text = " ".join(excerpt.before)
    frame = PYTHON_FRAME.search(traceback_text)
    if frame:
        facts |= get_file_facts(frame["file"]) | {"source": traceback_text[frame.end() :]}
    key = _QUOTED_UPPERCASE_KEY.fullmatch(message)
    if key:
        facts["variable"] = key[1]
    is_raised_explicitly = any(line.lstrip().startswith(("raise ", "assert ")) for line in excerpt.before)
    if is_raised_explicitly or exception["type"] in _DELIBERATE_EXCEPTIONS:
        facts["fatal_message"] = message
    return facts


def _extract_import_facts(message: str) -> Facts:
    module = _MISSING_MODULE.search(message)
    if module:
        # Python names the shortest prefix of the dotted name that is missing, so the parent exists.
        parent, _, member = module["name"].rpartition(".")
        facts = {"name": module["name"], "parent": parent}
    else:
        match = next(filter(None, (pattern.search(message) for pattern in _MISSING_MEMBER_PATTERNS)), None)
        if match is None:
            return {}
        member = match["member"]
        facts = {"name": match["name"] or ""}
    if _COMPILED_MODULE_NAME.fullmatch(member):
        facts["compiled_module"] = member
    return facts

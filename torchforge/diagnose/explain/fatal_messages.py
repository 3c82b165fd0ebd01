"""Parse a project's own fatal message: which component reports it, and which tool version or platform it rejects."""

import re

from torchforge.diagnose.explain.owners import Facts

_MAX_DISTANCE_TO_BOUND = 15
_TOOL_PATTERNS = {
    "python": r"python",
    "cuda": r"cuda|nvcc",
    "cudnn": r"cudnn",
    "compiler": r"gcc|g\+\+|clang",
    "cmake": r"cmake",
    "torch": r"(?:py|lib)?torch",
    "gpu": r"compute capabilit\w+|sm",
    "standard": r"c\+\+",
}
_TOOL_WITH_VERSION = re.compile(
    rf"\b(?:{'|'.join(f'(?P<{tool}>{pattern})' for tool, pattern in _TOOL_PATTERNS.items())})"
    r"(?:[ _:(-]|version|libraries|toolkit|compiler|must|be|is|of|at least|greater|than|v|[<>=]){0,12}\d[\d.]*"
)
_LOWER_BOUND = re.compile(
    r"\b(?:or|and) (?:above|higher|newer|later|greater|up)\b|at least|too old|>= ?v?\d|\bminimum\b|\d\+(?![\w+])"
    r"|no longer supported|(?:older|lower|less) than|greater than \d"
)
_PLATFORM = r"\b(?:(?:32|64)[- ]?bit (?:system|target|build|os)|platform|architecture|processor|operating system)s?\b"
_UNSUPPORTED = (
    r"(?:unsupported|not supported|does not support|only supports?|supported only|only supported|unrecognized)"
)
_UNSUPPORTED_PLATFORM = re.compile(
    rf"{_UNSUPPORTED}[^.]{{0,30}}{_PLATFORM}|{_PLATFORM}[^.]{{0,30}}(?:{_UNSUPPORTED}|\bonly\b)"
    r"|requires an? 64[- ]?bit"
)
_GPU_TERM = re.compile(r"gpu|cuda|sm_|gfx")


def extract_fatal_message_facts(facts: Facts) -> Facts:
    """Return the facts `reporter` and `requirement` if `facts` has a `fatal_message`."""
    message = " ".join(facts.get("fatal_message", "").lower().split())
    if not message:
        return {}
    reporter = facts.get("owner_title", "the project")
    # The reporter starts a sentence, but a library's name keeps its spelling.
    if not facts.get("library"):
        reporter = reporter[0].upper() + reporter[1:]
    return {"reporter": reporter, "requirement": _classify_requirement(message)}


def _classify_requirement(message: str) -> str:
    """Return a key of `_TOOL_PATTERNS` or `other` for a minimum version, `platform` for a CPU or OS, or else ""."""
    bound = _LOWER_BOUND.search(message)
    if bound:
        return _find_nearest_tool(message, bound) or "other"
    if _UNSUPPORTED_PLATFORM.search(message) and not _GPU_TERM.search(message):
        return "platform"
    return ""


def _find_nearest_tool(message: str, bound: re.Match[str]) -> str | None:
    """Return the tool whose version is nearest to `bound` in `message`, within `_MAX_DISTANCE_TO_BOUND` characters."""
    tools_by_distance = {}
    for tool in _TOOL_WITH_VERSION.finditer(message):
        distance = max(bound.start() - tool.end(), tool.start() - bound.end(), 0)
        if distance <= _MAX_DISTANCE_TO_BOUND:
            tools_by_distance[distance] = tool.lastgroup
    if not tools_by_distance:
        return None
    return tools_by_distance[min(tools_by_distance)]

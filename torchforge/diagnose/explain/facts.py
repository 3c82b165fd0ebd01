"""Parse an excerpt as a tool's error message: which file failed, who owns it, and which name is missing.

The manual describes each fact. A fact that the excerpt does not show is omitted.
"""

import posixpath
import re

from torchforge.diagnose.explain.compile_errors import extract_compiler_facts
from torchforge.diagnose.explain.excerpts import (
    ASSEMBLER_ERROR,
    COMPILER_ERROR,
    FAILED_OBJECT,
    PYTHON_EXCEPTION,
    Excerpt,
    is_wrapped_line,
)
from torchforge.diagnose.explain.fatal_messages import extract_fatal_message_facts
from torchforge.diagnose.explain.link_errors import extract_linker_facts
from torchforge.diagnose.explain.owners import Facts, get_file_facts, get_file_owner
from torchforge.diagnose.explain.python_errors import extract_python_facts

FACT_NAMES = {
    # The message
    "tool", "message", "command", "exception", "fatal_message", "reporter", "requirement",
    # The location of the error
    "file", "filename", "owner", "owner_title", "library", "origin", "caller", "program", "program_owner", "copy_of",
    # What is missing, shadowed or misused
    "name", "provider", "dependency", "switch", "shadowing_header", "third_party_directory", "parent",
    "compiled_module", "interface", "header", "symbol",
    # What the failing line reads
    "variable", "notfound_variable", "source",
}  # fmt: skip
_MAX_FACT_LENGTH = 300

_NORMALIZE_QUOTES = str.maketrans(dict.fromkeys('"`\u2018\u2019\u201c\u201d', "'"))
_CMAKE_ERROR = re.compile(r"CMake Error(?: (?:at|in) (?P<file>[^\n]+?)(?::\d+)?(?: \((?P<command>\w+)\))?)?:(?:\s|$)")
_CMAKE_PACKAGE_NAME = re.compile(r'Could NOT find ([\w+-]+)|provided by\s+"([^"]+)"|files: +(\w+) ')
_GENERIC_ERROR = re.compile(
    r"\s*(?:(?P<program>[^\s:]+):? (?:\S+: |\S+, line \d+; )?)??(?:fatal )?(?:error|fatal) *: (?P<message>.+)"
    r"|\s*(?P<linker>\S*ld): (?P<linker_message>.+)",
    re.IGNORECASE,
)
# A compiler error that was pasted without its `file:line:` prefix.
_COMPILER_ERROR_WITHOUT_LOCATION = re.compile(
    r"(?:^|error: )(?!.*error: )"
    r"(?P<message>.*(?:was not declared|is not a member|does not name|named '|undeclared|' is undefined|no member"
    r"|(?:incomplete type|for call to|no instance of [a-z ]+|cannot convert|conversion from|to function) ').*)"
)
_COMMAND_NOT_FOUND = re.compile(r"(?<![^\s:])([^\s:]+): (?:command )?not found$")
_NOTFOUND_VARIABLE = re.compile(r"(?<!\w)(?:(?<=-)[lI])?(\w+)-NOTFOUND")
_THIRD_PARTY_DIRECTORY = re.compile(r"third_party/(?!pytorch/)(?:nccl/nccl|[\w+-]+(?:\.\d+)*)")


def extract_facts(excerpt: Excerpt) -> Facts:
    """Return the nonempty facts of `excerpt`, each as one line of at most `_MAX_FACT_LENGTH` characters."""
    line = excerpt.line.translate(_NORMALIZE_QUOTES)
    facts = _extract_tool_facts(excerpt, line)
    directory = _THIRD_PARTY_DIRECTORY.search(" ".join([facts.get("message", ""), excerpt.line, *excerpt.after]))
    if directory:
        facts["third_party_directory"] = directory[0]
    notfound_variable = _NOTFOUND_VARIABLE.search(line)
    if notfound_variable:
        facts["notfound_variable"] = notfound_variable[1]
    if excerpt.failed_targets:
        facts.setdefault("origin", get_file_owner(excerpt.failed_targets[0]).kind)
    facts |= extract_fatal_message_facts(facts)
    return {name: _shorten_value(value) for name, value in facts.items() if value.strip()}


def _extract_tool_facts(excerpt: Excerpt, line: str) -> Facts:
    """Dispatch on the tool that printed `line`, which is `excerpt.line` with normalized quotes."""
    compiler_error = COMPILER_ERROR.search(line)
    if compiler_error:
        message = line[compiler_error.end() :]
        if is_wrapped_line(line):
            message += " " + excerpt.next_line.strip().translate(_NORMALIZE_QUOTES)
        return extract_compiler_facts(excerpt, compiler_error["file"], message.strip(), compiler_error[0])
    assembler_error = ASSEMBLER_ERROR.search(line)
    if assembler_error:
        return _extract_assembler_facts(excerpt, line[assembler_error.end() :])
    cmake_error = _CMAKE_ERROR.search(line)
    if cmake_error:
        return _extract_cmake_facts(excerpt, cmake_error)
    linker_facts = extract_linker_facts(excerpt, line)
    if linker_facts:
        return linker_facts
    exception = PYTHON_EXCEPTION.match(excerpt.line)
    if exception:
        return extract_python_facts(excerpt, exception)
    compiler_error = _COMPILER_ERROR_WITHOUT_LOCATION.search(line)
    if compiler_error:
        return extract_compiler_facts(excerpt, file="", message=compiler_error["message"], error_prefix="")
    return _extract_generic_facts(excerpt)


def _extract_assembler_facts(excerpt: Excerpt, message: str) -> Facts:
    failed_objects = (FAILED_OBJECT.search(line) for line in excerpt.lines)
    source_file = next((match["source"] for match in failed_objects if match), "")
    return get_file_facts(source_file) | {"tool": "assembler", "message": message}


def _extract_cmake_facts(excerpt: Excerpt, header: re.Match[str]) -> Facts:
    body = " ".join([excerpt.line[header.end() :], *excerpt.after])
    message, _, call_stack = body.partition("Call Stack (most recent call first):")
    command = (header["command"] or "").lower()
    file = header["file"] or ""
    # An error inside one of CMake's own modules is attributed to the file that called it.
    caller = re.search(r"(\S+):\d+ \(", call_stack)
    if caller and re.search(r"cmake[^/]*/Modules/", file):
        file = caller[1]
    facts = {"tool": "cmake", "command": command, "message": message, **get_file_facts(file)}
    package = _CMAKE_PACKAGE_NAME.search(message)
    if package:
        facts["name"] = package[1] or package[2] or package[3]
    if command == "message":
        facts["fatal_message"] = message
    return facts


def _extract_generic_facts(excerpt: Excerpt) -> Facts:
    """Parse a shell's `not found`, a line `[program:] error: message`, or an uncaught C++ exception."""
    missing_command = _COMMAND_NOT_FOUND.search(excerpt.line)
    if missing_command:
        return {"tool": "shell", "name": missing_command[1]}
    error = _GENERIC_ERROR.match(excerpt.line)
    if error:
        program = posixpath.basename(error["program"] or error["linker"] or "")
        message = error["message"] or error["linker_message"]
        facts = {"program": program, "message": message, "owner_title": "the build"}
        if not program:
            facts["fatal_message"] = message
        return facts
    exception_message = " ".join([excerpt.line, *excerpt.after]).partition("what():")[2]
    if exception_message:
        return {"exception": "C++", "message": exception_message}
    return {}


def _shorten_value(value: str) -> str:
    value = " ".join(value.split())
    if len(value) <= _MAX_FACT_LENGTH:
        return value
    return value[: _MAX_FACT_LENGTH - 3] + "..."

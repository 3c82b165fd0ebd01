"""Extract facts from a compiler error: the missing name, the code that led to it, and duplicate headers."""

import posixpath
import re

from torchforge.diagnose.explain.excerpts import INCLUDED_FROM, USE_SITE, Excerpt
from torchforge.diagnose.explain.owners import (
    Facts,
    Owner,
    add_missing_name,
    get_file_facts,
    get_file_owner,
    get_header_provider,
    get_symbol_provider,
)

_NAME = r"(?:::)?(?P<name>[\w:]+)"
_SCOPE = r"(?:(?:const|class|struct|enum|using) )*(?:::)?(?P<scope>[\w:]+)[^']*"
_UNDECLARED_NAME_PATTERNS = (
    rf"'{_NAME}' (?:is not a member of|in (?:namespace )?)\s*'{_SCOPE}'",
    rf"'{_SCOPE}'(?: \{{aka '(?:class |struct )?(?P<alias>[\w:]+)[^']*'\}})? has no member (?:named )?'{_NAME}'",
    rf"no (?:member|type|template) named '{_NAME}' in (?:namespace )?'{_SCOPE}'",
    rf"'{_NAME}' (?:was not declared|has not been declared|undeclared|does not name a|is undefined)",
    rf"(?:undeclared identifier|unknown type name|(?:declaration of|undeclared) function|no arguments to) '{_NAME}'",
    rf"(?:function for call to|no instance of [a-z ]+) '{_NAME}",
    r"expected '[),;]' before '(?P<name>[A-Z]{2}\w+)'",  # An undefined macro.
    rf"arguments to function '[^'(]*?{_NAME}\(",
    rf"incomplete type '(?:(?:const|class|struct|using) )*{_NAME}",
)
# The errors that a call to an undefined macro causes.
_UNDEFINED_MACRO_ERROR = re.compile(
    r"expected constructor, destr|.*type specifier|unexpected namespace name|.*no storage class"
)
_MACRO_CALL = re.compile(r"[\s\d|]*([A-Z][A-Z\d_]+)\(")
_MISSING_HEADER = re.compile(r"^(?:'?([^\s']+?)'?(?:: No such file| file not found)|cannot open source file '([^']+)')")
_SOURCE_LOCATION = re.compile(r"at line \d+ of (\S+)|(?<![^\s'\":])([^\s'\":]+)(?::\d+|\(\d+\))[:,]")
_DECLARATION_NOTE = re.compile(r"note: +(?:candidate|declared here|initializing argument|.* declared here)")
# Matches `#error` and its prefix, or the empty string before a fully quoted message, which is how Clang prints one.
_ERROR_DIRECTIVE = re.compile(r"#error:? +(?:directive: )?(?:-- )?|(?=')(?=.*'$)")
_VERSION_ASSERTION = re.compile(
    r"static.assert\w* failed(?: due to requirement '.*?')?(?::| with)? '?(.*\bversion.*?)'?$"
)
_REDEFINITION = re.compile("redefinition|redeclar|conflicting|multiple definition|already")


def extract_compiler_facts(excerpt: Excerpt, file: str, message: str, error_prefix: str) -> Facts:
    """Return the facts for the error `message` in `file`. `error_prefix` is the `file:line: error:` before it."""
    paths_by_line = _find_source_paths(excerpt)
    is_nvcc = _is_nvcc_error(excerpt, file, error_prefix)
    facts = get_file_facts(file) | {"tool": "nvcc" if is_nvcc else "compiler", "message": message}

    including_files = [path for line, path in paths_by_line.items() if INCLUDED_FROM.match(line)]
    if including_files:
        facts["origin"] = get_file_owner(including_files[0]).kind
    for line, path in paths_by_line.items():
        if USE_SITE.search(line) and path != file and get_file_owner(path).kind in ("project", "pytorch", "package"):
            facts["caller"] = posixpath.basename(path)
    paths = list(paths_by_line.values())
    shadowing_header = _find_system_copy_of_bundled_header(excerpt, paths, facts.get("origin", ""))
    facts["shadowing_header"] = shadowing_header or _find_duplicate_header(file, paths, message)
    declaring_files = [path for line, path in paths_by_line.items() if _DECLARATION_NOTE.search(line)]
    facts["interface"] = _find_interface_owner(message, declaring_files)

    header_match = _MISSING_HEADER.search(message)
    if header_match:
        header = header_match[1] or header_match[2]
        return add_missing_name(facts | {"header": header}, header, get_header_provider(header))
    missing_name = _find_missing_name(excerpt, message)
    if missing_name:
        return add_missing_name(facts, *missing_name)
    return facts | {"fatal_message": _extract_fatal_message(excerpt, message)}


def _find_source_paths(excerpt: Excerpt) -> dict[str, str]:
    """Map each line of `excerpt` that contains a source location to the path in that location."""
    paths_by_line = {}
    for line in excerpt.lines:
        location = _SOURCE_LOCATION.search(line)
        if location:
            paths_by_line[line] = location[1] or location[2]
    return paths_by_line


def _is_nvcc_error(excerpt: Excerpt, file: str, error_prefix: str) -> bool:
    # nvcc prints `file(line): error`, and host compilers print `file:line: error`.
    if "): " in error_prefix or file.endswith(".cu"):
        return True
    return any(re.search(r"\.cu\b", line) for line in excerpt.before)


def _find_missing_name(excerpt: Excerpt, message: str) -> tuple[str, Owner] | None:
    """Return the identifier or macro that `message` reports as missing, and its expected provider."""
    for pattern in _UNDECLARED_NAME_PATTERNS:
        match = re.search(pattern, message)
        if match:
            groups = match.groupdict()
            scope = groups.get("alias") or groups.get("scope")
            name = "::".join(filter(None, (scope, groups["name"])))
            return name, get_symbol_provider(name)
    if _UNDEFINED_MACRO_ERROR.match(message):
        macro_call = _MACRO_CALL.match(excerpt.next_line)
        if macro_call:
            return macro_call[1], get_symbol_provider(macro_call[1])
    return None


def _extract_fatal_message(excerpt: Excerpt, message: str) -> str:
    """Return the text of the `#error` or of the version `static_assert` that `message` reports, if any."""
    directive = _ERROR_DIRECTIVE.match(message)
    if directive:
        if directive[0] or any("#error" in line for line in excerpt.after):
            return message[directive.end() :].strip("' ")
        return ""
    assertion = _VERSION_ASSERTION.match(message)
    if assertion:
        return assertion[1]
    return ""


def _find_interface_owner(message: str, declaring_files: list[str]) -> str:
    """Return the owner of the API that the rejected code uses, from `declaring_files` or the names in `message`."""
    owners = [get_file_owner(path).kind for path in declaring_files]
    owners += [get_symbol_provider(name).kind for name in re.findall(r"\w[\w:]+", message)]
    return next((owner for owner in owners if owner in ("torch", "toolkit", "bundled")), "")


def _find_system_copy_of_bundled_header(excerpt: Excerpt, paths: list[str], origin: str) -> str:
    """Return the first of `paths` that is an installed copy of a bundled library's header, in a build of PyTorch."""
    owners_by_path = {path: get_file_owner(path).kind for path in paths}
    target_owners = [get_file_owner(target).kind for target in excerpt.failed_targets]
    if {origin, *target_owners, *owners_by_path.values()}.isdisjoint({"pytorch", "bundled"}):
        return ""
    for path, owner in owners_by_path.items():
        include_name = path.rpartition("/include/")[2]
        if owner in ("system", "environment") and get_header_provider(include_name).library:
            return path
    return ""


def _find_duplicate_header(file: str, paths: list[str], message: str) -> str:
    """Return one of two copies of `file` in `paths` that cause a redefinition, preferring an installed copy."""
    copies = {posixpath.normpath(path) for path in paths if path.split("/")[-2:] == file.split("/")[-2:]}
    if len(copies) < 2 or not _REDEFINITION.search(message):
        return ""
    return max(sorted(copies), key=lambda path: get_file_owner(path).kind in ("torch", "system", "environment"))

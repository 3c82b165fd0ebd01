"""Find the source that defines an undefined symbol, and check whether the build compiles it."""

import re
import textwrap
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.diagnose.catalog import create_finding
from torchforge.diagnose.explain.excerpts import MAX_WIDTH
from torchforge.diagnose.explain.refinement import Diagnosis
from torchforge.diagnose.investigation.history import query_git
from torchforge.diagnose.investigation.options import find_changed_options, find_guarding_options
from torchforge.tools import compile_commands, git

_SOURCE_PATHSPECS = ("*.c", "*.cc", "*.cpp", "*.cu")


def check_undefined_symbol(root: Path, build_dir: Path, diagnosis: Diagnosis) -> Diagnosis:
    """Return `diagnosis` with the source that defines its symbol, and with the option that excludes that source."""
    symbol = diagnosis.facts["symbol"]
    sources = _find_defining_sources(root, symbol)
    if not sources:
        return diagnosis
    objects = compile_commands.find_objects_by_source(build_dir, [(root / source).resolve() for source in sources])
    if objects:
        source, outputs = next(iter(objects.items()))
        return diagnosis.with_evidence(f"{source.name} defines a function of this name, and is built as {outputs[0]}.")

    finding = _create_exclusion_finding(root, build_dir, symbol, sources, diagnosis.finding.evidence)
    binary = Path(diagnosis.facts.get("file", ""))
    if binary.is_absolute() and not any(binary.resolve().is_relative_to(path.resolve()) for path in (root, build_dir)):
        # The binary that needs the symbol may have been loaded with another build.
        return diagnosis.with_evidence(f"In this checkout: {finding.cause}")
    return diagnosis.with_verified_finding(finding)


def _create_exclusion_finding(root: Path, build_dir: Path, symbol: str, sources: list[str], evidence: str) -> Finding:
    """Report that `build_dir` compiles none of `sources`, and name the option that is responsible if there is one."""
    changed_options = find_changed_options(root, build_dir)
    for source in sources:
        option = min(find_guarding_options(root, source) & changed_options.keys(), default=None)
        if option:
            return create_finding(
                "option-off-leaves-undefined-symbol",
                evidence,
                symbol=symbol,
                source=source,
                setting=_format_setting(option, changed_options[option]),
                default_setting=_format_setting(option, not changed_options[option]),
            )
    if changed_options:
        settings = " ".join(_format_setting(name, value) for name, value in changed_options.items())
        evidence += f"\nThese options differ from their defaults: {textwrap.shorten(settings, MAX_WIDTH)}"
    return create_finding("undefined-symbol/not-compiled", evidence, symbol=symbol, source=sources[0])


def _find_defining_sources(root: Path, symbol: str) -> list[str]:
    """Return the sources in `root`, outside its submodules, that define a function with the qualified name `symbol`."""
    *scopes, name = symbol.split("::")
    options = ("--untracked", "--no-recurse-submodules", "--no-color", "-l", "-z", "-w", "-F")
    output = query_git(root, "grep", *options, "-e", name, "--", *_SOURCE_PATHSPECS)
    # A definition is not indented, and has a body where a declaration or a call has a semicolon.
    definition = re.compile(
        rf"^(?![\s#/]|static\b)[^;{{}}()=\n]*?(?P<scope>\w+::)?\b{re.escape(name)}\((?:[^;{{}}])*\{{", re.MULTILINE
    )
    sources = []
    for source in git.split_paths(output or ""):
        text = read_text_if_readable(root / source)
        written_scopes = {(match["scope"] or "").removesuffix("::") for match in definition.finditer(text)}
        is_in_scope = all(re.search(rf"(?:namespace [\w:]*)\b{scope}\b|\b{scope}::{name}\b", text) for scope in scopes)
        if is_in_scope and not written_scopes.isdisjoint(["", *scopes[-1:]]):
            sources.append(source)
    return sources


def _format_setting(option: str, value: bool) -> str:
    return f"{option}={'ON' if value else 'OFF'}"

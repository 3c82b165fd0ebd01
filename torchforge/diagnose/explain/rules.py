"""Load the rules in `knowledge/`. A rule has a message, and either signatures to match or other rules to refine."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, get_args
lazy import tomllib

from torchforge.common.errors import Severity
from torchforge.diagnose.explain.facts import FACT_NAMES
from torchforge.diagnose.explain.patterns import Pattern

PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
"""Matches a fact's name in the `cause` or `fix` of a rule."""

_RULES_DIRECTORY = Path(__file__).with_name("knowledge")
_MESSAGE_FORMATS_FILE = Path(__file__).with_name("message_formats.toml")
_RULE_KEYS = {"cause", "fix", "signatures", "severity", "level", "uncertain", "suppresses", "refines", "when"}
_INHERITED_KEYS = ("level", "severity", "uncertain")
_SIGNATURE_KEYS = ("text", "level", "severity", "uncertain", "in_warnings", "anywhere", "explains")
_CONTEXT_KEYS = ("line", "not_line", "near", "not_near")
# A missing identifier suggests a cause but does not prove it.
_UNCERTAIN_FORMATS = ("undeclared", "undefined")


class Level(IntEnum):
    """How specific a signature is. Within one failed step, only the matches of the lowest level are reported."""

    CAUSE = 0
    SYMPTOM = 1
    """Has several possible causes, as a missing header does."""
    DIAGNOSTIC = 2
    """Any compiler or linker error."""
    SUSPICION = 3
    """A warning that predicts a failure, though perhaps not the one in this log."""
    SUMMARY = 4
    """States which stage failed, but not why."""
    UNKNOWN = 5
    """An unrecognized error message."""
    CONSEQUENCE = 6
    """States only that something else failed."""


@dataclass(frozen=True)
class Signature:
    """One pattern, and the conditions under which a match of it counts."""

    pattern: Pattern
    level: Level
    severity: Severity
    in_warnings: bool = False
    """Whether to match in warnings and CMake status lines too."""
    is_uncertain: bool = False
    """Whether the cause is prefixed with "Most likely"."""
    message_format: str = ""
    """The key in `message_formats.toml` from which `pattern` was generated."""
    explains: str = ""
    """A message format whose matches in the same step are consequences of this one."""
    line: Pattern | None = None
    not_line: Pattern | None = None
    near: Pattern | None = None
    not_near: Pattern | None = None
    anywhere: tuple[Pattern, ...] = ()
    """If not empty, one of these must match somewhere in the input."""


@dataclass(frozen=True)
class FactCondition:
    fact: str
    expected: Pattern | tuple[str, ...]
    """A pattern to search for in the fact's value, or the allowed values."""
    is_negated: bool


@dataclass(frozen=True)
class Rule:
    name: str
    """`kind`, or `kind/variant` for an additional message of the same kind."""
    topic: str
    severity: Severity
    cause: str
    fix: str
    suppresses: tuple[str, ...]
    """The kinds that are consequences of this one."""
    signatures: tuple[Signature, ...]
    refines: tuple[str, ...]
    """The names of the rules whose message this one replaces if `when` holds."""
    when: tuple[tuple[FactCondition, ...], ...]
    """Alternatives, each of which requires all its conditions."""

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]


@cache
def load_rules() -> tuple[Rule, ...]:
    """Return all rules in file order, which is also the precedence of refinements."""
    message_formats = tomllib.loads(_MESSAGE_FORMATS_FILE.read_text(encoding="utf-8"))
    rules: list[Rule] = []
    for path in sorted(_RULES_DIRECTORY.glob("*.toml")):
        tables = tomllib.loads(path.read_text(encoding="utf-8"))
        topic = tables.pop("topic")
        rules += (parse_rule(name, topic, table, message_formats) for name, table in tables.items())
    return tuple(rules)


def parse_rule(name: str, topic: str, table: dict[str, Any], message_formats: dict[str, list[str]]) -> Rule:
    """Convert the TOML `table` of the rule `name`. Raise ValueError for an unknown key or an invalid value."""
    _validate_keys(name, table, _RULE_KEYS)
    defaults = {"level": "cause", "severity": "error"} | {key: table[key] for key in _INHERITED_KEYS if key in table}
    signatures: list[Signature] = []
    for entry in table.get("signatures", ()):
        if isinstance(entry, str):
            entry = {"text": [entry]}
        signatures += _parse_signatures(name, defaults | entry, message_formats)
    # Only a refinement may have placeholders, because it is skipped when one of the facts is missing.
    allowed_placeholders = set() if signatures else FACT_NAMES
    _validate_keys(name, PLACEHOLDER.findall(table["cause"] + table["fix"]), allowed_placeholders)
    return Rule(
        name=name,
        topic=topic,
        severity=table.get("severity", "error"),
        cause=table["cause"],
        fix=table["fix"],
        suppresses=tuple(table.get("suppresses", ())),
        signatures=tuple(signatures),
        refines=tuple(table.get("refines", ())),
        when=tuple(_parse_conditions(name, alternative) for alternative in table.get("when", ())),
    )


def _parse_signatures(rule_name: str, entry: dict[str, Any], message_formats: dict[str, list[str]]) -> list[Signature]:
    """Return a signature for each pattern that `entry` lists or generates from `message_formats`."""
    _validate_keys(rule_name, entry, {*_SIGNATURE_KEYS, *_CONTEXT_KEYS, *message_formats})
    severity = entry["severity"]
    if severity not in get_args(Severity):
        raise ValueError(f"{rule_name}: unknown severity {severity!r}")
    for key in ("text", "anywhere", *message_formats):
        if isinstance(entry.get(key), str):
            raise ValueError(f"{rule_name}: {key} must be a list")
    level = Level[entry["level"].upper()]
    context_patterns = {key: Pattern(entry[key]) for key in _CONTEXT_KEYS if key in entry}
    anywhere = tuple(map(Pattern, entry.get("anywhere", ())))

    def create_signature(source: str, message_format: str = "") -> Signature:
        return Signature(
            pattern=Pattern(source),
            level=level,
            severity=severity,
            in_warnings=entry.get("in_warnings", severity != "error" or level == Level.SUSPICION),
            is_uncertain=entry.get("uncertain", message_format in _UNCERTAIN_FORMATS and level == Level.CAUSE),
            message_format=message_format,
            explains=entry.get("explains", ""),
            anywhere=anywhere,
            **context_patterns,
        )

    signatures = [create_signature(source) for source in entry.get("text", ())]
    for message_format, templates in message_formats.items():
        for name_pattern in entry.get(message_format, ()):
            signatures += (create_signature(text.replace("NAME", name_pattern), message_format) for text in templates)
    if not signatures:
        raise ValueError(f"{rule_name}: a signature has no pattern")
    return signatures


def _parse_conditions(rule_name: str, table: dict[str, str | list[str]]) -> tuple[FactCondition, ...]:
    _validate_keys(rule_name, table, FACT_NAMES | {f"not_{fact}" for fact in FACT_NAMES})
    conditions = []
    for key, value in table.items():
        expected = Pattern(value) if isinstance(value, str) else tuple(value)
        conditions.append(FactCondition(key.removeprefix("not_"), expected, is_negated=key.startswith("not_")))
    return tuple(conditions)


def _validate_keys(rule_name: str, keys: Iterable[str], allowed_keys: set[str]) -> None:
    unknown_keys = sorted(set(keys) - allowed_keys)
    if unknown_keys:
        raise ValueError(f"{rule_name}: unknown key {unknown_keys[0]!r}")

"""Render docs/troubleshooting.md from explain's rules, the finding templates and the registry of finding kinds."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torchforge.common.finding_kinds import load_finding_kinds
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.diagnose.catalog import load_finding_templates
from torchforge.diagnose.explain.refinement import prepend_most_likely
from torchforge.diagnose.explain.rules import load_rules

_INTRODUCTION = """\
# Troubleshooting

Each finding that forge prints ends with its kind in square brackets, and this page lists every kind. To find the kind
of failure in a log, run `forge explain LOG` ([explain.md](explain.md)).

The first sections give the causes and fixes of the kinds that forge diagnoses in logs and in its checks. Capitalized
names such as FILENAME stand for values from your log or machine. The tables after them describe the kinds that forge's
commands report; the printed finding has the exact cause and fix.

`make docs` generates this page."""
_CHECKS_TOPIC = "Other checks and the audit"
# Does not match a shell or CMake variable such as ${NAME}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")


class _DiagnosisEntry(NamedTuple):
    topic: str
    kind: str
    cause: str
    fix: str


def render_troubleshooting_page() -> str:
    sections = _render_diagnosis_sections() | _render_registry_sections()
    table_of_contents = "\n".join(f"- [{topic}](#{_get_anchor(topic)})" for topic in sections)
    blocks = [_INTRODUCTION, table_of_contents]
    for topic, body in sections.items():
        blocks += [f"## {topic}", body]
    return "\n\n".join(blocks) + "\n"


def _render_diagnosis_sections() -> dict[str, str]:
    """Return Markdown by topic, with a heading for each kind followed by each of its causes and fixes."""
    paragraphs: dict[str, dict[str, list[str]]] = {}
    for entry in (*_list_rule_entries(), *_list_template_entries()):
        text = f"{_format_placeholders(entry.cause)}\n\n**Fix:** {_format_placeholders(entry.fix)}"
        paragraphs.setdefault(entry.topic, {}).setdefault(entry.kind, []).append(text)
    sections = {}
    for topic, paragraphs_by_kind in paragraphs.items():
        blocks = []
        for kind, kind_paragraphs in paragraphs_by_kind.items():
            blocks += [f"### {kind}", *kind_paragraphs]
        sections[topic] = "\n\n".join(blocks)
    return sections


def _render_registry_sections() -> dict[str, str]:
    """Return a Markdown table by topic, for the kinds whose description is in the registry."""
    rows: dict[str, list[str]] = {}
    for kind in load_finding_kinds(libraries=LIBRARY_SPECS).values():
        if kind.description:
            rows.setdefault(kind.topic, []).append(f"| `{kind.name}` | {kind.description} |")
    return {topic: "\n".join(["| Kind | Meaning |", "|---|---|", *topic_rows]) for topic, topic_rows in rows.items()}


def _list_rule_entries() -> Iterator[_DiagnosisEntry]:
    """Yield each kind's main rule before all variants. A variant has the topic of its main rule."""
    main_rules = [rule for rule in load_rules() if rule.name == rule.kind]
    variants = [rule for rule in load_rules() if rule.name != rule.kind]
    topics = {rule.kind: rule.topic for rule in main_rules}
    for rule in (*main_rules, *variants):
        cause = rule.cause
        if rule.signatures and all(signature.is_uncertain for signature in rule.signatures):
            cause = prepend_most_likely(cause)
        yield _DiagnosisEntry(topics[rule.kind], rule.kind, cause, rule.fix)


def _list_template_entries() -> Iterator[_DiagnosisEntry]:
    """Yield the main template of each kind that no rule describes."""
    rule_kinds = {rule.kind for rule in load_rules()}
    for name, template in load_finding_templates().items():
        if name == template.kind and name not in rule_kinds:
            yield _DiagnosisEntry(_CHECKS_TOPIC, name, template.cause, template.fix)


def _format_placeholders(template: str) -> str:
    """Replace `{name}` with `NAME`. Unlike italics, capitals also work inside backticks."""
    return _PLACEHOLDER.sub(lambda placeholder: placeholder[1].upper(), template)


def _get_anchor(heading: str) -> str:
    return heading.lower().replace(",", "").replace("'", "").replace(" ", "-")

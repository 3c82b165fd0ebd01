"""Convert a match into a diagnosis, with the message of the first refining rule that the excerpt's facts satisfy."""

import re
from dataclasses import dataclass, replace

from torchforge.common.errors import Finding
from torchforge.diagnose.explain.excerpts import Excerpt
from torchforge.diagnose.explain.facts import extract_facts
from torchforge.diagnose.explain.owners import Facts
from torchforge.diagnose.explain.patterns import Pattern, normalize_text
from torchforge.diagnose.explain.rules import PLACEHOLDER, FactCondition, Level, Rule, load_rules
from torchforge.diagnose.explain.scanner import SignatureMatch

UNSURE_SENTENCE = "forge is unsure, because only the log suggests this."
_PROPER_NOUNS = ("Python", "Git", "Ninja", "Clang")


@dataclass(frozen=True)
class Diagnosis:
    """A finding with the parts of the log that it was derived from, so that it can be checked against a build."""

    finding: Finding
    facts: Facts
    excerpt: Excerpt
    step_title: str
    assumes_absent_header: bool = False
    """Whether the cause takes a header that the compiler did not find for one that is not installed."""

    def with_verified_finding(self, finding: Finding) -> Diagnosis:
        return replace(self, finding=finding, assumes_absent_header=False)

    def with_evidence(self, line: str) -> Diagnosis:
        return replace(self, finding=replace(self.finding, evidence=f"{self.finding.evidence}\n{line}"))

    def to_finding(self) -> Finding:
        """Return `finding`, with `UNSURE_SENTENCE` after a cause that is inferred and not verified."""
        cause = self.finding.cause
        if "most likely" not in cause.lower():
            if not self.assumes_absent_header:
                return self.finding
            cause = prepend_most_likely(cause)
        return replace(self.finding, cause=f"{cause} {UNSURE_SENTENCE}")


def create_diagnosis(match: SignatureMatch) -> Diagnosis:
    facts = extract_facts(match.excerpt)
    refinements = (rule for rule in load_rules() if match.rule.name in rule.refines)
    rule = next((rule for rule in refinements if _is_applicable(rule, facts)), match.rule)
    cause = rule.cause
    if rule is match.rule and match.signature.is_uncertain:
        cause = prepend_most_likely(cause)
    finding = Finding(
        kind=rule.kind,
        severity=match.signature.severity,
        cause=_fill_placeholders(cause, facts),
        evidence=match.excerpt.format_evidence(),
        fix=_fill_placeholders(rule.fix, facts),
    )
    assumes_absent_header = match.signature.message_format == "no_header" and match.level == Level.CAUSE
    return Diagnosis(finding, facts, match.excerpt, match.step.title, assumes_absent_header and rule is match.rule)


def prepend_most_likely(cause: str) -> str:
    """Return `cause` after "Most likely", with its first letter in lowercase unless it starts a name or acronym."""
    first_word = re.split(r"\W", cause, maxsplit=1)[0]
    if first_word.istitle() and first_word not in _PROPER_NOUNS:
        cause = cause[0].lower() + cause[1:]
    return f"Most likely {cause}"


def _fill_placeholders(template: str, facts: Facts) -> str:
    return PLACEHOLDER.sub(lambda placeholder: facts[placeholder[1]], template)


def _is_applicable(rule: Rule, facts: Facts) -> bool:
    """Return whether `facts` has a value for each placeholder of `rule`, and satisfies one of its alternatives."""
    if not all(name in facts for name in PLACEHOLDER.findall(rule.cause + rule.fix)):
        return False
    if not rule.when:
        return True
    return any(all(_evaluate_condition(condition, facts) for condition in conditions) for conditions in rule.when)


def _evaluate_condition(condition: FactCondition, facts: Facts) -> bool:
    value = facts.get(condition.fact, "")
    if isinstance(condition.expected, Pattern):
        is_match = condition.expected.regex.search(normalize_text(value)) is not None
    else:
        is_match = value in condition.expected
    return is_match != condition.is_negated

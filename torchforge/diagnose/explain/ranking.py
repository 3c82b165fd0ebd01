"""Select the matches to report: the independent failures of each log in the input, root cause first."""

from dataclasses import replace
from enum import IntEnum
from itertools import groupby

from torchforge.common.errors import Severity
from torchforge.diagnose.explain.refinement import Diagnosis, create_diagnosis
from torchforge.diagnose.explain.rules import Level, load_rules
from torchforge.diagnose.explain.scanner import NEAR_DISTANCE, SignatureMatch

_RECOVERED_KIND = "error-recovered"


class _Priority(IntEnum):
    """The primary sort key of errors, across all logs of the input."""

    DEFINITE = 0
    UNCONFIRMED = 1
    """An unspecific error that no tool reported as a failure."""
    SUSPICION = 2


def rank_matches(matches: list[SignatureMatch]) -> list[Diagnosis]:
    """Return errors and then warnings. Notes on harmless messages are included only if there is no error."""
    matches = [_downgrade_if_recovered(match) for match in matches]
    errors = _select_errors(_filter_by_severity(matches, "error"))
    selected_matches = [*errors, *_filter_by_severity(matches, "warning")]
    if not errors:
        selected_matches += _filter_by_severity(matches, "note")
    return _create_distinct_diagnoses(selected_matches)


def _filter_by_severity(matches: list[SignatureMatch], severity: Severity) -> list[SignatureMatch]:
    return [match for match in matches if match.signature.severity == severity]


def _create_distinct_diagnoses(matches: list[SignatureMatch]) -> list[Diagnosis]:
    """Report each kind once. An error's kind is repeated only for another log, and only with a different cause."""
    diagnoses = []
    logs_by_kind: dict[str, set[int]] = {}
    causes_by_kind: dict[str, set[str]] = {}
    for match in matches:
        diagnosis = create_diagnosis(match)
        finding = diagnosis.finding
        reported_logs = logs_by_kind.setdefault(finding.kind, set())
        reported_causes = causes_by_kind.setdefault(finding.kind, set())
        if finding.severity == "error":
            is_duplicate = match.step.log_index in reported_logs or finding.cause in reported_causes
        else:
            is_duplicate = bool(reported_logs)
        if not is_duplicate:
            diagnoses.append(diagnosis)
            reported_logs.add(match.step.log_index)
            reported_causes.add(finding.cause)
    return diagnoses


def _downgrade_if_recovered(match: SignatureMatch) -> SignatureMatch:
    """Turn an error in a log that ended successfully into a note, or into a warning if its level is SUSPICION."""
    if not match.is_recovered or match.signature.severity != "error":
        return match
    if match.level == Level.SUSPICION:
        return replace(match, signature=replace(match.signature, severity="warning"))
    rule = next(rule for rule in load_rules() if rule.kind == _RECOVERED_KIND)
    return replace(match, rule=rule, signature=replace(match.signature, severity="note", is_uncertain=False))


def _select_errors(matches: list[SignatureMatch]) -> list[SignatureMatch]:
    matches = _remove_suppressed(matches)
    selected_matches = []
    for _, log_matches in groupby(matches, key=lambda match: match.step.log_index):
        selected_matches += _select_log_errors(list(log_matches))
    if not selected_matches:
        # A bare "something failed" is reported only if nothing in the input is more specific.
        selected_matches = [match for match in matches if match.level == Level.CONSEQUENCE][:1]
    return sorted(selected_matches, key=_get_sort_key)


def _remove_suppressed(matches: list[SignatureMatch]) -> list[SignatureMatch]:
    """Remove the matches whose kind is in the `suppresses` list of another match's rule."""
    suppressing_logs: dict[str, set[int]] = {}
    for match in matches:
        for kind in match.rule.suppresses:
            suppressing_logs.setdefault(kind, set()).add(match.step.log_index)

    def is_suppressed(match: SignatureMatch) -> bool:
        log_indexes = suppressing_logs.get(match.rule.kind, set())
        # A cause in another log is independent. A weaker match there is usually more output of the same failure.
        if match.level == Level.CAUSE:
            return match.step.log_index in log_indexes
        return bool(log_indexes)

    return [match for match in matches if not is_suppressed(match)]


def _get_sort_key(match: SignatureMatch) -> tuple[_Priority, int, bool, bool, int]:
    is_unspecific = match.level >= Level.SUMMARY
    if match.level == Level.SUSPICION:
        priority = _Priority.SUSPICION
    elif is_unspecific and not match.step.is_reported_failure:
        priority = _Priority.UNCONFIRMED
    else:
        priority = _Priority.DEFINITE
    return priority, match.step.log_index, is_unspecific, match.level != Level.CAUSE, match.position


def _select_log_errors(matches: list[SignatureMatch]) -> list[SignatureMatch]:
    """Select, from the `matches` of one log, those for recognized errors and at most one for an unspecific error."""
    candidates = []
    for _, step_matches in groupby(matches, key=lambda match: match.step):
        candidates += _select_step_errors(list(step_matches))
    recognized = [match for match in candidates if match.level <= Level.SUSPICION]
    unspecific = [match for match in candidates if match.level in (Level.SUMMARY, Level.UNKNOWN)]
    reported_failures = [match for match in unspecific if match.step.is_reported_failure]
    first_definite = next((match for match in recognized if match.level < Level.SUSPICION), None)
    if first_definite:
        # An unspecific error after a recognized one is usually its consequence. One before it is independent.
        unspecific = [match for match in reported_failures if match.position < first_definite.position]
    elif reported_failures:
        # Builds print errors that they then ignore, so start near the first failure that a tool reported.
        min_position = reported_failures[0].position - NEAR_DISTANCE
        unspecific = [match for match in unspecific if match.position >= min_position]
    return recognized + unspecific[:1]


def _select_step_errors(matches: list[SignatureMatch]) -> list[SignatureMatch]:
    """Select all causes among the `matches` of one step, or else the first match of the most specific level."""
    # For example, a library that the linker did not find explains every undefined symbol, whatever its name suggests.
    explained_formats = {match.signature.explains for match in matches} - {""}
    matches = [
        match
        for match in matches
        if match.signature.explains or match.signature.message_format not in explained_formats
    ]
    causes = [match for match in matches if match.level == Level.CAUSE]
    if not causes:
        return [min(matches, key=lambda match: match.level)]
    certain_kinds = {match.rule.kind for match in causes if not match.signature.is_uncertain}
    return [match for match in causes if not match.signature.is_uncertain or match.rule.kind not in certain_kinds]

"""The validity of the rules in `knowledge/`, and the errors for an invalid rule."""

import re

import pytest

from torchforge.diagnose.explain import explain_text
from torchforge.diagnose.explain.patterns import Pattern, WordIndex
from torchforge.diagnose.explain.rules import load_rules, parse_rule

RULE_NAMES = {rule.name for rule in load_rules()}
SIGNATURES = [signature for rule in load_rules() for signature in rule.signatures]


def get_signature_patterns(signature):
    context_patterns = (signature.line, signature.not_line, signature.near, signature.not_near)
    return [signature.pattern, *filter(None, context_patterns), *signature.anywhere]


def get_condition_patterns(rule):
    expected_values = (condition.expected for conditions in rule.when for condition in conditions)
    return [value for value in expected_values if isinstance(value, Pattern)]


def test_rule_names_are_unique():
    assert len(RULE_NAMES) == len(load_rules())


def test_rules_refer_only_to_other_existing_rules():
    for rule in load_rules():
        assert {*rule.suppresses, *rule.refines} <= RULE_NAMES - {rule.name}
        assert rule.kind in RULE_NAMES


def test_every_rule_is_reachable():
    # `ranking` selects this rule by name.
    assert [rule.name for rule in load_rules() if not rule.signatures and not rule.refines] == ["error-recovered"]


def test_patterns_have_no_character_that_normalization_removes():
    patterns = [pattern for signature in SIGNATURES for pattern in get_signature_patterns(signature)]
    patterns += [pattern for rule in load_rules() for pattern in get_condition_patterns(rule)]
    assert [pattern.source for pattern in patterns if re.search(r"(?<!\\)[A-Z\"`]", pattern.source)] == []


def test_signature_patterns_do_not_match_empty_text():
    for signature in SIGNATURES:
        assert [pattern.source for pattern in get_signature_patterns(signature) if pattern.regex.search("")] == []


def test_signatures_have_literals_that_keep_search_fast():
    for signature in SIGNATURES:
        source = signature.pattern.source
        assert not signature.pattern.can_match(WordIndex("")), f"no required word for the prefilter: {source}"
        # Python searches ten times as fast for a pattern that starts with a literal character.
        assert re.match(r"(?:[^\\(\[.]|\\\W)(?![?*])", source), f"does not start with a literal: {source}"


@pytest.mark.parametrize(
    ("log", "is_uncertain"),
    [
        ("cc1plus: out of memory allocating 65536 bytes", False),
        ("g++: fatal error: Killed signal terminated program cc1plus", True),
        ("g++: fatal error: Killed signal terminated program cc1plus\nvirtual memory exhausted", False),
        ("RuntimeError: PyTorch requires cuDNN 8.1 and above", False),
        ("a.cpp:1:1: error: 'CUDNN_DATA_FP8' was not declared in this scope", True),
    ],
)
def test_uncertain_cause_starts_with_most_likely(log, is_uncertain):
    [finding] = explain_text(log)
    assert finding.cause.startswith("Most likely the ") == is_uncertain


@pytest.mark.parametrize(
    ("signature", "expected_message"),
    [
        ({"text": ["a"], "naer": "b"}, "unknown key 'naer'"),
        ({"text": "a"}, "text must be a list"),
        ({"near": "a"}, "no pattern"),
        ({"text": ["a"], "severity": "fatal"}, "unknown severity"),
    ],
)
def test_invalid_signature_raises_error_with_rule_name(signature, expected_message):
    with pytest.raises(ValueError, match=f"my-kind: .*{expected_message}"):
        parse_rule("my-kind", "topic", {"cause": "c", "fix": "f", "signatures": [signature]}, {})


@pytest.mark.parametrize("table", [{"cause": "{flie}"}, {"cause": "c", "when": [{"not_flie": "a"}]}])
def test_unknown_fact_raises_error_with_rule_name(table):
    with pytest.raises(ValueError, match=r"my-kind: unknown key '\w*flie'"):
        parse_rule("my-kind", "topic", {"fix": "f", "refines": ["crash"], **table}, {})


@pytest.mark.parametrize("prefix", ["408\t", "408 ", "warning: 408\t", "#0 Py_DECREF () at object.h:408 408 "])
def test_source_that_gdb_lacks_is_not_a_missing_header(prefix):
    log = f"Program received signal SIGSEGV\n{prefix}../Include/object.h: No such file or directory.\n"
    assert [finding.kind for finding in explain_text(log)] == ["crash"]

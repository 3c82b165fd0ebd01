"""Each rule against its sample logs, in the formats in which users provide a log."""

import gzip
import io
import os
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from torchforge.diagnose.explain import explain_stream, explain_text
from torchforge.diagnose.explain.excerpts import MAX_LINES, MAX_WIDTH
from torchforge.diagnose.explain.patterns import WordIndex, normalize_text
from torchforge.diagnose.explain.refinement import UNSURE_SENTENCE, prepend_most_likely
from torchforge.diagnose.explain.rules import PLACEHOLDER, load_rules

RULES = {rule.name: rule for rule in load_rules()}
FORMATS_PER_SAMPLE = int(os.environ.get("FORGE_TEST_FORMS", "3"))
HARMLESS_LINES = """\
-- Performing Test HAS_X - Failed
-- Could NOT find MPI (missing: MPI_C)
[3/9] Building C object error.c.o
"""


class Sample(NamedTuple):
    rule_name: str
    log: str


def read_samples():
    """Read the logs in `samples/`, each of which follows a line `=== RULE_NAME`."""
    for path in sorted(Path(__file__).with_name("samples").glob("*.txt")):
        for rule_name, log in re.findall(r"^=== (\S+)\n((?:(?!=== ).*\n)+)", path.read_text(), re.MULTILINE):
            yield Sample(rule_name, log)


def create_line_formatter(template):
    return lambda log: "".join(template.format(line) + "\n" for line in log.splitlines()).encode()


def convert_template_to_regex(template):
    literal_parts = PLACEHOLDER.split(template)[::2]
    return ".+".join(map(re.escape, literal_parts))


SAMPLES = list(read_samples())
SAMPLE_IDS = [sample.rule_name for sample in SAMPLES]
LOG_FORMATS = {
    "buildkit": create_line_formatter("#14 812.4 {}"),
    "buildkit summary": create_line_formatter("812.4 {}"),
    "github": create_line_formatter("2025-03-01T10:00:00.1234567Z {}"),
    "github cli": create_line_formatter("build (3.12)\tRun make\t2025-03-01T10:00:00.1234567Z {}"),
    "buildkit in github": create_line_formatter("2025-03-01T10:00:00.1234567Z #9 3.100 {}"),
    "jenkins": create_line_formatter("[2025-03-01T10:00:00.123Z] {}"),
    "circleci": create_line_formatter("Mar 01 10:00:00 {}"),
    "cloud build": create_line_formatter("Step #2: {}"),
    "compose": create_line_formatter("builder-1  | {}"),
    "build service": create_line_formatter("[  812s] {}"),
    "rattler-build": create_line_formatter("\u2502 \u2502 {}"),
    "pip": create_line_formatter("      {}"),
    "quoted": create_line_formatter("> {}"),
    "color": lambda log: re.sub(r"(error:|FAILED:|(?<=')\w+)", "\x1b[01;31m\x1b[K\\1\x1b[m\x1b[K", log).encode(),
    "pasted color": create_line_formatter("^[[31m{}^[[0m"),
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr": lambda log: log.replace("\n", "\r").encode(),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": lambda log: f"/home/j\xfcrgen\n{log}".encode("latin-1"),
    "curly quotes": lambda log: re.sub(r"[`']([^'\n]*)'", "\u2018\\1\u2019", log).encode(),
    "html": lambda log: log.replace("<", "&lt;").replace('"', "&quot;").encode(),
    "joined": lambda log: " ".join(log.split()).encode(),
    "prose": lambda log: f"Hi, I get this error: see below.\n```\n{log}```\nMy shell got killed. Ideas?".encode(),
    "among noise": lambda log: (HARMLESS_LINES + log + HARMLESS_LINES).encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
}


@pytest.mark.parametrize(("rule_name", "log"), SAMPLES, ids=SAMPLE_IDS)
def test_sample_gives_only_message_of_its_rule(rule_name, log):
    rule = RULES[rule_name]
    [finding] = explain_text(log)
    assert (finding.kind, finding.severity) == (rule.kind, rule.severity)
    cause_patterns = map(convert_template_to_regex, (rule.cause, prepend_most_likely(rule.cause)))
    assert re.fullmatch("|".join(cause_patterns), finding.cause.removesuffix(f" {UNSURE_SENTENCE}"))
    assert finding.cause.endswith(UNSURE_SENTENCE) == ("most likely" in finding.cause.lower())
    assert finding.evidence
    assert all(line.strip() in log for line in finding.evidence.splitlines())

    # Each name that the cause states as certain must occur in the log.
    certain_text = finding.cause.partition("ost likely")[0]
    for quoted_text in re.findall(r"`([^`]+)`", certain_text):
        assert all(name in log for name in re.findall(r"[\w-]+", quoted_text)[-1:]), quoted_text


@pytest.mark.parametrize(("rule_name", "log"), SAMPLES, ids=SAMPLE_IDS)
def test_sample_gives_same_errors_in_other_formats(rule_name, log):
    rule = RULES[rule_name]
    expected_kinds = [rule.kind] if rule.severity == "error" else []
    random_formats = random.Random(log).sample(list(LOG_FORMATS), min(FORMATS_PER_SAMPLE, len(LOG_FORMATS)))
    for format_name in {"joined", *random_formats}:
        findings = explain_stream(io.BufferedReader(io.BytesIO(LOG_FORMATS[format_name](log))))
        assert [finding.kind for finding in findings if finding.severity == "error"] == expected_kinds, format_name
        for finding in findings:
            evidence_lines = finding.evidence.splitlines()
            assert len(evidence_lines) <= MAX_LINES
            assert all(len(line) <= MAX_WIDTH for line in evidence_lines)


def test_every_rule_has_sample():
    # A refinement replaces this rule for every message in the loader's usual format.
    assert set(SAMPLE_IDS) == RULES.keys() - {"shared-library-not-found"}


def test_concatenated_samples_keep_their_kinds():
    error_samples = [
        sample
        for sample in SAMPLES
        if RULES[sample.rule_name].severity == "error" and sample.rule_name != "unknown-failure/consequence"
    ]
    suppressible_kinds = {kind for rule in load_rules() for kind in rule.suppresses}
    generator = random.Random(0)
    for _ in range(40):
        samples = generator.sample(error_samples, 3)
        findings = explain_text("".join(f"Then:\n```\n{sample.log}```\n" for sample in samples))
        expected_kinds = {RULES[sample.rule_name].kind for sample in samples} - suppressible_kinds
        assert expected_kinds <= {finding.kind for finding in findings}


def test_prefilter_never_rejects_matching_pattern():
    patterns = [signature.pattern for rule in load_rules() for signature in rule.signatures]
    for sample in SAMPLES:
        text = normalize_text(sample.log)
        index = WordIndex(text)
        rejected_patterns = [pattern for pattern in patterns if not pattern.can_match(index)]
        assert [pattern.source for pattern in rejected_patterns if pattern.regex.search(text)] == []


def test_corrupted_samples_give_complete_findings():
    generator = random.Random(0)
    sample_lines = [line for sample in SAMPLES for line in sample.log.splitlines()]

    def corrupt_line(line):
        start, end = sorted(generator.choices(range(len(line) + 1), k=2))
        if start % 2:
            return line[:start] + line[end:]
        return line[:start]

    for _ in range(100 * FORMATS_PER_SAMPLE // 3):
        log = "\n".join(map(corrupt_line, generator.sample(sample_lines, 6)))
        for finding in explain_text(log):
            assert finding.evidence, log
            assert not PLACEHOLDER.search(finding.cause + finding.fix), log

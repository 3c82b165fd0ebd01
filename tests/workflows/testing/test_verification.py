import pytest

from torchforge.workflows.testing.verification import Verdict, _check_verdicts, _get_verdict

OUTCOMES = {"p": "passed", "f": "failed", "s": "skipped", "-": ""}


@pytest.mark.parametrize(
    ("base", "branch", "expected_verdict"),
    [
        ("pf", "pp", Verdict.FIXED),
        ("pp", "ps", Verdict.ALREADY_PASSING),
        ("pf", "ps", Verdict.ALREADY_PASSING),
        ("ff", "pf", Verdict.STILL_FAILING),
        ("fp", "pf", Verdict.BROKEN),
        ("ff", "ss", Verdict.SKIPPED),
        ("ss", "pp", Verdict.SKIPPED_ON_BASE),
        ("ff", "p-", Verdict.NOT_RUN),
    ],
)
def test_verdict_combines_the_outcomes_of_all_variants(base, branch, expected_verdict):
    outcomes = [{str(index): OUTCOMES[code] for index, code in enumerate(codes)} for codes in (base, branch)]
    assert _get_verdict(*outcomes) == expected_verdict


@pytest.mark.parametrize("other_verdict", Verdict)
def test_verification_needs_one_fixed_test_and_no_failure(other_verdict):
    is_failure = other_verdict in (Verdict.STILL_FAILING, Verdict.BROKEN, Verdict.NOT_RUN)
    assert bool(_check_verdicts([Verdict.FIXED, other_verdict], 0)) == is_failure
    assert bool(_check_verdicts([other_verdict], 0)) == (other_verdict != Verdict.FIXED)

import random

import pytest

from torchforge.workflows.bench.ratios import compare_timings, compute_t_quantile


def simulate_process_pair(generator, ratio):
    """Return timings with a speed per process, a load that both share, and occasional fivefold outliers."""
    speeds = [generator.lognormvariate(0, 0.04) * factor for factor in (1, ratio)]
    outlier_factors = [1, 1, 1, 1, 1, 1, 1, 5]
    timings = []
    for _ in range(9):
        load = generator.uniform(1, 3)
        timings.append(tuple(speed * load * generator.choice(outlier_factors) for speed in speeds))
    return timings


@pytest.mark.parametrize(("degrees_of_freedom", "expected"), [(1, 63.657), (2, 9.925), (9, 3.250), (120, 2.617)])
def test_t_quantile_matches_published_tables(degrees_of_freedom, expected):
    assert compute_t_quantile(0.99, degrees_of_freedom) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("ratio", "expected_verdict"), [(1, "no difference"), (1.2, "slower"), (0.8, "faster")])
def test_verdict_is_robust_to_noise(ratio, expected_verdict):
    generator = random.Random(0)
    results = []
    for _ in range(40):
        rounds = [simulate_process_pair(generator, ratio) for _ in range(10)]
        results.append(compare_timings(rounds))
    assert sum(result.verdict == expected_verdict for result in results) >= 36
    assert sum(result.verdict not in (expected_verdict, "inconclusive") for result in results) <= 1
    assert sum(result.low <= ratio <= result.high for result in results) >= 38


def test_wide_interval_is_inconclusive():
    assert compare_timings([[(1, after)] for after in (0.8, 1.0, 1.4)]).verdict == "inconclusive"

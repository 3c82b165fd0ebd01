"""Corrects the engine's estimates with the times that earlier steps took on this machine, in any checkout."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import median

from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.ninja_file import COMPILE_RULE, OverlayStep
from torchforge.common.directories import get_user_cache_directory
from torchforge.reports.timings import TimedStep
from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_json_digest

_FORMAT = "step times 1"
_PROFILE_VARIABLES = ("CMAKE_CXX_COMPILER", "CMAKE_BUILD_TYPE", "FORGE_CLANG", "FORGE_DEV", "FORGE_NVCC")
_MAX_SAMPLE_COUNT = 5000
_RECENT_SAMPLE_COUNT = 25
_MIN_SIMILAR_SAMPLE_COUNT = 3

type _SampleKey = tuple[str, float, str]
"""A step's rule, its uncorrected estimate, which stands for its kind, and its output."""


class CostHistory:
    def __init__(self, config: OverlayConfig) -> None:
        profile = compute_json_digest(list(map(config.get_value, _PROFILE_VARIABLES)))
        self._path = get_user_cache_directory() / "step-times" / profile
        self._seconds: dict[_SampleKey, float] = disk_cache.load_entry(self._path, _FORMAT) or {}
        """The oldest sample is first."""
        self._factors: dict[tuple[str, float | None], float] = {}

    def correct_estimates(self, steps: Iterable[OverlayStep]) -> list[OverlayStep]:
        """Return `steps`, each with its own last time, or else with its estimate scaled as for similar steps."""
        corrected_steps = []
        for step in steps:
            seconds = self._seconds.get(_get_sample_key(step))
            if seconds is None:
                seconds = step.estimated_seconds * self._get_factor(step.rule, step.estimated_seconds)
            corrected_steps.append(step._replace(estimated_seconds=seconds))
        return corrected_steps

    def get_compile_factor(self) -> float:
        """Return the typical ratio of a compile's time to its uncorrected estimate."""
        return self._get_factor(COMPILE_RULE, None)

    def record_steps(self, steps: Sequence[OverlayStep], timed_steps: Iterable[TimedStep]) -> None:
        """Save the times of those of `steps` that ran on this machine without a cache hit."""
        steps_by_output = {step.output: step for step in steps if step.estimated_seconds}
        for timed_step in timed_steps:
            step = steps_by_output.get(timed_step.output)
            if step and timed_step.cache_result != "hit" and not timed_step.is_remote:
                self._seconds.pop(_get_sample_key(step), None)
                self._seconds[_get_sample_key(step)] = timed_step.seconds
        # An unwritable cache directory must not fail the build.
        with suppress(OSError):
            disk_cache.save_entry(self._path, _FORMAT, dict(list(self._seconds.items())[-_MAX_SAMPLE_COUNT:]))

    def _get_factor(self, rule: str, estimate: float | None) -> float:
        """Return the median ratio of the recent steps with `estimate`. If there are few, all of `rule` count."""
        if (rule, estimate) not in self._factors:
            samples = [(key[1], seconds) for key, seconds in self._seconds.items() if key[0] == rule]
            similar_samples = [sample for sample in samples if sample[0] == estimate]
            if len(similar_samples) >= _MIN_SIMILAR_SAMPLE_COUNT:
                samples = similar_samples
            ratios = [seconds / sample_estimate for sample_estimate, seconds in samples[-_RECENT_SAMPLE_COUNT:]]
            self._factors[rule, estimate] = median(ratios) if len(ratios) >= _MIN_SIMILAR_SAMPLE_COUNT else 1
        return self._factors[rule, estimate]


def _get_sample_key(step: OverlayStep) -> _SampleKey:
    return step.rule, step.estimated_seconds, step.output

from pathlib import Path

from torchforge.backends.overlay.cost_history import CostHistory
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.ninja_file import COMPILE_RULE, OverlayStep
from torchforge.reports.timings import TimedStep


def create_step(name, estimate):
    return OverlayStep(COMPILE_RULE, name, Path(name), [], name, estimate)


def test_measured_times_correct_estimates_in_other_checkouts(tmp_path):
    def load_history(checkout, is_dev):
        variables = {"CMAKE_CXX_COMPILER": str(tmp_path), "FORGE_DEV": is_dev}
        return CostHistory(OverlayConfig(tmp_path / checkout, tmp_path / checkout / "build", variables))

    measured = {"a.o": 20, "b.o": 30, "c.o": 70}
    timed_steps = [TimedStep(name, 0, seconds, "miss") for name, seconds in measured.items()]
    timed_steps += [TimedStep("cached.o", 0, 0.1, "hit"), TimedStep("remote.o", 0, 1, "miss", is_remote=True)]
    load_history("first", "ON").record_steps([create_step(step.output, 10) for step in timed_steps], timed_steps)

    steps = [create_step("c.o", 10), create_step("cached.o", 10), create_step("other_kind.o", 2)]
    assert [step.estimated_seconds for step in load_history("second", "ON").correct_estimates(steps)] == [70, 30, 6]
    assert load_history("second", "OFF").correct_estimates(steps) == steps

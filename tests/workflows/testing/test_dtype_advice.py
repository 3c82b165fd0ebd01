import pytest
from support import write_file

from torchforge.presets.tuning import NARROW_VARIABLE, parse_dtypes
from torchforge.workflows.testing.dtype_advice import suggest_dtypes
from torchforge.workflows.testing.pytest_process import EventKind, PluginEvent, RunResult


@pytest.fixture
def suggest_for_tests(tmp_path):
    write_file(tmp_path / "Kernel.cu", "AT_DISPATCH_ALL_TYPES(...)")

    def suggest_for_tests(node_ids, variables):
        events = [PluginEvent(EventKind.COMPLETED, node_id, "passed", 0) for node_id in node_ids]
        return suggest_dtypes(tmp_path, ["Kernel.cu", "Other.cu"], [RunResult(None, 0, 0, events)], variables)

    return suggest_for_tests


def test_dtypes_of_cuda_tests_are_offered(suggest_for_tests):
    (finding,) = suggest_for_tests(["test_a_cuda_float16", "test_b_cuda_int64_float16", "test_a_cpu_bool"], {})
    assert finding.fix.endswith("forge build Kernel.cu --dtypes float16,int64")
    assert parse_dtypes(finding.fix.split()[-1]) == ["Half", "Long"]


def test_nothing_is_offered_for_unknown_dtypes_or_a_narrowed_kernel(suggest_for_tests):
    assert not suggest_for_tests(["test_a_cuda_float16", "test_b_cuda"], {})
    assert not suggest_for_tests(["test_a_cuda_float16"], {NARROW_VARIABLE: "Kernel.cu=Half"})

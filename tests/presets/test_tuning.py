import pytest

from torchforge.common.errors import UsageError
from torchforge.presets.tuning import NARROW_VARIABLE, OPTIMIZE_VARIABLE, TuningChange, parse_dtypes


@pytest.fixture
def tuned_variables():
    return TuningChange(optimize=["a.cpp"], kernels=["k.cu", "l.cu"], dtypes="half,float").apply_to({})


def test_parses_dtype_aliases():
    assert parse_dtypes("float, torch.float16 BF16,float32") == ["BFloat16", "Float", "Half"]


def test_rejects_unknown_dtype():
    with pytest.raises(UsageError):
        parse_dtypes("flaot")


def test_narrows_each_kernel_to_the_dtypes(tuned_variables):
    assert tuned_variables[NARROW_VARIABLE] == "k.cu=Float,Half;l.cu=Float,Half"


def test_tuning_accumulates(tuned_variables):
    variables = TuningChange(optimize=["b.cpp"], kernels=["k.cu"], dtypes="all").apply_to(tuned_variables)
    assert variables[OPTIMIZE_VARIABLE] == "a.cpp;b.cpp"
    assert variables[NARROW_VARIABLE] == "l.cu=Float,Half"


def test_all_dtypes_without_kernels_removes_narrowing(tuned_variables):
    assert TuningChange(dtypes="all").apply_to(tuned_variables)[NARROW_VARIABLE] == ""


def test_reset_clears_all_tuning(tuned_variables):
    assert not any(TuningChange(reset=True).apply_to(tuned_variables).values())

import pytest
from fake_machine import FakeMachine
from support import write_file

from torchforge.checkout.tree import read_checkout


@pytest.mark.parametrize(("bound", "expected_max_version"), [(10, (2, 9)), (100, None)])
def test_only_single_digit_version_check_limits_magma(tmp_path, bound, expected_max_version):
    root = FakeMachine.from_recent_example(tmp_path).root
    source = f"#if MAGMA_VERSION_MINOR >= {bound} || MAGMA_VERSION_MICRO >= {bound}\n#error\n#endif\n"
    write_file(root / "aten/src/ATen/native/cuda/linalg/BatchLinearAlgebra.cpp", source)
    assert read_checkout(root).version_constraints.max_versions.get("magma") == expected_max_version

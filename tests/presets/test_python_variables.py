from fake_machine import FakeMachine
from support import create_pytorch_skeleton

from torchforge.presets.cmake_inputs import create_source_inputs


def test_only_early_checkout_gets_legacy_python_variables(tmp_path):
    machine = FakeMachine(tmp_path)
    assert "PYTHON_EXECUTABLE" not in create_source_inputs(machine.create_plan("cpu")).variables
    create_pytorch_skeleton(machine.root, "1.13.0a0", 'message("${PYTHON_EXECUTABLE} ${NUMPY_INCLUDE_DIR}")')
    variables = create_source_inputs(machine.create_plan("cpu")).variables
    assert {"PYTHON_EXECUTABLE", "PYTHON_INCLUDE_DIR", "PYTHON_LIBRARY"} <= variables.keys()
    assert "Python_EXECUTABLE" not in variables

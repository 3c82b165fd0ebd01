from unittest.mock import Mock

import pytest
from silent_reporter import SilentReporter

from torchforge.backends.extension.setup_py import _handle_output_line


@pytest.mark.parametrize("options", ["-c", "-c -c", "-c -O2 -c"])
def test_progress_names_the_source(options):
    activity = Mock()
    _handle_output_line(activity, SilentReporter(), f"[1/4] c++ -Iinclude {options} /src/ops.cpp -o ops.o")
    activity.update_progress.assert_called_once_with(1, 4, "Building /src/ops.cpp")

"""The libraries that Python tests load are built on demand, from the CMake files in `test/`."""

from support import write_file

SOURCE = "test/inductor/custom_ops.cpp"
BUILD_FILE = """set(sources custom_ops.cpp)
add_library(custom_ops SHARED ${sources})
target_compile_definitions(custom_ops PRIVATE FACTOR=100)
"""
FIND_LIBRARY = """def find_library_location(name):
    raise FileNotFoundError(name)
"""
CALL_OPERATOR = """import ctypes, torch
from torch.testing._internal.common_utils import find_library_location
ctypes.CDLL(find_library_location("libcustom_ops.so"))
print(torch.call("custom", 3))
"""


def test_library_is_built_on_demand_and_follows_edits(clone):
    with (clone.root / "caffe2/CMakeLists.txt").open("a") as file:
        file.write("if(BUILD_TEST)\n  add_subdirectory(${TORCH_ROOT}/test/inductor inductor)\nendif()\n")
    write_file(clone.root / "test/inductor/CMakeLists.txt", BUILD_FILE)
    registration = 'static c10::Register custom("custom", [](long value) { return FACTOR * value; });\n'
    write_file(clone.root / SOURCE, f"#include <c10/core/Registry.h>\n{registration}")
    clone.commit_all()
    clone.run_git("tag", "--force", "v2.6.0")
    write_file(clone.root / "torch/testing/_internal/common_utils.py", FIND_LIBRARY)
    clone.run_forge("configure", "--preset", "wheel")

    assert clone.run_forge("run", "python", "-c", CALL_OPERATOR).stdout == "300\n"
    clone.replace_text(SOURCE, "FACTOR *", "FACTOR +")
    assert clone.run_forge("run", "python", "-c", CALL_OPERATOR).stdout == "103\n"
    other_library = CALL_OPERATOR.replace("libcustom_ops", "libother")
    assert "FileNotFoundError: libother.so" in clone.expect_failure("run", "python", "-c", other_library)

"""The overlay derives flags, libraries and generator inputs from the tree, as PyTorch 2.16 requires."""

import shutil

from mini_torch import EXTENSION, HELPERS, KINETO, NATIVE, PROFILER
from support import write_file

OPERATOR_DIRECTORY = "torch/_native/ops"


def test_kineto_and_perfetto_headers_and_macros_come_from_cmake(mini):
    header = f"{KINETO}/include/libkineto.h"
    assert mini.run_forge_json("why", header)["files"][header]["route"] == "overlay"
    mini.replace_text(header, "return 20", "return 40")
    assert mini.call_operators("profile") == [143]
    assert mini.get_overlaid_sources()[PROFILER].startswith("uses ")
    assert "return 40" in (mini.root / "build/wheel/packages/torch/include/kineto/libkineto.h").read_text()

    mini.replace_text(f"{KINETO}/src/Config.cpp", "BUFFER_SIZE", "2 * BUFFER_SIZE")
    assert mini.call_operators("profile") == [146]


def test_source_of_an_extension_module_is_overlaid(mini):
    route = mini.run_forge_json("why", EXTENSION)["files"][EXTENSION]
    assert route["route"] == "overlay"
    assert "_nccl_ep." in route["reason"]
    mini.replace_text(EXTENSION, "2 * USE_NCCL_EP", "8 * USE_NCCL_EP")
    assert mini.evaluate_with_torch("__import__('torch._nccl_ep')._nccl_ep.rank_count") == 8


def test_aot_declarations_are_inputs_before_any_generator_has_run(clone):
    clone.run_forge("configure", "--preset", "wheel")
    expected_routes = {
        f"{OPERATOR_DIRECTORY}/topk/aot.py": "overlay",
        f"{OPERATOR_DIRECTORY}/new/aot.py": "overlay",
        "torch/__init__.py": "live",
        "aten/src/ATen/templates/Undeclared.cu": "overlay",
    }
    files = clone.run_forge_json("why", *expected_routes)["files"]
    assert {path: file["route"] for path, file in files.items()} == expected_routes

    clone.replace_text(HELPERS, "x + 10", "x + 11")
    clone.replace_text("torch/nn/__init__.py", "hello", "goodbye")
    assert clone.call_operators("helped") == [15]
    assert not (clone.root / "build/wheel/overlay/generated").exists()

    write_file(clone.root / "torch/_native/overrides.yaml", "square: x - 1\n")
    assert clone.call_operators("square") == [2], "CMake does not declare this input"


def test_changed_aot_declarations_rerun_generator(mini):
    mini.replace_text(f"{OPERATOR_DIRECTORY}/topk/aot.py", "x + 100", "x + 200")
    assert mini.call_operators("aot_topk") == [203]

    mini.replace_text("torch/nn/__init__.py", "hello", "goodbye")
    write_file(mini.root / OPERATOR_DIRECTORY / "norm/helpers.py", "")
    assert "is up to date" in mini.run_forge("build").stdout

    write_file(mini.root / OPERATOR_DIRECTORY / "norm/aot.py", "BODY = 'x + 300'\n")
    assert mini.call_operators("aot_norm") == [303]
    write_file(mini.root / OPERATOR_DIRECTORY / "sort/aot.py", "BODY = 'x + 400'\n")
    assert mini.call_operators("aot_sort") == [403]
    shutil.rmtree(mini.root / OPERATOR_DIRECTORY / "topk")
    assert mini.call_operators("aot_topk", "aot_sort") == [-1, 403]


def test_file_that_only_the_edited_generator_reads_is_an_input(mini):
    constants = write_file(mini.root / "torch/constants.txt", "5")
    mini.replace_text(f"{OPERATOR_DIRECTORY}/topk/aot.py", "'x + 100'", "open('torch/constants.txt').read()")
    assert mini.call_operators("aot_topk") == [5]
    write_file(constants, "6")
    assert mini.call_operators("aot_topk") == [6]


def test_generator_with_unknown_argument_is_rejected(clone):
    clone.replace_text("cmake/Codegen.cmake", "-m torchgen.gen", "-m torchgen.gen ${RESULT_OF_A_SEARCH}")
    clone.commit_all()
    clone.run_forge("configure", "--preset", "wheel", "--base", "HEAD")
    clone.replace_text(f"{NATIVE}/native_functions.yaml", "x + 1", "x + 2")
    assert "cannot read this generator's command" in clone.expect_failure("build")


def test_generator_output_outside_the_output_directory_is_an_error(mini):
    mini.replace_text("torchgen/gen.py", "out = options", "open('torchgen/stray.h', 'w').close()\nout = options")
    assert "wrote torchgen/stray.h outside its output directory" in mini.expect_failure("build")

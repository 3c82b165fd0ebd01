"""Edits that reach the running torch through generated code."""

from mini_torch import FORMULAS, HELPERS, NATIVE, SCHEMAS
from support import write_file

REGISTER_CPU = "aten/src/ATen/RegisterCPU.cpp"
REGISTER_TEMPLATE = "aten/src/ATen/templates/RegisterCPU.cpp"


def read_slice(project, path):
    return (project.root / "build/wheel/overlay/parts" / path).read_text()


def test_added_and_changed_operators_run(mini):
    mini.run_forge("build")
    mini.replace_text(SCHEMAS, "square: native::square(x)", "square: native::square(x) + 1\ncube: x * x * x")
    mini.replace_text(HELPERS, "x + 10", "cube_op(x)")
    mini.replace_text(HELPERS, "namespace at", "#include <ATen/ops/cube.h>\nnamespace at")
    assert "Generating aten code" in mini.run_forge("build", "--dry-run").stdout
    assert mini.call_operators("square", "cube", "boxed", "helped") == [10, 27, 6, 28]
    assert "boxed" not in read_slice(mini, REGISTER_CPU)
    assert (mini.root / "build/wheel/packages/torch/include/ATen/ops/cube.h").exists()


def test_removed_operator_is_unregistered_until_reverted(mini):
    mini.replace_text(SCHEMAS, "square: native::square(x)\n", "")
    assert mini.call_operators("square", "cube", "boxed") == [-1, -1, 6]

    mini.run_git("checkout", ".")
    assert mini.call_operators("square", "cube") == [9, -1]
    assert mini.run_git("status", "--porcelain") == ""


def test_slices_of_several_sources_are_bundled(mini):
    mini.replace_text(SCHEMAS, "square: native::square(x)", "square: native::square(x) + 1")
    mini.replace_text(SCHEMAS, "meta_same: x", "meta_same: -x")
    assert "Compiling RegisterCPU.cpp, RegisterMeta.cpp (changed parts)" in mini.run_forge("build").stdout
    assert str(mini.root) not in read_slice(mini, f"{REGISTER_CPU}.bundle.cpp"), "it would be in the cache's key"
    mini.replace_text(HELPERS, "x + 10", "x + 11")
    steps = mini.run_forge_json("why")["steps"]
    assert steps == [f"objects/{HELPERS}.o"], "the bundle is up to date"
    assert mini.call_operators("square", "boxed", "meta_same", "meta_next") == [10, 6, -3, 4]


def test_undefined_symbol_in_bundle_is_attributed_to_its_slice(mini):
    mini.replace_text(SCHEMAS, "square: native::square(x)", "square: native::square(x) + 1")
    mini.replace_text(SCHEMAS, "meta_same: x", "meta_same: ({ long absent(long); absent(x); })")
    assert "RegisterMeta.cpp cannot be overlaid" in mini.expect_failure("build")


def test_conflicting_slices_are_compiled_separately(mini):
    mini.replace_text(SCHEMAS, "square: native::square(x)", "square: native::square(x) + 1")
    mini.replace_text(SCHEMAS, "meta_same: x", "meta_same: 7 * x")
    # The registration macro now expands to the same names in both slices, which their text does not show.
    mini.replace_text("torchgen/gen.py", 'key + ", m"', '"CPU, m"')
    assert "RegisterMeta.cpp (changed part)" in mini.run_forge("build").stdout
    assert mini.call_operators("square", "boxed", "meta_same", "meta_next") == [10, 6, 21, 4]


def test_extended_method_table_shares_wheel_functions_and_state(mini):
    mini.replace_text(FORMULAS, "d_square: 2 * x", "d_cube: 3 * x * x\nd_square: 20 * x")
    expression = "[torch._C.d_cube(2), torch._C.d_square(2), torch._C.count_calls(0)]"
    assert mini.evaluate_with_torch(expression) == [12, 40, 3]
    assert "calls + 0" not in read_slice(mini, "torch/csrc/autograd/generated/python_methods.cpp")


def test_header_edit_compiles_only_generated_functions_that_use_it(mini):
    mini.replace_text(f"{NATIVE}/Ops.h", "2 * first", "5 * first")
    assert mini.call_operators("boxed", "square") == [15, 9]
    assert list(mini.get_overlaid_sources()) == [REGISTER_CPU]
    assert "wrapper_square" not in read_slice(mini, REGISTER_CPU)

    mini.replace_text(f"{NATIVE}/Ops.h", "long first;", "long zeroth, first = 7;")
    assert mini.call_operators("boxed") == [35]


def test_output_of_edited_template_is_compiled_in_full(mini):
    mini.replace_text(REGISTER_TEMPLATE, "namespace at", "#define x (x + 1)\n#undef x\nnamespace at")
    mini.replace_text(REGISTER_TEMPLATE, "return x;", "return -x;")
    assert mini.call_operators("square", "boxed") == [-9, -6]


def test_generator_failure_prevents_run(mini):
    write_file(mini.root / SCHEMAS, "square: [")
    assert "native_functions.yaml" in mini.expect_failure("run", "python", "-c", "import torch")

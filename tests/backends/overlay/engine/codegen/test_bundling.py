from support import run_command, write_file

from torchforge.backends.overlay.engine.codegen.bundling import assign_bundles, render_bundle

SLICES = {
    "a": "namespace at { static int add(T self) { return self.add(); } }",
    "b": "namespace at { namespace { int add(long) { return other::add(); } } }",
    "c": "namespace at { static int add() { return 3; } Method methods[] = {add}; }",
    "d": "Method functions[] = {0};",
    "e": "namespace at {\n#include <inside.h>\n}",
    "f": "#define N 1\nint five() { return N; }",
    "g": "namespace at::native { int sum() { return add(1) + functions; } }",
    "h.debug": "int other() { return 4; }",
}


def test_bundles_need_equal_flags_compatible_names_and_at_most_one_table():
    assert assign_bundles(SLICES, lambda path: path.endswith(".debug")) == {"a": "c", "c": "c", "b": "d", "d": "d"}


def test_renamable_name_does_not_prevent_bundling():
    assert assign_bundles({"c": SLICES["c"], "g": SLICES["g"]}, lambda path: "flags") == {"c": "c", "g": "c"}


def test_bundle_preserves_static_functions_and_line_numbers(tmp_path):
    write_file(tmp_path / "unguarded.h", "struct Once {};\n")
    preamble = '#define TORCH_ASSERT_FEW\n#include "unguarded.h"\nstatic int helper() { return %d; }\n'
    slices = {
        "a": preamble % 1 + "int first() { return helper(); }",
        'odd "b"': preamble % 20 + "int first(); int main() { return first() + helper() + 50 * (__LINE__ == 4); }",
    }
    run_command("g++", write_file(tmp_path / "bundle.cpp", render_bundle(slices)), "-o", tmp_path / "program")
    assert run_command(tmp_path / "program", check=False).returncode == 71

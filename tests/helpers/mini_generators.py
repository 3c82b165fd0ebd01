"""The code generators of `mini_torch`. Their output has the structure of torchgen's and autograd's."""

LIBRARY_H = """#pragma once
#include <c10/core/Registry.h>
namespace torch {
enum class _RegisterOrVerify { REGISTER };
struct CppFunction { long (*function)(long); };
struct TORCH_API Library {
  Library& impl(const char* name, long (*function)(long)) & { return _impl(name, {function}, {}); }
  Library& _impl(const char* name, CppFunction&& kernel, _RegisterOrVerify) &;
};
struct Init { Library library; Init(void (*run)(Library&)) { run(library); } };
}
#define TORCH_LIBRARY_IMPL(space, key, m) static void init_##key(torch::Library&); \\
  static torch::Init static_init_##key(init_##key); void init_##key(torch::Library& m)
"""
LIBRARY_CPP = """#include <torch/library.h>
torch::Library& torch::Library::_impl(const char* name, CppFunction&& kernel, _RegisterOrVerify) & {
  c10::Register(name, kernel.function);
  return *this;
}
"""
ATEN_GENERATOR = """import argparse, os, pathlib, runpy, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--source-path", required=True)
parser.add_argument("--install_dir", type=pathlib.Path, required=True)
parser.add_argument("--aoti-install-dir")
parser.add_argument("--generate", nargs="*", choices=["headers", "sources"])
options = parser.parse_args()
out = options.install_dir
(out / "ops").mkdir(parents=True)
operators = yaml.safe_load(open(f"{options.source_path}/native/native_functions.yaml"))
operators.update(yaml.safe_load(open("torch/_native/overrides.yaml")))
for entry in sorted(os.listdir("torch/_native/ops")):
    if os.path.exists(declaration := os.path.join("torch/_native/ops", entry, "aot.py")):
        operators[f"aot_{entry}"] = runpy.run_path(declaration)["BODY"]
for key in ("CPU", "Meta"):
    wrappers = entries = includes = ""
    for name, body in (item for item in operators.items() if item[0].startswith("meta_") == (key == "Meta")):
        (out / f"ops/{name}.h").write_text(f"#pragma once\\nnamespace at {{ long {name}_op(long x); }}\\n")
        includes += f"#include <ATen/ops/{name}.h>\\n"
        wrappers += f"namespace {{\\nlong wrapper_{name}(long x) {{ return checked({body}); }}\\n}}\\n"
        wrappers += f"long {name}_op(long x) {{ return wrapper_{name}(x); }}\\n"
        entries += f'm.impl("{name}",\\n  wrapper_{name});\\n'
    template = open("aten/src/ATen/templates/RegisterCPU.cpp").read()
    text = template.format(includes=includes, wrappers=wrappers, entries=entries)
    (out / f"Register{key}.cpp").write_text(text.replace("CPU, m", key + ", m"))
"""
REGISTER_TEMPLATE = """#include <ATen/native/Ops.h>
#include <torch/library.h>
{includes}
namespace at {{
static long checked(long x) {{ return x; }}
{wrappers}
TORCH_LIBRARY_IMPL(aten, CPU, m) {{
{entries}}}
}}
"""
AUTOGRAD_GENERATOR = """import argparse, pathlib, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--gen-dir", default=".")
parser.add_argument("--per_operator_headers", action="store_true", required=True)
out = pathlib.Path(parser.parse_args().gen_dir, "torch/csrc/autograd/generated")
out.mkdir(parents=True)
formulas = yaml.safe_load(open("tools/autograd/derivatives.yaml"))
text = "#include <Python.h>\\nstatic long calls = 0;\\nPyCFunction cast(PyCFunction);\\n"
for name, body in formulas.items():
    text += f"static PyObject* THP_{name}(PyObject*, PyObject* argument) {{\\n"
    text += f"  long x = PyLong_AsLong(argument);\\n  ++calls;\\n  return PyLong_FromLong({body});\\n}}\\n"
rows = "".join(f'  {{"{name}", cast(THP_{name}), METH_O, ""}},\\n' for name in formulas)
(out / "python_methods.cpp").write_text(f"{text}PyMethodDef generated_methods[] = {{\\n{rows}  {{}}\\n}};\\n")
"""
SOURCES = {
    "torch/library.h": LIBRARY_H,
    "aten/src/ATen/core/library.cpp": LIBRARY_CPP,
    "torchgen/__init__.py": "",
    "torchgen/gen.py": ATEN_GENERATOR,
    "torch/_native/ops/topk/aot.py": "BODY = 'x + 100'\n",
    "torch/_native/ops/norm/kernels.py": "",
    # CMake does not declare this input.
    "torch/_native/overrides.yaml": "{}\n",
    "aten/src/ATen/templates/RegisterCPU.cpp": REGISTER_TEMPLATE,
    "aten/src/ATen/native/native_functions.yaml": (
        "square: native::square(x)\nboxed: native::Layout{x}.doubled()\nmeta_same: x\nmeta_next: x + 1\n"
    ),
    "tools/setup_helpers/generate_code.py": AUTOGRAD_GENERATOR,
    "tools/autograd/derivatives.yaml": "d_square: 2 * x\ncount_calls: calls + 0 * x\n",
}

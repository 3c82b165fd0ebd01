"""A checkout with PyTorch's layout, and a wheel compiled from it that has hidden symbols and kernel variants."""

import itertools
import shutil
import sys
import sysconfig
from pathlib import Path

import mini_cmake
import mini_generators
from support import ExampleProject, create_venv, run_command, write_file

NATIVE = "aten/src/ATen/native"
KERNEL = f"{NATIVE}/cpu/ScaleKernel.cpp"
OPS = f"{NATIVE}/Ops.cpp"
HELPERS = f"{NATIVE}/Helpers.cpp"
COUNTER = f"{NATIVE}/Counter.cpp"
SCHEMAS = f"{NATIVE}/native_functions.yaml"
FORMULAS = "tools/autograd/derivatives.yaml"
SPARSE = f"{NATIVE}/sparse/Ops.cpp"
KINETO = "torch/csrc/profiler/kineto/libkineto"
EXTENSION = "torch/csrc/distributed/extension_pybind.cpp"
PROFILER = "torch/csrc/profiler/shim.cpp"
FLAGS = ["-fvisibility-inlines-hidden", "-DNDEBUG", "-DUSE_KINETO", "-D_GLIBCXX_USE_CXX11_ABI=0"]
SOURCES = {
    "version.txt": "2.6.0a0\n",
    "build_variables.bzl": f'sources = [\n    "{OPS}",\n]\n',
    "third_party/fmt/include/fmt.h": "",
    "torch/csrc/stub.c": "",
    "torch/__init__.py": "from ._C import call\nfrom .nn import greeting\nfrom .version import git_version\n",
    "torch/nn/__init__.py": "greeting = 'hello'\n",
    "test/test_scale.py": "import torch\n\ndef test_scale():\n    assert torch.call('scale', 1) == 2\n",
    "c10/core/Registry.h": """#pragma once
#define TORCH_API __attribute__((visibility("default")))
namespace c10 {
struct TORCH_API Register { Register(const char* name, long (*function)(long)); };
TORCH_API long call(const char* name, long argument);
}
""",
    "c10/core/Registry.cpp": """#include <c10/core/Registry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
namespace c10 {
static struct { const char* name; long (*function)(long); } table[32];
static int count;
Register::Register(const char* name, long (*function)(long)) {
  for (int i = 0; i < count; ++i)
    if (!strcmp(table[i].name, name)) { fprintf(stderr, "%s registered twice\\n", name); abort(); }
  table[count++] = {name, function};
}
long call(const char* name, long argument) {
  for (int i = 0; i < count; ++i) if (!strcmp(table[i].name, name)) return table[i].function(argument);
  return -1;
}
}
""",
    "third_party/perfetto/sdk/perfetto.h": "#pragma once\ninline long track_count() { return 100; }\n",
    f"{KINETO}/include/libkineto.h": """#pragma once
namespace KINETO_NAMESPACE {
long get_buffer_size();
inline long get_activity_count() { return 20; }
}
""",
    f"{KINETO}/src/Config.cpp": """#include "libkineto.h"
long libkineto::get_buffer_size() { return BUFFER_SIZE; }
""",
    PROFILER: """#include <c10/core/Registry.h>
#include <libkineto.h>
#include <perfetto.h>
static_assert(__cplusplus >= 202002L);
static long profile(long) { return track_count() + libkineto::get_activity_count() + libkineto::get_buffer_size(); }
static c10::Register profile_op("profile", profile);
""",
    EXTENSION: """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_nccl_ep", "", -1};
PyMODINIT_FUNC PyInit__nccl_ep() {
  PyObject* created = PyModule_Create(&module);
  PyModule_AddIntConstant(created, "rank_count", 2 * USE_NCCL_EP);
  return created;
}
""",
    "torch/csrc/frame.c": "long frame_size(void) { int new = 40; return new; }\n",
    f"{NATIVE}/Ops.h": """#pragma once
#include <c10/core/Registry.h>
namespace at::native {
struct Layout { long first; long doubled() const { return 2 * first; } };
TORCH_API long square(long x);
long hidden_helper(long x);
template <typename T> T twice(T x);
}
""",
    f"{NATIVE}/Stub.h": """#pragma once
#include <c10/core/Registry.h>
namespace at::native {
template <typename T> struct DispatchStub {
  static TORCH_API long (*DEFAULT)(long);
  static TORCH_API long (*AVX2)(long);
};
struct TORCH_API scale_stub;
}
""",
    f"{NATIVE}/Factor.h": "#pragma once\ninline long factor() { return 2; }\n",
    f"{NATIVE}/Counter.h": "#pragma once\nnamespace at::native {\nextern long shared_count;\n}\n",
    KERNEL: """#include <ATen/native/Factor.h>
#include <ATen/native/Stub.h>
namespace at::native {
static long scale_kernel(long x) {
  return x * factor();
}
template <> TORCH_API long (*DispatchStub<scale_stub>::CPU_CAPABILITY)(long) = scale_kernel;
}
""",
    OPS: """#include <ATen/native/Counter.h>
#include <ATen/native/Ops.h>
#include <ATen/native/Stub.h>
#include <stdlib.h>
namespace at::native {
long square(long x) { return x * x; }
static long scale(long x) {
  using Stub = DispatchStub<scale_stub>;
  return (getenv("ATEN_CPU_CAPABILITY") || !__builtin_cpu_supports("avx2") ? Stub::DEFAULT : Stub::AVX2)(x);
}
static long helped(long x) { return hidden_helper(x) + 1; }
static long read_count(long) { return shared_count; }
static c10::Register ops[] = {{"scale", scale}, {"helped", helped}, {"count", read_count}, {"twice", twice<long>}};
}
""",
    HELPERS: """#include <ATen/native/Ops.h>
namespace at::native {
long hidden_helper(long x) { return x + 10; }
template <typename T> T twice(T x) { return x + x; }
template long twice(long);
}
""",
    COUNTER: "#include <ATen/native/Counter.h>\nnamespace at::native {\nlong shared_count = 5;\n}\n",
    SPARSE: """#include <c10/core/Registry.h>
static long sparse_kernel(long) { return 67 + SAUCE; }
static c10::Register sparse_op("sparse", sparse_kernel);
""",
    f"{NATIVE}/Unbuilt.cpp": "long unbuilt() { return 1; }\n",
    "torch/csrc/Module.cpp": """#include <Python.h>
#include <c10/core/Registry.h>
#include <exception>
static PyObject* call(PyObject*, PyObject* arguments) {
  const char* name;
  long x;
  if (!PyArg_ParseTuple(arguments, "sl", &name, &x)) return nullptr;
  try { return PyLong_FromLong(c10::call(name, x)); }
  catch (const std::exception& error) { return PyErr_Format(PyExc_RuntimeError, "%s", error.what()); }
}
static PyMethodDef methods[] = {{"call", call, METH_VARARGS, ""}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", "", -1, methods};
extern PyMethodDef generated_methods[];
PyCFunction cast(PyCFunction function) { return function; }
extern "C" long frame_size();
extern "C" PyObject* initModule() {
  PyObject* created = PyModule_Create(&module);
  PyModule_AddFunctions(created, generated_methods);
  PyModule_AddIntConstant(created, "frame_size", frame_size());
  return created;
}
""",
}
SOURCES |= mini_generators.SOURCES | mini_cmake.SOURCES
RECORDED_FLAGS = f'__attribute__((visibility("default"))) extern const char flags[] = " {" ".join(FLAGS)} -Wall";\n'


def create_checkout(root):
    for name, text in SOURCES.items():
        write_file(root / name, text)
    project = ExampleProject(root, None)
    project.run_git("init", "-q", "-b", "main")
    project.commit_all()
    project.run_git("tag", "v2.6.0")
    return project


def run_generators(root, output_directory):
    aten_arguments = ["--source-path", "aten/src/ATen", "--install_dir", output_directory / "aten/src/ATen"]
    run_command(sys.executable, "-B", "torchgen/gen.py", *aten_arguments, cwd=root)
    autograd_arguments = [f"--gen-dir={output_directory}", "--per_operator_headers"]
    run_command(sys.executable, "-B", "tools/setup_helpers/generate_code.py", *autograd_arguments, cwd=root)


def build_objects(root, output_directory):
    """Compile the checkout in `root`. Return the object files of each library, by its path below `torch/`."""
    include_directories = [root, root / "aten/src", output_directory / "aten/src", sysconfig.get_path("include")]
    common_flags = ["-O2", "-fPIC", "-DSAUCE=3", *FLAGS, *(f"-I{path}" for path in include_directories)]
    object_numbers = itertools.count()

    def compile_source(source, *flags):
        object_file = output_directory / f"{next(object_numbers)}.o"
        compiler = ["cc"] if source.suffix == ".c" else ["c++", "-std=c++20"]
        run_command(*compiler, *common_flags, *flags, "-c", source, "-o", object_file)
        return object_file

    run_generators(root, output_directory)
    hidden = "-fvisibility=hidden"
    cpu_sources = [root / path for path in (OPS, HELPERS, COUNTER, SPARSE, "aten/src/ATen/core/library.cpp")]
    cpu_sources += [output_directory / f"aten/src/ATen/Register{key}.cpp" for key in ("CPU", "Meta")]
    cpu_sources.append(write_file(output_directory / "flags.cpp", RECORDED_FLAGS))
    cpu_objects = [compile_source(source, hidden) for source in cpu_sources]
    kineto_flags = [f"-I{root / KINETO}/include", "-DKINETO_NAMESPACE=libkineto"]
    cpu_objects.append(compile_source(root / PROFILER, hidden, *kineto_flags, f"-I{root}/third_party/perfetto/sdk"))
    cpu_objects.append(compile_source(root / KINETO / "src/Config.cpp", *kineto_flags, "-DBUFFER_SIZE=3"))
    for variant in ("DEFAULT", "AVX2"):
        wrapper = write_file(output_directory / f"ScaleKernel.cpp.{variant}.cpp", f'#include "{root / KERNEL}"\n')
        cpu_objects.append(compile_source(wrapper, hidden, f"-DCPU_CAPABILITY={variant}"))
    python_sources = [root / "torch/csrc/Module.cpp", root / "torch/csrc/frame.c"]
    python_sources.append(output_directory / "torch/csrc/autograd/generated/python_methods.cpp")
    stub = 'extern "C" void* initModule();\nextern "C" void* PyInit__C() { return initModule(); }\n'
    return {
        "lib/libc10.so": [compile_source(root / "c10/core/Registry.cpp", hidden)],
        "lib/libtorch_cpu.so": cpu_objects,
        "lib/libtorch_python.so": [compile_source(source) for source in python_sources],
        "_C.so": [compile_source(write_file(output_directory / "stub.cpp", stub))],
        f"_nccl_ep{sysconfig.get_config_var('EXT_SUFFIX')}": [compile_source(root / EXTENSION, "-DUSE_NCCL_EP")],
    }


def install_wheel(venv_directory, root, objects, *link_flags, version="2.6.0+cpu", commit="0" * 40, headers=()):
    """Create a venv, install a wheel with `objects` and the further `headers` into it, and return its interpreter."""
    python = create_venv(venv_directory)
    site = next(venv_directory.glob("lib/python*/site-packages"))
    package = site / "torch"
    shutil.copytree(root / "torch", package, ignore=shutil.ignore_patterns("csrc"))
    write_file(package / "version.py", f"__version__ = '{version}'\ncuda: str = None\ngit_version = '{commit}'\n")
    write_file(package / "include/ATen/native/Factor.h", SOURCES[f"{NATIVE}/Factor.h"])
    write_file(package / "include/kineto/libkineto.h", SOURCES[f"{KINETO}/include/libkineto.h"])
    shutil.copytree(objects["_C.so"][0].parent / "aten/src/ATen/ops", package / "include/ATen/ops")
    for header in headers:
        write_file(package / "include" / header.removeprefix("aten/src/"), (root / header).read_text())
    (package / "lib").mkdir()
    dependencies = []
    for path, object_files in objects.items():
        flags = [f"-Wl,-soname,{Path(path).name}", "-Wl,-rpath,$ORIGIN:$ORIGIN/lib", "-Wl,--no-as-needed", *link_flags]
        run_command("c++", "-shared", *flags, *object_files, *dependencies, "-o", package / path)
        dependencies.append(package / path)
    files = sorted(file for file in package.rglob("*") if file.is_file())
    record = "".join(f"{file.relative_to(site)},,{file.stat().st_size}\n" for file in files)
    write_file(site / f"torch-{version}.dist-info/RECORD", record)
    return python

"""Variables, duplicated sources and extensions behave as after a full rebuild, on a wheel that is built for that."""

import json
import re
import shutil
import sysconfig

import mini_cmake
import mini_torch
import pytest
from mini_torch import NATIVE
from support import run_command, write_file

STATE = f"{NATIVE}/State.h"
OPTIONS = f"{NATIVE}/Options.h"
FIRST = f"{NATIVE}/sparse/First.cpp"
SECOND = f"{NATIVE}/sparse/Second.cpp"
BINDING = "torch/csrc/Binding.cpp"
DUPLICATE = "torch/csrc/distributed/utils.cpp"
COUNTERS = {
    "local": "inline long& local() { static long count = 10; return count; }",
    "guarded": "inline long& guarded() { static long count = get_seed(20); return count; }",
    "variable": "inline long variable_count = get_seed(30);\ninline long& variable() { return variable_count; }",
    "member": "template <class T> struct Box { static T count; };\ntemplate <class T> T Box<T>::count = 40;\n"
    "inline long& member() { return Box<long>::count; }",
    "pointer": "inline long target = 50;\ninline long* cursor = &target;\ninline long& pointer() { return *cursor; }",
    "tls": "inline long& tls() { static thread_local long count = 60; return count; }",
    "tls_guarded": "inline thread_local long tls_count = get_seed(70);\n"
    "inline long& tls_guarded() { return tls_count; }",
    "exported": "TORCH_API inline long& exported() { static long count = get_seed(80); return count; }",
    "tls_exported": "TORCH_API inline long& tls_exported() { static thread_local long count = 90; return count; }",
}
INITIAL_COUNTS = [10, 20, 30, 40, 50, 60, 70, 80, 90]


def render_user(name):
    """Return a source with an operator that increments the counter with a given index, beside a private one."""
    return f"""#include <ATen/native/State.h>
static thread_local long call_count = 1000;
static long increment(long index) {{
  ++call_count;
  switch (index) {{
    {" ".join(f"case {index}: return ++{counter}();" for index, counter in enumerate(COUNTERS))}
  }}
  return call_count;
}}
static c10::Register registered("{name}", increment);
"""


SOURCES = {
    STATE: "#pragma once\n#include <c10/core/Registry.h>\nTORCH_API long get_seed(long value);\n"
    + "\n".join(COUNTERS.values())
    + "\nlong get_library_id();\n",
    FIRST: render_user("first"),
    SECOND: render_user("second"),
    BINDING: render_user("binding") + 'static c10::Register id("python_id", [](long) { return get_library_id(); });\n',
    DUPLICATE: """#ifndef LIBRARY_ID
#define LIBRARY_ID 1
#endif
static long call_count;
long get_library_id() { return 100 * LIBRARY_ID + ++call_count; }
""",
    OPTIONS: """#pragma once
#include <c10/core/Registry.h>
struct Options {
  long thread_count = 4;
  long get_doubled() const { return 2 * thread_count; }
};
TORCH_API long get_version(long offset);
""",
    f"{NATIVE}/Context.h": """#pragma once
#include <ATen/native/Options.h>
struct Context { Options options; long device = 7; };
TORCH_API const Context& get_context();
""",
    f"{NATIVE}/sparse/Context.cpp": """#include <ATen/native/Context.h>
#include <stdio.h>
#include <stdlib.h>
long get_library_id();
const Context& get_context() { static Context context; return context; }
long get_version(long offset) { return 216 + offset; }
long get_seed(long value) __attribute__((visibility("default")));
long get_seed(long value) { return value; }
extern "C" { long _private_count = 5; long _private_next() { return ++_private_count; } long __itt_id() { return 9; } }
static c10::Register private_next("private_next", [](long) { return _private_next(); });
static c10::Register id("cpu_id", [](long) { return get_library_id(); });
#define LOG(name) if (getenv("LOG_LOADER_CALLS")) puts("old " name)
__attribute__((constructor)) static void start_static() { LOG("start_static"); }
__attribute__((constructor)) void start_hidden() { LOG("start_hidden"); }
__attribute__((constructor)) TORCH_API void start_exported() { LOG("start_exported"); }
__attribute__((constructor)) TORCH_API void start_removed() { LOG("start_removed"); }
__attribute__((destructor)) static void stop_static() { LOG("stop_static"); }
__attribute__((destructor)) TORCH_API void stop_exported() { LOG("stop_exported"); }
""",
    "caffe2/CMakeLists.txt": mini_cmake.SOURCES["caffe2/CMakeLists.txt"]
    + f"""target_sources(torch_cpu PRIVATE ../{DUPLICATE})
target_sources(torch_python PRIVATE ../{DUPLICATE} ../{BINDING})
target_compile_definitions(torch_python PRIVATE LIBRARY_ID=2)
torch_compile_options(torch_python)
""",
}
EXTENSION = """#include <ATen/native/Context.h>
extern "C" long get_result() { return EXPRESSION; }
extern "C" void* PyInit_extension() { return nullptr; }
"""


@pytest.fixture(scope="module")
def configured(configured, mini_wheel, tmp_path_factory):
    """Override the shared checkout with one whose wheel also has `SOURCES`."""
    directory = tmp_path_factory.mktemp("state").resolve()
    root = shutil.copytree(mini_wheel.checkout, directory / "checkout")
    for path, text in SOURCES.items():
        write_file(root / path, text)
    objects = {name: list(files) for name, files in mini_wheel.objects.items()}
    sources = [("cpu", path) for path in (FIRST, SECOND, DUPLICATE, f"{NATIVE}/sparse/Context.cpp")]
    for index, (library, path) in enumerate([*sources, ("python", BINDING), ("python", DUPLICATE)]):
        flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{root}", f"-I{root}/aten/src"]
        flags += ["-DLIBRARY_ID=2"] if library == "python" else []
        run_command("c++", *flags, *mini_torch.FLAGS, "-c", root / path, "-o", directory / f"{index}.o")
        objects[f"lib/libtorch_{library}.so"].append(directory / f"{index}.o")
    headers = ["c10/core/Registry.h", OPTIONS, f"{NATIVE}/Context.h"]
    python = mini_torch.install_wheel(directory / "env", root, objects, headers=headers)
    project = type(configured)(root, python)
    project.commit_all()
    project.run_git("tag", "-f", "v2.6.0")
    project.run_forge("configure", "--preset", "wheel")
    return project


def increment_counters(project, *operators):
    """Return, for each counter, the results of `operators` in turn."""
    calls = f"[[torch.call(name, index) for name in {operators}] for index in range({len(COUNTERS)})]"
    return project.evaluate_with_torch(calls)


def edit_source(project, path):
    project.replace_text(path, "call_count = 1000", "call_count = 2000")


def test_variables_have_one_instance(mini):
    edit_source(mini, SECOND)
    expected = [[count + 1, count + 2, count + 3] for count in INITIAL_COUNTS]
    assert increment_counters(mini, "first", "second", "first") == expected
    assert mini.get_overlaid_sources() == {SECOND: "edited"}
    # A 32-bit reference would fail when the wheel is mapped more than 2 GiB away.
    fixups = (mini.root / "build/wheel/overlay/patches.c").read_text()
    assert set(re.findall(r'FORGE_ADD_OFFSET, "libforge_overlay.so", \w+, (\d), "libtorch_cpu.so"', fixups)) == {"8"}


def test_each_thread_has_its_own_thread_local_variables(mini):
    edit_source(mini, SECOND)
    index = list(COUNTERS).index("tls")
    calls = f"[torch.call(*call) for call in [('second', {index}), ('first', {index}), ('first', -1), ('second', -1)]]"
    executor = "__import__('concurrent.futures').futures.ThreadPoolExecutor()"
    results = mini.evaluate_with_torch(f"[{calls}, {executor}.submit(lambda: {calls}).result()]")
    assert results == [[61, 62, 1002, 2002]] * 2


def test_hidden_variables_stay_separate_for_each_library(mini):
    edit_source(mini, SECOND)
    edit_source(mini, BINDING)
    expected = [
        [count + 1, count + 2, count + (3 if "exported" in name else 1)]
        for name, count in zip(COUNTERS, INITIAL_COUNTS, strict=True)
    ]
    assert increment_counters(mini, "first", "second", "binding") == expected


def test_edited_initializers_and_types_take_effect(mini):
    text = SOURCES[STATE]
    for count in INITIAL_COUNTS:
        text = text.replace(f"{count};", f"{count}0;").replace(f"({count})", f"({count}0)")
    # One variable grows, and one changes from constant to dynamic initialization.
    text = text.replace("long count = 100; return count;", "long count[64] = {}; return count[63] += !count[63] * 100;")
    text = text.replace("count = 400;", "count = get_seed(400);")
    write_file(mini.root / STATE, text)
    expected = [[10 * count + 1, 10 * count + 2] for count in INITIAL_COUNTS]
    assert increment_counters(mini, "first", "second") == expected


def test_source_of_two_libraries_is_replaced_in_each(mini):
    mini.replace_text(DUPLICATE, "100 *", "1000 *")
    assert mini.call_operators("cpu_id", "python_id", "python_id") == [1001, 2001, 2002]


def test_only_the_new_constructor_and_destructor_functions_run(mini):
    path = f"{NATIVE}/sparse/Context.cpp"
    write_file(mini.root / path, re.sub(r".*start_removed.*", "", SOURCES[path]).replace('"old "', '"new "'))
    output = mini.run_forge("run", "env", "LOG_LOADER_CALLS=1", "python", "-c", "import torch").stdout
    names = ["start_exported", "start_hidden", "start_static", "stop_exported", "stop_static"]
    assert sorted(output.splitlines()) == [f"new {name}" for name in names]


@pytest.mark.parametrize("visibility", ["default", "hidden"])
def test_new_code_reaches_hidden_c_symbols_of_wheel(mini, visibility):
    user = f"""#pragma GCC visibility push({visibility})
extern "C" {{ extern long _private_count; long _private_next(); long __itt_id(); }}
#pragma GCC visibility pop
static long (*volatile get_id)() = __itt_id;
static c10::Register user("user", [](long) {{ _private_count += 100; return _private_next() * 10 + get_id(); }});
"""
    write_file(mini.root / SECOND, SOURCES[SECOND] + user)
    assert mini.call_operators("private_next", "user", "private_next") == [6, 1079, 108]


def build_extension(project, directory, expression):
    """Compile against the headers of the torch that `forge run` imports."""
    package = project.evaluate_with_torch("torch.__path__[0]")
    source = write_file(directory / "extension.cpp", EXTENSION)
    library = directory / f"extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    arguments = [f"-DEXPRESSION={expression}", f"-I{package}/include", source, f"-L{package}/lib", "-ltorch_cpu"]
    run_command("c++", "-shared", "-fPIC", "-O2", "-s", *arguments, "-o", library)
    return library


def load_extensions(project, *libraries, **variables):
    """Return the result of each library's function, or the error from loading it."""
    code = """import ctypes, sys, torch
for path in sys.argv[1:]:
    try:
        print(ctypes.CDLL(path).get_result())
    except OSError as error:
        print(error)
"""
    return project.run_forge("run", "python", "-c", code, *map(str, libraries), **variables).stdout.splitlines()


def is_refusal(message, library):
    return str(library) in message and OPTIONS in message and "Rebuild" in message


def read_extension_check(project):
    return json.loads((project.root / "build/wheel/overlay/manifest.json").read_text())["extension_check"]


def test_extension_is_refused_for_another_layout(mini, tmp_path):
    stock = build_extension(mini, tmp_path / "stock", "get_context().device")
    unaffected = build_extension(mini, tmp_path / "unaffected", "get_version(0)")
    # No symbol of this extension mentions the class.
    inlined = build_extension(mini, tmp_path / "inlined", "get_version(0) + sizeof(Options)")
    wrapper = tmp_path / "wrapper.so"
    run_command("c++", "-shared", "-Wl,--no-as-needed", stock, "-o", wrapper)
    assert read_extension_check(mini) == []

    mini.replace_text(OPTIONS, "return 2 * thread_count; }", "return 3 * thread_count; }\n  void reset();")
    mini.replace_text(OPTIONS, "long offset", "long increment")
    assert load_extensions(mini, stock) == ["7"]
    assert read_extension_check(mini) == []

    mini.replace_text(OPTIONS, "struct Options {", "struct Options { long seed = 99;")
    rebuilt = build_extension(mini, tmp_path / "rebuilt", "get_context().device")
    trusted = {"FORGE_TRUSTED_EXTENSIONS": f"{unaffected.parent}:{stock}"}
    direct, indirect, unseen, *results = load_extensions(mini, stock, wrapper, inlined, unaffected, rebuilt, **trusted)
    assert is_refusal(unseen, inlined)
    assert is_refusal(direct, stock)
    assert is_refusal(indirect, stock)
    assert results == ["216", "7"]
    code = f"import sys, torch; sys.path.append({str(stock.parent)!r}); import extension"
    assert is_refusal(mini.run_with_import_hook(code).stderr.partition("ImportError")[2], stock)

    mini.replace_text(OPTIONS, "long seed", "long seed, salt")
    assert is_refusal(*load_extensions(mini, rebuilt), rebuilt)

    mini.run_git("checkout", OPTIONS)
    result, message = load_extensions(mini, stock, rebuilt)
    assert result == "7"
    assert is_refusal(message, rebuilt)

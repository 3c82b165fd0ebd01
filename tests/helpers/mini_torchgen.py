"""A generator with the classes and decorators of torchgen that the overlay memoizes. It prints each operator's name."""

SCHEMAS = "aten/src/ATen/native/native_functions.yaml"
_MODEL = """from dataclasses import dataclass

@dataclass(frozen=True)
class Location:
    line: int

@dataclass(frozen=True)
class NativeFunction:
    name: str
    body: str
    tags: set
    loc: Location

@dataclass(frozen=True)
class BackendIndex:
    key: str
    index: dict
"""
_CONTEXT = """import functools

def with_native_function(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))
"""
_UTILS = """import pathlib

class FileManager:
    def __init__(self, install_dir, template_dir):
        self.install_dir, self.template_dir, self.dry_run = install_dir, template_dir, False

    def write_with_template(self, filename, template_fn, env_callable):
        if not self.dry_run:
            template = pathlib.Path(self.template_dir, template_fn).read_text()
            pathlib.Path(self.install_dir, filename).write_text(template.format(**env_callable()))

    def write_sharded(self, filename, items, *, env_callable):
        lines = [env_callable(item) for item in items]
        for suffix, shard in (("Everything", lines), ("_0", lines[:2]), ("_1", lines[2:])):
            self.write_with_template(f"{filename}{suffix}.cpp", "File.h", lambda: {"text": shard})
"""
_GENERATOR = """import os, sys
from torchgen.context import with_native_function
from torchgen.model import BackendIndex, Location, NativeFunction
from torchgen.utils import FileManager

@with_native_function
def declare(function):
    print("declare", function.name)
    return f"{function.name} {function.body} {sorted(function.tags)}"

@with_native_function
def describe_delegate(function, kernels):
    return kernels.index.get(function.body)

@with_native_function
def count_kernels(function, kernels):
    return len(kernels.index)

@with_native_function
def number_body(function, numbers):
    return numbers.setdefault(function.body, len(numbers))

def main():
    rows = [line.split() for line in open("aten/src/ATen/native/native_functions.yaml")]
    functions = [NativeFunction(row[0], row[1], set(row[3:]), Location(line)) for line, row in enumerate(rows)]
    kernels = BackendIndex("CPU", {row[0]: row[2] for row in rows if row[2] != "-"})
    manager = FileManager(sys.argv[1], "aten/src/ATen/templates")
    for function in functions:
        manager.write_with_template(f"{function.name}.h", "File.h", lambda: {"text": declare(function)})
    for describe in (describe_delegate, count_kernels):
        text = [describe(function, kernels) for function in functions]
        manager.write_with_template(f"{describe.__name__}.h", "File.h", lambda: {"text": text})

    def register(function):
        print("register", function.name)
        return [function.name, kernels.index.get(function.name)]

    manager.write_sharded("Register", functions, env_callable=register)
    total = len(functions)
    manager.write_sharded("Total", functions, env_callable=lambda function: total)
    os.mkdir(f"{sys.argv[1]}/templates")
    manager.write_with_template("templates/Made.h", "File.h", lambda: {"text": f"{len(functions)} {{text}}"})
    made_manager = FileManager(sys.argv[1], f"{sys.argv[1]}/templates")
    made_manager.write_with_template("MadeConstant.h", "Made.h", lambda: {"text": ""})
    made_manager.write_with_template("MadeKernels.h", "Made.h", lambda: {"text": sorted(kernels.index.values())})
    numbers = {}
    text = [number_body(function, numbers) for function in functions]
    manager.write_with_template("Numbers.h", "File.h", lambda: {"text": text})
    visited = []
    manager.write_sharded("Visit", functions, env_callable=lambda function: visited.append(function.name))
    manager.write_with_template("Visited.h", "File.h", lambda: {"text": visited})

main()
"""
FILES = {
    "torchgen/__init__.py": "",
    "torchgen/model.py": _MODEL,
    "torchgen/context.py": _CONTEXT,
    "torchgen/utils.py": _UTILS,
    "torchgen/gen.py": _GENERATOR,
    "aten/src/ATen/templates/File.h": "// {text}\n",
    # The columns are the name, the body, the kernel and the tags.
    SCHEMAS: "abs x abs_cpu core pointwise unary\nneg abs - core\nsin x sin_cpu\ncos sin cos_cpu\n",
}

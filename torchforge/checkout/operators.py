"""Maps operators to the source files that implement them.

It follows the registrations: `native_functions.yaml` to the C++ functions, those to the dispatch stubs, and the stubs
to their kernels. A function that is local to its file is never the registered one, whatever its name.
"""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.common.files import read_text_if_readable

NATIVE_DIRECTORY = "aten/src/ATen/native"
_YAML_ENTRY = re.compile(r"^- func: (\w+)(.*(?:\n[ \t].*)*)", re.M)
_YAML_DISPATCH_TARGET = re.compile(r"^    [A-Z][\w, ]*: ([\w:]+)", re.M)
_STUB_REGISTRATION = re.compile(r"REGISTER_\w*DISPATCH\w*\(\s*(\w+)(?:,\s*&?(\w+))?")
_ATEN_LIBRARY_BLOCK = re.compile(r"TORCH_LIBRARY_IMPL\(aten,.*?\n}", re.S)
_LIBRARY_REGISTRATION = re.compile(r'\.impl\(\s*(?:\w+\()?"(?:aten::)?(\w+)')
_LOCAL_SPECIFIER = re.compile(r"\b(?:static|template|__global__|__device__)\b")
_CALL = re.compile(r"\b(\w+)\(")
# A function of a .cu file that more operators call is a utility, and not the kernel of any of them.
_MAX_OPERATORS_PER_LAUNCHER = 8
_MAX_SPECIFIER_LENGTH = 400
# These macros register the stub `<operator>_stub`.
_KERNEL_MACRO = re.compile(r"^(?:STATIC_)?IMPLEMENT_\w*KERNEL\w*\((?:[A-Z_]+, *)?(\w+)", re.M)
# In PyTorch's style, a function definition starts in the first column, and its closing brace is there too.
_FUNCTION_HEAD = re.compile(r"\n(?:TORCH_IMPL_FUNC\((\w+)\)|(?:\w[\w:<>,&* ]*[ &*])?(\w+)\()")
_KERNEL_FILE_NAME = re.compile(r"([A-Z][a-z0-9]+)Kernel\.cu$")
_NAMESPACE_PREFIX = re.compile(r"^(?:\w+\.)*aten[.:]+|^(?:torch|F|nn)\.(?:\w+\.)*")


class OperatorIndex:
    """An index of the C++ and CUDA sources under `NATIVE_DIRECTORY` in the checkout `root`."""

    def __init__(self, root: Path) -> None:
        self._functions_by_operator = _read_operator_functions(root)
        self._files_by_function: dict[str, set[Path]] = defaultdict(set)
        self._callees_by_function: dict[str, set[str]] = defaultdict(set)
        self._files_by_stub: dict[str, set[Path]] = defaultdict(set)
        self._kernel_files_by_operator: dict[str, set[Path]] = defaultdict(set)
        self._files_by_launcher: dict[str, set[Path]] = defaultdict(set)
        """The exported functions of .cu files, through which host code in another file starts a kernel."""
        operator_functions = set().union(*self._functions_by_operator.values())
        for directory, _, file_names in os.walk(root / NATIVE_DIRECTORY):
            for file_name in file_names:
                if file_name.endswith((".cpp", ".cu")):
                    file = Path(directory, file_name)
                    source = read_text_if_readable(file)
                    stubs_by_kernel = self._index_kernels(file, source)
                    self._index_definitions(file, source, operator_functions, stubs_by_kernel)
        caller_counts = Counter(callee for name in self._functions_by_operator for callee in self._find_callees(name))
        for launcher, caller_count in caller_counts.items():
            if caller_count > _MAX_OPERATORS_PER_LAUNCHER:
                self._files_by_launcher.pop(launcher, None)

    def find_sources(self, operator: str) -> list[Path]:
        """Return the files that define `operator`, and the kernels of the stubs that those definitions call.

        `operator` may have a namespace and an overload name, as in `torch.ops.aten.add.Tensor`.
        """
        name = _remove_in_place_suffix(_NAMESPACE_PREFIX.sub("", operator).partition(".")[0])
        if name not in self._functions_by_operator:
            raise ForgeError(
                "unknown-operator",
                f"native_functions.yaml has no operator '{operator}'.",
                fix=suggest_closest(name, self._functions_by_operator)
                + "Specify an operator name from that file, or the path of a source file.",
            )
        return sorted(self._collect_files(name))

    def group_by_source(self) -> dict[Path, list[str]]:
        """Return the operators that each source file implements."""
        operators_by_file = defaultdict(list)
        for operator in self._functions_by_operator:
            for file in self._collect_files(operator):
                operators_by_file[file].append(operator)
        return dict(operators_by_file)

    def _collect_files(self, operator: str) -> set[Path]:
        files = set(self._kernel_files_by_operator.get(operator, ()))
        for function in self._get_functions(operator):
            files.update(self._files_by_function.get(function, ()))
        for callee in self._find_callees(operator):
            files.update(self._files_by_stub.get(callee, ()), self._files_by_launcher.get(callee, ()))
        return files

    def _get_functions(self, operator: str) -> set[str]:
        # A public operator often only forwards to a private one of the same name: softmax to _softmax.
        return self._functions_by_operator[operator] | self._functions_by_operator.get(f"_{operator}", set())

    def _find_callees(self, operator: str) -> set[str]:
        """Return the functions and stubs that the definitions of `operator` call, and those that the stubs call."""
        callees = {f"{operator}_stub"}
        for function in self._get_functions(operator):
            callees.update(self._callees_by_function.get(function, ()))
        for stub in callees & self._files_by_stub.keys():
            callees.update(self._callees_by_function.get(stub, set()) & self._files_by_launcher.keys())
        return callees

    def _index_kernels(self, file: Path, source: str) -> dict[str, str]:
        """Record the registrations in `source`, and return the stub of each kernel function."""
        stubs_by_kernel = {}
        for stub, kernel in _STUB_REGISTRATION.findall(source):
            self._files_by_stub[stub].add(file)
            stubs_by_kernel[kernel] = stub
        if "IMPLEMENT_" in source:
            for operator in _KERNEL_MACRO.findall(source):
                self._files_by_stub[f"{operator}_stub"].add(file)
        for block in _ATEN_LIBRARY_BLOCK.findall(source):
            for operator in _LIBRARY_REGISTRATION.findall(block):
                self._kernel_files_by_operator[_remove_in_place_suffix(operator)].add(file)
        match = _KERNEL_FILE_NAME.search(file.name)
        if match:
            self._kernel_files_by_operator[match[1].lower()].add(file)
        return stubs_by_kernel

    def _index_definitions(
        self, file: Path, source: str, operator_functions: set[str], stubs_by_kernel: dict[str, str]
    ) -> None:
        """Record the registered functions and the launchers that `source` defines, and what the former call."""
        for match in _FUNCTION_HEAD.finditer(source):
            function = match[1] or match[2]
            if function not in operator_functions and function not in stubs_by_kernel and file.suffix != ".cu":
                continue
            body_start = source.find("{", match.end())
            is_declaration = body_start < 0 or ";" in source[match.end() : body_start]
            if is_declaration:
                continue
            body = source[body_start : source.find("\n}", body_start)]
            if function in stubs_by_kernel:
                self._callees_by_function[stubs_by_kernel[function]].update(_CALL.findall(body))
            if _has_local_linkage(source, match):
                continue
            if function in operator_functions:
                self._files_by_function[function].add(file)
                self._callees_by_function[function].update(_CALL.findall(body))
            elif function not in stubs_by_kernel:
                self._files_by_launcher[function].add(file)


def _has_local_linkage(source: str, head: re.Match[str]) -> bool:
    """Return whether the function whose `head` matched in `source` is static, a template or a device function."""
    # The specifiers may be on earlier lines, up to the previous declaration, comment or blank line.
    preceding_lines = source[max(head.start() - _MAX_SPECIFIER_LENGTH, 0) : head.start()].split("\n")
    specifiers = [head[0]]
    for line in reversed(preceding_lines):
        if not line or line.endswith((";", "}", "{", "*/")) or "//" in line:
            break
        specifiers.append(line)
    return bool(_LOCAL_SPECIFIER.search(" ".join(specifiers)))


def _read_operator_functions(root: Path) -> dict[str, set[str]]:
    """Return the names of the C++ functions that each operator in `native_functions.yaml` dispatches to."""
    functions_by_operator: dict[str, set[str]] = {}
    for name, body in _YAML_ENTRY.findall(read_text_if_readable(root / NATIVE_DIRECTORY / "native_functions.yaml")):
        dispatch_targets = {target.rpartition(":")[2] for target in _YAML_DISPATCH_TARGET.findall(body)}
        functions_by_operator.setdefault(_remove_in_place_suffix(name), set()).update(dispatch_targets or {name})
    return functions_by_operator


def _remove_in_place_suffix(operator: str) -> str:
    """Return `add` for the in-place operator `add_`. A name such as `__and__` is unchanged."""
    if operator.endswith("__"):
        return operator
    return operator.removesuffix("_")

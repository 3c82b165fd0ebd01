"""Detects CUDA operators that `torch/_native` overrides from Python, so that an edited kernel may never run."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchforge.checkout.operators import NATIVE_DIRECTORY
from torchforge.common.errors import Finding
from torchforge.common.files import glob_sorted, read_text_if_readable

_REGISTRATION_FUNCTION = "register_op_override"
_DISABLING_VARIABLE = "TORCH_DISABLE_NATIVE_JIT"
# A build that compiles more CUDA sources than this is a first build or follows a header change, not a kernel edit.
_MAX_EDITED_FILES = 20
_CUDA_SOURCE_OR_OBJECT = re.compile(r"(?:^|/)(native/cuda/[^/]+\.(?:cu|cpp))(?:\.o)?$")
_CPP_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")


def find_overridden_operators(root: Path, package: str) -> dict[str, Path]:
    """Return, by operator name, the Python module that overrides the operator."""
    modules = glob_sorted(root / package / "_native/ops", "**/*.py")
    if not modules:
        return {}
    declarations = read_text_if_readable(root / NATIVE_DIRECTORY / "native_functions.yaml")
    declared_operators = set(re.findall(r"^- func: (\w+)", declarations, re.M))
    modules_by_operator = {}
    for module in modules:
        for literal in _find_registration_literals(read_text_if_readable(module)):
            operator = literal.partition(".")[0]
            if operator in declared_operators:
                modules_by_operator[operator.removesuffix("_")] = module
    return modules_by_operator


def check_operator_overrides(root: Path, package: str, compiled_files: Iterable[str | Path]) -> list[Finding]:
    """Return a warning if one of `compiled_files` mentions an overridden operator.

    `compiled_files` are sources or object files, under any directory that mirrors the layout of the checkout.
    """
    sources = _select_cuda_sources(compiled_files)
    if not 0 < len(sources) <= _MAX_EDITED_FILES or os.environ.get(_DISABLING_VARIABLE) == "1":
        return []
    modules_by_operator = find_overridden_operators(root, package)
    if not modules_by_operator:
        return []
    evidence_lines = []
    for source in sources:
        code = _CPP_COMMENT.sub("", read_text_if_readable(root / source))
        for operator, module in sorted(modules_by_operator.items()):
            if re.search(rf"(?<![A-Za-z0-9]){operator.strip('_')}(?![A-Za-z0-9])", code):
                evidence_lines.append(f"{source.name}: {operator}, by {module.relative_to(root)}")
    if not evidence_lines:
        return []
    return [
        Finding(
            "operator-overridden",
            "warning",
            "Python code can override an operator of a file that was just compiled, so that kernel may not run.",
            evidence="\n".join(evidence_lines),
            fix=f"To disable the overrides, set {_DISABLING_VARIABLE}=1.",
        )
    ]


def _select_cuda_sources(compiled_files: Iterable[str | Path]) -> list[Path]:
    """Return the sources in `native/cuda` that `compiled_files` refer to, relative to the checkout."""
    sources = set()
    for file in compiled_files:
        match = _CUDA_SOURCE_OR_OBJECT.search(str(file))
        if match:
            sources.add(Path(NATIVE_DIRECTORY).parent / match[1])
    return sorted(sources)


def _find_registration_literals(source: str) -> Iterator[str]:
    """Yield the string literals of each top-level statement in the Python `source` that registers an override.

    The operator's name is one of them, though not always a direct argument of the call.
    """
    if _REGISTRATION_FUNCTION not in source:
        return
    try:
        statements = ast.parse(source).body
    except SyntaxError, ValueError:
        return
    for statement in statements:
        nodes = list(ast.walk(statement))
        if any(map(_is_registration_call, nodes)):
            yield from (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _is_registration_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_REGISTRATION_FUNCTION)

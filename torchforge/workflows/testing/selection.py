"""Select the test files that can match a `-k` expression, from the test names in their source text."""

import re
from typing import NamedTuple

from torchforge.workflows.testing.expression import Conjunction, Disjunction, Expression, Identifier, Negation
from torchforge.workflows.testing.operators import DERIVATIVE_TESTS, OperatorTests
from torchforge.workflows.testing.suite import SuiteIndex, is_top_level_test

_DEVICE_PATTERN = "cpu|cuda|meta"
_DEVICE_OR_DTYPE = re.compile(rf"_?({_DEVICE_PATTERN}|bool|half|bfloat16|(u?int|float|complex)[0-9]+)_?")
# The suffixes that PyTorch's harness appends to a generated name, and the markers that -k also matches.
_GENERATED_SUFFIXES = (
    *("cpu", "cuda", "meta", "mps", "xpu", "hpu", "lazy", "xla", "privateuse1"),
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "quint8", "qint8", "qint32"),
    *("bfloat16", "float16", "float32", "float64", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("complex32", "complex64", "complex128", "serial", "pytestmark"),
)
_MIN_TEMPLATE_NAME_LENGTH = 4


class FileSelection(NamedTuple):
    files: list[str]
    other_matches: list[str]
    """The files that were not selected, but may have matching tests too."""


class FileSelector:
    def __init__(self, suite: SuiteIndex, operator_tests: OperatorTests) -> None:
        self._suite = suite
        self._operator_tests = operator_tests

    def select_files(self, expression: Expression, *, all_matches: bool = False) -> FileSelection:
        """Select the files that best match `expression`, or with `all_matches` every file that may match it."""
        matching_files = self._match_expression(expression, best_only=False)
        if matching_files is None:
            matching_files = {path for path in self._suite.files if all_matches or is_top_level_test(path)}
        selected_files = matching_files
        if not all_matches:
            selected_files = self._match_expression(expression, best_only=True) or matching_files
        return FileSelection(sorted(selected_files), sorted(matching_files - selected_files))

    def find_core_files(self, operator: str) -> set[str]:
        """Return the files that test `operator` in eager mode, excluding compilers, quantization and mobile builds."""
        naming_files = map(self._suite.get_entry_point, self._operator_tests.find_files_naming(operator))
        return {*self._operator_tests.find_generating_files(operator), *filter(self._is_core_file, naming_files)}

    def get_required_operators(self, expression: Expression) -> list[str]:
        """Return operators such that the name of each test that matches `expression` contains one of them.

        The result is empty if there is no such set.
        """
        match expression:
            case Identifier(text):
                if self._operator_tests.is_operator(text) and can_filter_generation(text):
                    return [text]
                return []
            case Disjunction(operands):
                alternatives = [self.get_required_operators(operand) for operand in operands]
                if all(alternatives):
                    return [operator for operators in alternatives for operator in operators]
                return []
            case Conjunction(operands):
                # The requirement of any one operand is sufficient.
                return next(filter(None, map(self.get_required_operators, operands)), [])
            case Negation():
                return []

    def _is_core_file(self, path: str) -> bool:
        if not is_top_level_test(path) and not path.startswith("test/nn/"):
            return False
        # The files of other teams have only `oncall:` labels.
        owners = self._suite.files[path].owners
        return not owners or "module:" in owners

    def _match_expression(self, expression: Expression, *, best_only: bool) -> set[str] | None:
        """Return the files that may match `expression`, or None if it excludes no file."""
        match expression:
            case Identifier(text):
                return self._match_identifier(text, best_only=best_only)
            case Disjunction(operands):
                union: set[str] = set()
                for operand in operands:
                    files = self._match_expression(operand, best_only=best_only)
                    if files is None:
                        return None
                    union |= files
                return union
            case Conjunction(operands):
                return self._match_conjunction(operands, best_only=best_only)
            case Negation():
                return None

    def _match_conjunction(self, operands: tuple[Expression, ...], *, best_only: bool) -> set[str] | None:
        file_sets = []
        for operand in operands:
            if isinstance(operand, Identifier) and _is_device_or_dtype(operand.text):
                continue
            files = self._match_expression(operand, best_only=best_only)
            if files is not None:
                file_sets.append(files)
        if not file_sets:
            return None
        # An identifier that no file contains may still be a parameter in a generated name, so it excludes nothing.
        nonempty_sets = [files for files in file_sets if files]
        if not nonempty_sets:
            return set()
        return set.intersection(*nonempty_sets)

    def _match_identifier(self, identifier: str, *, best_only: bool) -> set[str] | None:
        """Return the files that may have a test matching `identifier`, or None if any file may.

        With `best_only`, return the first of these that applies: the file named after `identifier`, the core files of
        an operator, the matching top-level files, and all matching files.
        """
        identifier = identifier.partition("[")[0]
        generating_files = set(self._operator_tests.find_generating_files(identifier))
        same_name_file = f"test/test_{identifier.removeprefix('test_').removesuffix('.py')}.py"
        if best_only and same_name_file in self._suite.files:
            return {same_name_file} | generating_files.difference(DERIVATIVE_TESTS)
        if _is_device_or_dtype(identifier):
            return None
        if best_only and self._operator_tests.is_operator(identifier):
            return self.find_core_files(identifier).difference(DERIVATIVE_TESTS)
        files = self._search_test_names(identifier) | generating_files
        if best_only:
            return set(filter(is_top_level_test, files)) or files
        return files

    def _search_test_names(self, identifier: str) -> set[str]:
        """Return the files whose path or test names contain `identifier`, or that may generate it as a name."""
        template_patterns = _get_template_patterns(identifier)
        return {
            self._suite.get_entry_point(path)
            for path, file in self._suite.files.items()
            if identifier in path.partition("/")[2].lower()
            or identifier in file.test_names
            or any(pattern in f" {file.test_names} " for pattern in template_patterns)
        }


def can_filter_generation(substring: str) -> bool:
    """Return whether a name can be checked for `substring` before the harness appends the device and the dtype."""
    return not any(substring in f"_{suffix}_" for suffix in _GENERATED_SUFFIXES)


def _is_device_or_dtype(identifier: str) -> bool:
    """Return whether the harness may append `identifier` to the names in any file."""
    return bool(_DEVICE_OR_DTYPE.fullmatch(identifier))


def _get_template_patterns(identifier: str) -> list[str]:
    """Return the names that `identifier` may be generated from, delimited for a search in space-separated names.

    A generated name is a template's name plus a suffix, such as `test_lerp_cpu_float32` or `TestTorchDeviceTypeCPU`.
    """
    device_offsets = [match.start() for match in re.finditer(rf"_?(?:{_DEVICE_PATTERN})", identifier)]
    offsets = [offset for offset in device_offsets if offset >= _MIN_TEMPLATE_NAME_LENGTH]
    if identifier.startswith("test_"):
        offsets += [match.start() for match in re.finditer("_", identifier) if match.start() > len("test_")]
    if identifier.startswith("test"):
        return [f" {identifier[:offset]} " for offset in offsets]
    # The identifier may start in the middle of a name.
    return [f"{identifier[:offset]} " for offset in offsets]

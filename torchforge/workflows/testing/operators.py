"""Map sources to the operators that they implement, and operators to the files that test them."""

import os
import re
from collections.abc import Collection, Iterable
from functools import cached_property

from torchforge.checkout.operators import NATIVE_DIRECTORY, OperatorIndex
from torchforge.common.files import glob_sorted, read_text_if_readable
from torchforge.runtime.files import get_file_signature
from torchforge.tools import git
from torchforge.workflows.testing.index_cache import load_index, save_index
from torchforge.workflows.testing.suite import SuiteIndex

DERIVATIVE_TESTS = ("test/test_ops_gradients.py", "test/test_ops_fwd_gradients.py")
"""These files test every operator in the OpInfo database, and take longer than all its other tests."""
_ALL_OPERATOR_TESTS = ("test/test_ops.py", *DERIVATIVE_TESTS)

_OPINFO_FILE_PATTERNS = (
    "*/testing/_internal/common_methods_invocations.py",
    "*/testing/_internal/opinfo/definitions/*.py",
)
_OPINFO_ENTRY = re.compile(r"""\b(?P<class_prefix>\w*)Info\(\s*['"](?P<name>[\w.]+)['"]""")
_GENERIC_FAMILY = "op"
_OPERATOR_DECLARATION_FILES = ("native_functions.yaml", "derivatives.yaml")


class OperatorTests:
    def __init__(self, suite: SuiteIndex) -> None:
        self.suite = suite
        self._root = suite.root
        self._test_files_by_operator: dict[str, list[str]] = {}

    def is_operator(self, name: str) -> bool:
        """Return whether the OpInfo database has an entry for `name`."""
        return bool(self._get_families(name))

    def find_in_symbol(self, symbol: str) -> list[str]:
        """Return the operator with the longest name among the components of `symbol`: `softmax` for `softmax_jvp`."""
        components = symbol.lower().strip("_").split("_")
        for length in range(len(components), 0, -1):
            names = ["_".join(components[start : start + length]) for start in range(len(components) - length + 1)]
            operators = list(filter(self.is_operator, names))
            if operators:
                return operators[:1]
        return []

    def find_generating_files(self, operator: str) -> list[str]:
        """Return the test files that generate tests from the OpInfo entry of `operator`.

        An entry of a subclass is also used by the file of its family: BinaryUfuncInfo by `test_binary_ufuncs.py`.
        """
        families = self._get_families(operator)
        if not families:
            return []
        family_prefixes = tuple(f"test/test_{family}" for family in families if family != _GENERIC_FAMILY)
        return [
            path
            for path, file in self.suite.files.items()
            if path in _ALL_OPERATOR_TESTS or (file.has_operator_tests and path.startswith(family_prefixes))
        ]

    def find_files_naming(self, operator: str) -> list[str]:
        """Return the test files with a test named after `operator`. `add` matches `test_add_out`, not `test_addmm`."""
        name = operator.strip("_").lower()
        return [
            path
            for path, file in self.suite.files.items()
            if f"_{name}_" in file.test_names or f"_{name} " in f"{file.test_names} "
        ]

    def group_by_test_file(self, operators: Collection[str]) -> dict[str, list[str]]:
        """Return, for each test file, those of `operators` that it tests."""
        operators_by_file: dict[str, list[str]] = {}
        for operator in operators:
            if operator not in self._test_files_by_operator:
                paths = [*self.find_generating_files(operator), *self.find_files_naming(operator)]
                self._test_files_by_operator[operator] = list(dict.fromkeys(paths))
            for path in self._test_files_by_operator[operator]:
                operators_by_file.setdefault(path, []).append(operator)
        return operators_by_file

    def find_implemented_operators(self, path: str, changed_definitions: Iterable[str] = ()) -> list[str]:
        """Return the operators that the file `path` implements or declares.

        If each of `changed_definitions` is named after some of those operators, return only these.
        """
        definitions = [definition.lower().strip("_") for definition in changed_definitions]
        if path.endswith(_OPERATOR_DECLARATION_FILES):
            return sorted(set(definitions) - {""})
        if not path.startswith(f"{NATIVE_DIRECTORY}/"):
            return []
        file_operators: set[str] = set()
        for source in self._find_implementing_sources(path):
            file_operators.update(self._operators_by_source.get(source, ()))
        changed_operators: set[str] = set()
        for definition in definitions:
            matches = {operator for operator in file_operators if f"_{operator.strip('_')}_" in f"_{definition}_"}
            if not matches:
                # This definition may be a helper that any operator in the file uses.
                return sorted(file_operators)
            changed_operators |= matches
        return sorted(changed_operators or file_operators)

    def _find_implementing_sources(self, path: str) -> list[str]:
        """Return `path` if it is a source. For a header such as Lerp.h, return Lerp.cpp, cpu/LerpKernel.cpp etc."""
        if path.endswith((".cpp", ".cu")):
            return [path]
        directory, name = os.path.split(path)
        stem = name.partition(".")[0]
        return [
            source
            for source in self._operators_by_source
            if source.startswith(directory) and os.path.basename(source).startswith(stem)
        ]

    def _get_families(self, operator: str) -> set[str]:
        return self._families_by_operator.get(operator) or self._families_by_operator.get(operator.strip("_"), set())

    @cached_property
    def _families_by_operator(self) -> dict[str, set[str]]:
        """The families of each operator's OpInfo entries. `linalg.det` is indexed as `linalg_det` and as `det`."""
        files = [file for pattern in _OPINFO_FILE_PATTERNS for file in glob_sorted(self._root, pattern)]
        cache_key = " ".join(map(get_file_signature, files))
        cached_index = load_index(self._root, "families", cache_key)
        if cached_index is not None:
            return cached_index
        families_by_operator: dict[str, set[str]] = {}
        for file in files:
            for entry in _OPINFO_ENTRY.finditer(read_text_if_readable(file)):
                family = _get_family(entry["class_prefix"])
                name = entry["name"].lower()
                if family == "foreach":
                    name = f"foreach_{name}"
                for spelling in (name.replace(".", "_"), name.rpartition(".")[2]):
                    families_by_operator.setdefault(spelling, set()).add(family)
        save_index(self._root, "families", families_by_operator, cache_key)
        return families_by_operator

    @cached_property
    def _operators_by_source(self) -> dict[str, list[str]]:
        """The operators of each source. It is recomputed if native_functions.yaml or the committed sources change."""
        root = self._root
        declarations_signature = get_file_signature(root / NATIVE_DIRECTORY / "native_functions.yaml")
        # This prints nothing outside a git checkout, or if HEAD has no such directory.
        tree_hash = git.run_command(
            root, "rev-parse", "--verify", "--quiet", f"HEAD:./{NATIVE_DIRECTORY}"
        ).stdout.strip()
        cache_key = f"{declarations_signature} {tree_hash}"
        index = load_index(root, "operators", cache_key)
        if index is None:
            index = {
                str(file.relative_to(root)): names for file, names in OperatorIndex(root).group_by_source().items()
            }
            save_index(root, "operators", index, cache_key)
        return index


def _get_family(class_prefix: str) -> str:
    """Return the family of an OpInfo class whose name is `class_prefix` + `Info`: `binary` for `BinaryUfunc`."""
    if "Ref" in class_prefix:
        return _GENERIC_FAMILY
    first_component = re.sub("(?<=.)[A-Z].*", "", class_prefix)
    return first_component.lower() or _GENERIC_FAMILY

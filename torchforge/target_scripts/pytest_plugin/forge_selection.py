"""Maps the tests that PyTorch's harness generates back to the selected functions in the source."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_TEST_DEFINITION = re.compile(r"\n[ \t]*(?:(?:async )?def (test\w*)|(test\w*) = )")
_TEST_ATTRIBUTE = re.compile(r"\.(test_\w+)")


class SourceTest(NamedTuple):
    test_id: str
    """`FILE::CLASS::function`."""
    position: int
    variants: Sequence[str]

    def has_variant(self, suffix: str) -> bool:
        return not self.variants or any(variant in f"_{suffix.lower()}_" for variant in self.variants)


class FunctionSelection:
    def __init__(self, tests: Iterable[tuple[str, str, Sequence[str]]]) -> None:
        """Index `tests`, each of which is a path, a name such as `CLASS::function`, and substrings of variants."""
        self._tests_by_function: dict[str, dict[str, SourceTest]] = {}
        self._defined_names: set[str] = set()
        self._referenced_names: set[str] = set()
        paths = set()
        for position, (path, name, variants) in enumerate(tests):
            class_name, function_name = ["", *name.split("::")][-2:]
            test = SourceTest(f"{path}::{name}", position, variants)
            self._tests_by_function.setdefault(function_name, {})[class_name] = test
            paths.add(path)
        for path in paths:
            with open(path, encoding="utf-8", errors="replace") as file:
                text = "\n" + file.read()
            self._defined_names.update(function or variable for function, variable in _TEST_DEFINITION.findall(text))
            for attribute in _TEST_ATTRIBUTE.findall(text):
                self._referenced_names.add(self._find_defined_name(attribute))
        self._referenced_names.discard("")

    def find_test_for_item(self, item: Any) -> SourceTest | None:
        """Return the selected function that the pytest item `item` was generated from, or None."""
        name = getattr(item, "originalname", item.name)
        function = getattr(getattr(item.parent, "obj", None), name, None)
        test = self._find_test(name, function)
        if test and test.has_variant(name[len(test.test_id.rpartition("::")[2]) :]):
            return test
        return None

    def needs_variant(self, name: str, function: Any, suffix: str | None) -> bool:
        """Return whether the harness must generate `name` with `suffix`, or any variant if `suffix` is None."""
        if self._find_defined_name(name) in self._referenced_names:
            # The file calls or decorates this test by name, so it has to exist even if it does not run.
            return True
        test = self._find_test(name, function)
        return test is not None and (suffix is None or test.has_variant(suffix))

    def _find_test(self, name: str, function: Any) -> SourceTest | None:
        # The harness copies tests with `functools.wraps`, which preserves the qualified name of the source function.
        class_name, function_name = ["", *getattr(function, "__qualname__", "").split(".")][-2:]
        if class_name != "<locals>" and function_name in _iter_prefixes(name):
            return self._tests_by_function.get(function_name, {}).get(class_name)
        # A decorator has replaced the function, so only its name identifies it.
        return next(iter(self._tests_by_function.get(self._find_defined_name(name), {}).values()), None)

    def _find_defined_name(self, generated_name: str) -> str:
        """Return the longest function name in the source that `generated_name` starts with, or ""."""
        return next((prefix for prefix in _iter_prefixes(generated_name) if prefix in self._defined_names), "")


def _iter_prefixes(name: str) -> Iterator[str]:
    """Yield `test_a_b`, `test_a` and `test` for `test_a_b`."""
    while name:
        yield name
        name = name.rpartition("_")[0]

"""The registry of finding kinds against the kinds that the source code and the data files use."""

import ast
import fnmatch
import re
import sys
import textwrap

import pytest
from support import REPOSITORY, run_command

from torchforge.common.finding_kinds import load_finding_kinds
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.diagnose.catalog import load_finding_templates
from torchforge.diagnose.explain.rules import load_rules
from torchforge.settings.unused import UNSKIPPABLE_KINDS

DECLARED_KINDS = load_finding_kinds(libraries=LIBRARY_SPECS)
FINDING_CONSTRUCTORS = {"Finding", "ForgeError", "UsageError"}
FINDING_KIND_ATTRIBUTE = re.compile(r"(finding|error)\w*(\[0\])?\.kind$")


def get_callee_name(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def get_kind_argument(call):
    keyword_values = [keyword.value for keyword in call.keywords if keyword.arg == "kind"]
    return next(iter([*keyword_values, *call.args]), None)


class KindScanner:
    """Finds the kinds in Python sources. A field of an f-string becomes `*`, as in `*-too-old`."""

    def __init__(self, sources):
        self.modules = [list(ast.walk(ast.parse(source))) for source in sources]
        self.constructors = set(FINDING_CONSTRUCTORS)
        for nodes in self.modules:
            self.constructors.update(node.name for node in nodes if self._is_error_subclass(node))

    def find_kinds(self):
        """Return the kinds that are passed to a constructor of findings or compared with a finding's kind."""
        kinds = set()
        for nodes in self.modules:
            constructors = self.constructors | {node.name for node in nodes if self._is_constructor_wrapper(node)}
            for node in nodes:
                if isinstance(node, ast.Call) and get_callee_name(node) in constructors:
                    kinds.update(self._evaluate_strings(get_kind_argument(node), nodes))
                elif isinstance(node, ast.Compare) and FINDING_KIND_ATTRIBUTE.search(ast.unparse(node.left)):
                    kinds.update(self._evaluate_strings(node.comparators[0], nodes))
        return kinds

    def _is_error_subclass(self, node):
        if not isinstance(node, ast.ClassDef):
            return False
        has_constructor = any(getattr(member, "name", None) == "__init__" for member in node.body)
        return not has_constructor and any(ast.unparse(base) in FINDING_CONSTRUCTORS for base in node.bases)

    def _is_constructor_wrapper(self, node):
        """Return whether `node` is a function that passes its first parameter to a constructor as the kind."""
        if not isinstance(node, ast.FunctionDef) or not node.args.args:
            return False
        calls = (call for call in ast.walk(node) if isinstance(call, ast.Call))
        kind_arguments = (get_kind_argument(call) for call in calls if get_callee_name(call) in self.constructors)
        return any(getattr(argument, "id", None) == node.args.args[0].arg for argument in kind_arguments)

    def _evaluate_strings(self, expression, module_nodes):
        """Return the string values that `expression` can have or contain, following assignments in its module."""
        match expression:
            case ast.Constant(str(value)):
                return [value]
            case ast.JoinedStr(parts):
                return ["".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)]
            case ast.IfExp(_, body, alternative):
                operands = [body, alternative]
            case ast.BinOp(left, ast.BitOr(), right):
                operands = [left, right]
            case ast.Tuple(elements) | ast.List(elements) | ast.Set(elements):
                operands = elements
            case ast.Call(ast.Name("frozenset"), arguments):
                operands = arguments
            case ast.Name(name):
                operands = list(self._find_assigned_values(name, module_nodes))
            case _:
                operands = []
        return [value for operand in operands for value in self._evaluate_strings(operand, module_nodes)]

    def _find_assigned_values(self, name, module_nodes):
        for node in module_nodes:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    assignments = zip(targets, values, strict=False)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                    assignments = [(target, value)]
                case _:
                    continue
            yield from (value for target, value in assignments if getattr(target, "id", None) == name)


@pytest.fixture(scope="module")
def source_kinds():
    return KindScanner(path.read_text() for path in (REPOSITORY / "torchforge").rglob("*.py")).find_kinds()


@pytest.fixture(scope="module")
def data_kinds():
    return {template.kind for template in load_finding_templates().values()} | {rule.kind for rule in load_rules()}


def test_scanner_finds_literal_indirect_and_formatted_kinds():
    source = """
        CONSTANT = "from-constant"
        class CustomError(ForgeError): ...
        def create_error(kind, cause):
            return Finding(kind, "error", cause)
        def check(name, finding):
            create_error("from-wrapper", "cause")
            Finding(kind=f"{name}-formatted")
            CustomError(CONSTANT, "cause")
            if finding.kind in ("compared",):
                raise UsageError("first" if name else "second", "cause")
    """
    expected = {"from-constant", "from-wrapper", "*-formatted", "compared", "first", "second"}
    assert KindScanner([textwrap.dedent(source)]).find_kinds() == expected


def test_every_used_kind_is_declared(source_kinds, data_kinds):
    used_kinds = source_kinds | data_kinds | UNSKIPPABLE_KINDS
    assert sorted(kind for kind in used_kinds if not fnmatch.filter(DECLARED_KINDS, kind)) == []


def test_every_declared_kind_is_used(source_kinds, data_kinds):
    used_kinds = set(data_kinds)
    for pattern in source_kinds:
        used_kinds.update(fnmatch.filter(DECLARED_KINDS, pattern))
    assert sorted(DECLARED_KINDS.keys() - used_kinds) == []


def test_kind_has_description_in_either_registry_or_diagnose():
    message_names = [*load_finding_templates(), *(rule.name for rule in load_rules())]
    kinds_with_message = {name for name in message_names if "/" not in name}
    assert {kind.name for kind in DECLARED_KINDS.values() if not kind.description} == kinds_with_message


def test_description_is_one_sentence():
    for kind in DECLARED_KINDS.values():
        if kind.description:
            assert kind.description.endswith("."), kind.name
            assert ". " not in kind.description, kind.name


def test_registry_is_not_loaded_without_skip_check():
    code = (
        "import sys; from torchforge.settings.unused import check_unused_settings;"
        "from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer;"
        "list(check_unused_settings([SettingsLayer(FLAGS_SOURCE)], None)); print(*sys.modules)"
    )
    assert "torchforge.common.finding_kinds" not in run_command(sys.executable, "-c", code).stdout.split()

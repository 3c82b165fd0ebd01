import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.backends.overlay.engine.syntax.cmake import evaluate_if_condition, parse_commands
from torchforge.backends.overlay.engine.syntax.conditions import iter_includes
from torchforge.backends.overlay.engine.syntax.outline import diff_declarations, may_drop_definitions, parse_outline

HEADER = """#pragma once
namespace at::native {
struct Shape { int rank; int size() const { return rank; } };
template <class T> inline T half(T x) { return x / 2; }
void run(const char* label = "}{;");
#ifdef USE_FAST
void fast();
#endif
}
"""
FRAGMENTS = ["{", "}", "(", ")", ";", "#if A\n", "//", "/*", "*/", '"', "'", 'R"(', "\\\n", "\n", "struct ", "x ", "="]


def get_declaration_keys(text):
    return [declaration.comparison_key for declaration in parse_outline(text).declarations]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join) | st.text())
def test_parsers_accept_arbitrary_text(text):
    parsed = parse_outline(text)
    assert diff_declarations(parsed.declarations, parse_outline(text).declarations) == ([], [])
    assert all(parsed.text.startswith(declaration.text, declaration.start) for declaration in parsed.declarations)
    assert all(include.name in text for include in iter_includes(text, {}))
    assert all(command.name in text.lower() for command in parse_commands(text))
    assert evaluate_if_condition(text.split(), lambda name: None) in (True, False, None)


@given(st.integers(0, HEADER.count("\n")), st.text("{};\"'#x ", max_size=20))
def test_outline_ignores_comments_and_line_endings(line_index, comment):
    lines = HEADER.splitlines(keepends=True)
    lines.insert(line_index, f"/* {comment} */ // {comment}\n")
    assert get_declaration_keys("".join(lines).replace("\n", "\r\n")) == get_declaration_keys(HEADER)


@pytest.mark.parametrize(
    ("text", "kind", "names"),
    [
        (
            "template <class T, int N = (1 > 2)> TORCH_API std::vector<T> Foo<T>::run(T a = {}) const;",
            "function",
            "run",
        ),
        ("Foo::Foo(int a) : a_{a}, b_(2) { start(); }", "function", "Foo"),
        ("bool operator<(const A& a, const A& b) { return true; }", "function", "operator"),
        ("struct alignas(2) C10_API Half final : Base<int> { int x; };", "class", "Half"),
        ("enum class Kind : int8_t { a, b };", "enum", "Kind"),
        ("typedef void (*callback)(int);", "alias", "callback"),
        ("static struct PyGetSetDef table[] = {{0}};", "variable", "table"),
        ("int a = f(1, 2), b[2];", "variable", "a b"),
        ("DECLARE_DISPATCH(kernel_fn, stub)\n", "macro-use", "DECLARE_DISPATCH"),
        ("static PyObject* THP_call(PyObject* self) { return self; }", "function", "THP_call"),
        ("char cells[count(2)];", "variable", "cells"),
        ("int shared GUARDED_BY(mutex);", "macro-use", "GUARDED_BY"),
        ("struct Later;", "forward", "Later"),
    ],
)
def test_parses_declaration_kind_and_names(text, kind, names):
    declarations = parse_outline(f"namespace at {{\n{text}\nvoid next();\n}}").declarations
    assert [(declaration.kind, " ".join(declaration.names), declaration.scope) for declaration in declarations] == [
        (kind, names, ("at",)),
        ("function", "next", ("at",)),
    ]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("void run", "int extra(int);\nvoid run", False),
        ("x / 2", "x / 3", False),
        ("void run", "#define half(x) x\nvoid run", True),
        ("void run", "static void run", True),
        ("at::native", "at::other", True),
        ("USE_FAST", "USE_SLOW", True),
    ],
)
def test_detects_edit_that_may_remove_definition(old_text, new_text, expected):
    assert may_drop_definitions(parse_outline(HEADER), parse_outline(HEADER.replace(old_text, new_text))) == expected


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_removed", "expected_added"),
    [
        ("x / 2", "x/2", [], []),
        ("x / 2", "x / 3", ["half"], ["half"]),
        ("void run", "int extra(int);\nvoid run", [], ["extra"]),
        ("void fast();", "", ["fast"], []),
        ("USE_FAST", "USE_SLOW", ["fast"], ["fast"]),
    ],
)
def test_diff_lists_removed_and_added_declarations(old_text, new_text, expected_removed, expected_added):
    edited_outline = parse_outline(HEADER.replace(old_text, new_text))
    removed, added = diff_declarations(parse_outline(HEADER).declarations, edited_outline.declarations)
    assert [declaration.names[0] for declaration in removed] == expected_removed
    assert [declaration.names[0] for declaration in added] == expected_added

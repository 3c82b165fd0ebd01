import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.backends.overlay.engine.analysis.declarations import parse_declarations
from torchforge.backends.overlay.engine.analysis.tokens import tokenize

FRAGMENTS = [
    *["struct", "namespace", "template", "operator", "inline", "using", "enum", "public", "requires", "typedef"],
    *["a", "b", "int", "<", ">", ">>", "::", ":", ",", "=", ";", "()", "(a b)", "{}", "{ a; }", "[]", '"s; }"', "1"],
]


def list_names(text):
    return [entry.names and set(entry.names) for entry in parse_declarations(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("template <class T = int, bool = (1 > 0)> std::enable_if_t<X<T>{}, T> f(T) noexcept { return {}; }", {"f"}),
        ('__attribute__((visibility("default"))) const char* f(Frame* frame);', {"f"}),
        ("inline A::A(int x) : m{x}, n(x) {}", {"A", "A!"}),
        ("template <class T> T* List<T>::begin() { return 0; }", {"List", "List!"}),
        ("enum E { A = 1, B };", {"E", "A", "B"}),
        ("using Alias = void (*)(int, int);", {"Alias"}),
        ('constexpr const char* help = "a, b";', {"help"}),
        ("extern int counter;", {"counter"}),
    ],
)
def test_declaration_is_used_through_its_names(text, expected):
    assert list_names(text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "static Register registered(name, function);",
        'Register registered("name");',
        "void (*hook)(int);",
        "static const auto state = initialize();",
        "inline int state = initialize();",
        "struct { int x; } object;",
        "int strong() { return 1; }",
        "template <> int f<int>() { return 1; }",
        "template class List<int>;",
        "[[gnu::used]] static void start() {}",
        "inline bool operator<(A, A) { return true; }",
        "inline auto end(A) { return 0; }",
        "using namespace std;",
        "template <int N> enable_if_t<N < 3> f() {} int x;",
        "template <class T> requires requires(T t) { t.x; } void f(T) {}",
        "int f() {",
    ],
)
def test_declaration_with_an_implicit_effect_has_no_names(text):
    assert list_names(text) == [None]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_every_identifier_belongs_to_some_declaration(fragments):
    text = " ".join(fragments)
    words = set().union(*(entry.words for entry in parse_declarations(text)))
    assert {"a", "b"}.intersection(tokenize(text)) <= words

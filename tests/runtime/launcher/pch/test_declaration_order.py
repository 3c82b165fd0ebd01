"""Which changes to the order of two headers are found to change a source's meaning."""

import pytest
from support import run_command, write_file

from torchforge.runtime.launcher.pch.declaration_order import DeclarationOrderChecker
from torchforge.runtime.launcher.pch.preprocessed import PchContent, PreprocessedText

RANK = "inline int rank(double) { return 1; }"
BETTER_RANK = "inline int rank(long) { return 2; }"
CALLER = "static int call() { return rank(1L); }"
BOX = "namespace n { struct Box {}; inline int rank(Box, double) { return 1; } }"

# Each entry has the text of three headers. The first is read first in both orders, and the other two are swapped.
ORDER_DEPENDENT = {
    "overload": (RANK, CALLER, BETTER_RANK),
    "overload from a macro": (f"{RANK}\n#define DECLARE(T) int rank(T);", CALLER, "DECLARE(long)"),
    "qualified call": (
        f"namespace n {{ {RANK} }}",
        "struct S { int f() const { return 2 * n::rank(1L); } };",
        f"namespace n {{ inline namespace v1 {{ {BETTER_RANK} }} }}",
    ),
    "call in a template": (RANK, "template <class T> int call(T x) { return rank(x); }", BETTER_RANK),
    "default argument": (RANK, "int f(int x = rank(1L));", "struct Big {}; int rank(long, Big = {});"),
    "hidden function": (RANK, f"namespace n {{ {CALLER} }}", f"namespace n {{ {RANK} }}"),
    "hidden function as a value": (RANK, "namespace n { constexpr auto f = &rank; }", f"namespace n {{ {RANK} }}"),
    "hidden variable": ("const int k = 1;", "namespace n { const int j = 2 * k; }", "namespace n { enum { k }; }"),
    "hidden type": ("using T = int;", "namespace n { struct S { T x; }; }", "namespace n { typedef long T; }"),
    "using-directive": (f"{RANK} namespace n {{ {BETTER_RANK} }}", CALLER, "using namespace n;"),
    "using-declaration": (f"{RANK} namespace n {{ {BETTER_RANK} }}", CALLER, "using n::rank;"),
    "dynamic initializers": ("int next();", "static int first = next();", "static const int second{next()};"),
    "constructors": ("struct R { R(int); };", "static R first(1);", "static R second(2);"),
    "pragma": ("", "struct S { char c; long x; };", "#pragma pack(1)"),
    "macro": (RANK, CALLER, "#define rank(x) 7\nint other();"),
    "counter": ("", "enum { first = __COUNTER__ };", "enum { second = __COUNTER__ };"),
    "C library overload": (
        "inline int abs(double) { return 1; }",
        "static int call() { return abs(1); }",
        'extern "C" int abs(int);',
    ),
}
# Between two headers of one PCH, these are violations of the one-definition rule.
ORDER_DEPENDENT_OUTSIDE_PCH = {
    "argument-dependent lookup": (
        BOX,
        "inline int call() { return rank(n::Box{}, 1L); }",
        "namespace n { int rank(Box, long); }",
    ),
    "operator": (
        "struct Box {}; int operator+(Box, double);",
        "inline int call(Box box) { return box + 1L; }",
        "int operator+(Box, long);",
    ),
    "operator for an alias": (
        "struct Box {}; int operator+(Box, double); using Handle = Box;",
        "inline int call(Handle box) { return box + 1L; }",
        "int operator+(Handle, long);",
    ),
    "partial specialization": (
        "template <class T> struct Trait { enum { value = 1 }; };",
        "inline int get() { return Trait<int*>::value; }",
        "template <class T> struct Trait<T*> { enum { value = 2 }; };",
    ),
    "missing include of a function": ("", CALLER, RANK),
    "missing include of a class": ("", "inline int size() { return sizeof(Box); }", "struct Box {};"),
    "missing standard include": ("", "std::initializer_list<int> list();", "#include <initializer_list>"),
}
INDEPENDENT = {
    "other names": (RANK, CALLER, 'int order(long); constexpr int limit = 3; static const char* name = "n";'),
    "other namespace": ("const int k = 1;", "const int j = k;", "namespace n { const int k = 2; }"),
    "member": ("", "struct S { int rank(); int f(S s) { return rank() + s.rank(); } };", BETTER_RANK),
    "local variable": ("", "inline int f(int rank) { return rank; }", BETTER_RANK),
    "forward declaration": ("", "struct Box; Box* make();", "struct Box {};"),
    "overload for a new class": (RANK, CALLER, "struct Box {}; int rank(Box); int operator*(Box, Box);"),
    "enumerator": ("", "enum class Mode { first, rank };", "const int rank = 1;"),
    "operator for an alias of a new class": (
        "",
        "inline bool is_zero(int x) { return x == 0; }",
        "struct Box {}; using Handle = Box; bool operator==(Handle, Handle);",
    ),
    "balanced pragma": ("", "struct S { long x; };", "#pragma pack(push, 1)\nstruct P { long x; };\n#pragma pack(pop)"),
    "one dynamic initializer": ("int next();", "static int first = next();", "extern int second; const int k = 3;"),
}


def find_conflict(directory, texts, source_order, pch_order, *, is_prebuilt=False):
    """Return the conflict between a source and a PCH that include `common` and then the named headers."""
    for name, text in zip(("common", "user", "declarer"), texts, strict=True):
        write_file(directory / f"{name}.h", f"#pragma once\n{text}\n")

    def preprocess(names, *flags):
        source = write_file(directory / "a.cpp", "".join(f'#include "{name}.h"\n' for name in ("common", *names)))
        return run_command("g++", "-E", *flags, source).stdout.encode()

    checker = DeclarationOrderChecker(PreprocessedText(preprocess(source_order)), str(directory / "scans"))
    headers = frozenset(str(directory / f"{name}.h") for name in ("common", *pch_order))
    content = PchContent.from_output(preprocess(pch_order, "-dD"))
    return checker.find_conflict(headers, content, headers if is_prebuilt else frozenset())


@pytest.mark.parametrize("name", [*ORDER_DEPENDENT, *ORDER_DEPENDENT_OUTSIDE_PCH])
def test_declaration_cannot_move_ahead_of_its_user(tmp_path, name):
    texts = (ORDER_DEPENDENT | ORDER_DEPENDENT_OUTSIDE_PCH)[name]
    assert find_conflict(tmp_path, texts, ["user", "declarer"], ["declarer"])


@pytest.mark.parametrize("name", [*ORDER_DEPENDENT, "argument-dependent lookup", "operator", "partial specialization"])
def test_user_cannot_move_ahead_of_declaration(tmp_path, name):
    texts = (ORDER_DEPENDENT | ORDER_DEPENDENT_OUTSIDE_PCH)[name]
    assert find_conflict(tmp_path, texts, ["declarer", "user"], ["user"])


@pytest.mark.parametrize("name", ORDER_DEPENDENT)
def test_headers_of_pch_cannot_be_swapped(tmp_path, name):
    assert find_conflict(tmp_path, ORDER_DEPENDENT[name], ["user", "declarer"], ["declarer", "user"])


@pytest.mark.parametrize("name", ORDER_DEPENDENT)
def test_pch_in_source_order_has_no_conflict(tmp_path, name):
    assert find_conflict(tmp_path, ORDER_DEPENDENT[name], ["user", "declarer"], ["user"]) is None


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_header_can_move(tmp_path, name):
    assert find_conflict(tmp_path, INDEPENDENT[name], ["user", "declarer"], ["declarer"]) is None


@pytest.mark.parametrize(
    ("user", "has_conflict"),
    [
        ("inline int call() { return rank(1L); }", False),
        (CALLER, True),
        ("namespace { inline int call() { return rank(1L); } }", True),
        ("namespace {} struct S { int call() const { return rank(1L); } };", False),
        ("constexpr auto size = sizeof(rank(1L));", True),
    ],
)
def test_prebuilt_headers_can_be_swapped_unless_user_has_internal_linkage(tmp_path, user, has_conflict):
    orders = (["user", "declarer"], ["declarer", "user"])
    assert find_conflict(tmp_path, (RANK, user, BETTER_RANK), *orders)
    assert bool(find_conflict(tmp_path, (RANK, user, BETTER_RANK), *orders, is_prebuilt=True)) == has_conflict


def test_header_outside_prebuilt_pch_cannot_be_swapped(tmp_path):
    texts = (RANK, "inline int call() { return rank(1L); }", BETTER_RANK)
    assert find_conflict(tmp_path, texts, ["user", "declarer"], ["declarer"], is_prebuilt=True)
    assert find_conflict(tmp_path, texts, ["declarer", "user"], ["user"], is_prebuilt=True)

"""Generates small C++ programs that combine a kind of declaration, a way to use it, and an edit of its header.

In every template, `@` stands for a suffix that keeps the programs of one wheel apart.
"""

import random
from typing import NamedTuple


class Subject(NamedTuple):
    """A header, the edits of it as `(old, new)` pairs, and an expression of type long that may depend on them."""

    header: str
    expression: str
    edits: tuple[tuple[str, str], ...]


SUBJECTS = (
    Subject(
        "inline long value@(long x = 1) { return x + 1; }",
        "value@()",
        (("x + 1", "x + 2"), ("x = 1", "x = 5"), ("x", "y"), ("inline", "inline long fresh@() { return 9; }\ninline")),
    ),
    Subject(
        "inline long rank@(double) { return 1; }\n/*slot*/",
        "rank@(1L)",
        (("/*slot*/", "inline long rank@(long) { return 2; }"), ("/*slot*/", '#include "Extra@.h"')),
    ),
    Subject(
        'inline long rank@(double) { return 1; }\n#if 1\n#include "Extra@.h"\n#endif',
        "rank@(1L)",
        (("#if 1", "#if 0"), ('#include "Extra@.h"', ""), ("#if 1", "#if 2")),
    ),
    Subject(
        "inline long pick@(double) { return 1; }\ninline long call@() { return pick@(1L); }\n"
        "inline long pick@(long) { return 2; }",
        "call@()",
        (
            (
                "inline long call@() { return pick@(1L); }\ninline long pick@(long) { return 2; }",
                "inline long pick@(long) { return 2; }\ninline long call@() { return pick@(1L); }",
            ),
        ),
    ),
    Subject(
        "struct Node@ { /*first*/ long a = 7; long b = 8; long get() const { return b; } /*last*/ };",
        "Node@{}.get() + sizeof(Node@)",
        (
            ("/*first*/", "long z = 1;"),
            ("/*last*/", "virtual void run() {}"),
            ("b = 8", "b = 9"),
            ("return b", "return a"),
            ("/*last*/", "long fresh@() const { return 1; }"),
            ("struct", "struct alignas(64)"),
        ),
    ),
    Subject(
        "struct Pair@ { long a; long b; Pair@(long a, long b) : a(a), b(b) {} };",
        "Pair@(3, 4).a",
        (("(long a, long b) : a(a), b(b)", "(long x, long y) : a(x), b(y)"), ("(long a, long b)", "(long b, long a)")),
    ),
    Subject(
        "struct Two@ { long a = 1; long b = 2; };\ninline long read@(Two@ p, long a, long b) { return p.a; }",
        "read@({}, 0, 0)",
        (("long a, long b) { return p.a;", "long b, long a) { return p.b;"),),
    ),
    Subject(
        "template <class T, int N = 4> struct Small@;\ntemplate <class T, int N> struct Small@ { enum { size = N }; };",
        "Small@<long>::size",
        (
            ("N = 4", "N = 8"),
            ("size = N }; };", "size = N }; };\ntemplate <> struct Small@<long, 4> { enum { size }; };"),
        ),
    ),
    Subject(
        "enum Flags@ { Dense@ = 1, Sparse@ };\nstruct Keys@ { Flags@ flags; };",
        "sizeof(Keys@)",
        (("Sparse@ }", "Sparse@, Wide@ = 1L << 40 }"),),
    ),
    Subject("enum { First@, Second@ };", "Second@", (("First@,", "First@, Middle@,"),)),
    Subject(
        "inline namespace old@ { inline long version@() { return 1; } }\n"
        "namespace next@ { inline long version@() { return 2; } }",
        "version@()",
        (("inline namespace old@ { inline long version@() { return 1; } }\n", "namespace old@ { }\ninline "),),
    ),
    Subject(
        "namespace util@ { inline long level@() { return 1; } }\n"
        "namespace other@ { inline long level@() { return 2; } }\n"
        "namespace app@ { /*slot*/ }\nnamespace app@ { inline long run@() { return util@::level@(); } }",
        "app@::run@()",
        (("/*slot*/", "namespace util@ { using other@::level@; }"), ("/*slot*/", "namespace util@ = other@;")),
    ),
    Subject(
        "inline long cast_a_b@(long x) { return x + 1; }\n#define CAST@(from, to, x) cast_##from##_##to(x)",
        "CAST@(a, b@, 1)",
        (("x + 1", "x + 2"), ("##to(x)", "##to(2 * x)")),
    ),
    Subject(
        "inline long limit@() { return 1; }\nstruct Base@ { /*slot*/ };\n"
        "struct Derived@ : Base@ { long run() { return limit@(); } };",
        "Derived@{}.run()",
        (("/*slot*/", "long limit@() const { return 2; }"),),
    ),
    Subject(
        "struct Base@ { virtual long step@() { return 1; } };\nstruct Derived@ : Base@ { /*slot*/ };\n"
        "long advance@(Base@&& base);",
        "advance@(Derived@{})",
        (("/*slot*/", "long step@() { return 2; }"), ("return 1", "return 3")),
    ),
    Subject(
        "struct Buffer@ { private: public: void keep@() {} /*slot*/ };\n"
        "template <class T> long probe@(T t) { return requires { t.reserve@(1); } + 2 * requires { t.keep@(); }; }",
        "probe@(Buffer@{})",
        (("/*slot*/", "void reserve@(long) {}"), ("private: public:", "private:")),
    ),
    Subject(
        "struct Half@ { long bits; };\nstruct Scalar@ { long v; Scalar@(Half@ h) : v(h.bits) {} };\n"
        "inline long operator+(Scalar@ a, Scalar@ b) { return a.v + b.v; }",
        "Half@{3} + Half@{3}",
        (("a.v + b.v", "a.v * b.v"), ("v(h.bits)", "v(h.bits + 1)")),
    ),
    Subject(
        "struct Range@ { long items[3] = {1, 2, 3}; };\ninline const long* begin(const Range@& r) { return r.items; }\n"
        "inline const long* end(const Range@& r) { return r.items + 2; }",
        "[] { long sum = 0; for (long item : Range@{}) sum += item; return sum; }()",
        (("r.items + 2", "r.items + 3"),),
    ),
    Subject(
        "struct Box@ { operator long() const { return 1; } long operator()() const { return 5; } };",
        "long(Box@{}) + Box@{}()",
        (("return 1", "return 2"), ("return 5", "return 6")),
    ),
    Subject(
        "using Index@ = int;\ntypedef Index@ Offset@;\nconstexpr long width@ = sizeof(Offset@);",
        "width@",
        (("= int", "= long"), ("typedef Index@", "typedef char"), ("= sizeof", "= 1 + sizeof")),
    ),
    Subject(
        "#pragma pack(push, 8)\nstruct Packed@ { char c; long v; };\n#pragma pack(pop)",
        "sizeof(Packed@)",
        (("push, 8", "push, 1"), ("long v; };", "long v; } __attribute__((packed));")),
    ),
    Subject(
        "long& counter@();\nstruct Bump@ { Bump@(long n) { counter@() += n; } };\nconstexpr long one@ = 1, two@ = 2;\n"
        "static Bump@ bump@(one@);",
        "counter@()",
        (("bump@(one@)", "bump@(two@)"), ("+= n", "+= 2 * n"), ("one@ = 1", "one@ = 3")),
    ),
    Subject(
        "long& counter@();\n__attribute__((constructor)) static void start@() { counter@() += 1; }",
        "counter@()",
        (("+= 1", "+= 2"),),
    ),
    Subject(
        "long& counter@();\nstruct Eager@ { static inline long state = counter@() += 1; };",
        "counter@()",
        (("+= 1", "+= 2"),),
    ),
    Subject(
        "/*slot*/",
        "\n#ifdef FAST@\n2\n#else\n1\n#endif\n",
        (("/*slot*/", '#include "Macros@.h"'), ("/*slot*/", "#define FAST@")),
    ),
    Subject("inline long line@() { return __LINE__; }", "line@()", (("inline", "// A comment.\ninline"),)),
    Subject(
        "template <class T> struct Stack@ { long depth@(); };\n"
        "#ifdef INSTANTIATE@\ntemplate <class T> long Stack@<T>::depth@() { return 1; }\n#endif",
        "Stack@<long>{}.depth@()",
        (("return 1", "return 2"),),
    ),
    Subject(
        "inline long base@() { return 1; }\n#ifdef DEFINE@\nlong strong@() { return base@(); }\n#endif\n"
        "long strong@();",
        "strong@()",
        (("return 1", "return 2"), ("return base@()", "return 4")),
    ),
)
# Definitions that one source of each program supplies, if the subject needs them.
SUPPORT = {
    "advance@(Base@&& base);": "long advance@(Base@&& base) { return base.step@(); }",
    "long& counter@();": "long& counter@() { static long count; return count; }",
    "INSTANTIATE@": "template struct Stack@<long>;",
}
# Each is a second header, in which EXPRESSION is the subject's, and the expression that uses that header.
USES = (
    ("", "EXPRESSION"),
    ("inline long wrap@() { return EXPRESSION; }", "wrap@()"),
    ("template <class T> auto wrap@(T) -> long { return EXPRESSION; }", "wrap@(0)"),
    ("#define WRAP@(x) (x + hidden@())\ninline long hidden@() { return EXPRESSION; }", "WRAP@(0)"),
    ("#define JOIN@(a, b) a##b\ninline long wrapped@() { return EXPRESSION; }", "JOIN@(wrap, ped@)()"),
    ("struct Holder@ { long field = EXPRESSION; };\ninline auto hold@() { return Holder@{}; }", "hold@().field"),
    ("struct Holder@ { long field; Holder@(); };\ninline Holder@::Holder@() : field{EXPRESSION} {}", "Holder@{}.field"),
    ("struct Tag@ {};\ninline long operator-(Tag@) { return EXPRESSION; }", "-Tag@{}"),
    ("struct Tag@ { friend long operator!(Tag@) { return EXPRESSION; } };\nextern Tag@ tag@;", "!decltype(tag@){}"),
    ("struct Tag@ { long operator~(); };\ninline long Tag@::operator~() { return EXPRESSION; }", "~Tag@{}"),
    ("inline long twice@(long x = EXPRESSION) { return 2 * x; }", "twice@()"),
    ("static const auto lambda@ = [] { return long(EXPRESSION); };", "lambda@()"),
    ("static long (*pointer@)() = [] { return long(EXPRESSION); };", "pointer@()"),
    ("struct Outer@ { struct Inner { static long run() { return EXPRESSION; } }; };", "Outer@::Inner::run()"),
    ('struct Spliced@ {\n#include "Members@.h"\n};', "long(Spliced@{})"),
    ('inline long spliced@() {\n#include "Statements@.h"\n}', "spliced@()"),
)
EDITS = [(subject, edit) for subject in SUBJECTS for edit in subject.edits]


class Program(NamedTuple):
    name: str
    files: dict[str, str]
    edited_files: dict[str, str]


def generate_program(seed):
    """Return a program whose operator `name` is in `User{seed}.cpp`. Its other sources include the header too."""
    # Consecutive seeds take every edit in turn.
    subject, (old, new) = EDITS[seed % len(EDITS)]
    use_header, use_expression = random.Random(seed).choice(USES)
    support = "\n".join(definition for marker, definition in SUPPORT.items() if marker in subject.header)
    subject_header = f"#pragma once\n{subject.header}\n"
    templates = {
        "Subject@.h": subject_header,
        "Extra@.h": "#pragma once\ninline long rank@(long) { return 2; }\n",
        "Macros@.h": "#define FAST@\n",
        "Members@.h": "operator long() { return EXPRESSION; }\n",
        "Statements@.h": "long result(0 + EXPRESSION);\nreturn result;\n",
        "Use@.h": f'#pragma once\n#include "Subject@.h"\n{use_header}\n',
        # It is the first choice for checking that the header compiles, so that the check does not select the others.
        "Bystander@.cpp": '#include "Subject@.h"\n',
        "Support@.cpp": f'#define INSTANTIATE@\n#define DEFINE@\n#include "Subject@.h"\n{support}\n',
        "User@.cpp": '#include <c10/core/Registry.h>\n#include "Use@.h"\n'
        f'static long kernel(long) {{ return {use_expression}; }}\nstatic c10::Register registered("op@", kernel);\n',
    }

    def expand(text):
        return text.replace("EXPRESSION", f"long({subject.expression})").replace("@", str(seed))

    files = {expand(name): expand(text) for name, text in templates.items()}
    return Program(expand("op@"), files, {expand("Subject@.h"): expand(subject_header.replace(old, new))})

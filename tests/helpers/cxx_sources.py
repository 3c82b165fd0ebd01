"""Generates a C++ source with many kinds of function and variable, and a sequence of edits of its function bodies.

In every template, `@` stands for a suffix that keeps the subjects apart, and `$` for an editable expression of type
long. Each subject defines `probe@()`.
"""

import random

PROLOGUE = """#include <stddef.h>
static long call_count;
static long count_call() { return ++call_count; }
static long seed_value = count_call() + 40;
template <int N> static long count_instance() { static long count = N; return ++count; }
struct Cleanup { ~Cleanup() { call_count += 1000; } };
"""
SUBJECTS = (
    "static long total@ = 5;\nstatic void add@() { total@ += $; }\nlong probe@() { add@(); return total@ + $; }",
    "namespace {\nlong next@() { static long count = count_call(); return ++count + $; }\n}\n"
    "long other@() { return next@() + $; }\nlong probe@() { return other@() * 100 + next@(); }",
    "static thread_local long local@ = count_call();\nlong add@() { return local@ += $; }\n"
    "long probe@() { add@(); return local@ + $; }",
    "long leaf@() { return $; }\nlong middle@() { return leaf@(); }\n"
    "long probe@() { try { Cleanup cleanup; return middle@(); } catch (long thrown) { return thrown + __LINE__; } }",
    "template <class T> T leaf@(T x) { static T sum; return sum += x + $; }\n"
    "long other@() { return leaf@(1) + $; }\nlong probe@() { return other@() + leaf@(2) + leaf@(3L); }",
    "template <class T> static long late@(T);\nlong probe@() { return late@(1) + $; }\n"
    "template <class T> static long late@(T) { return __LINE__ + $; }",
    "struct Base@ { virtual ~Base@() { call_count += 3; } virtual long get() const { return $; } };\nnamespace {\n"
    "class Derived@ : public Base@ {\n  long value{2};\n public:\n  Derived@() : value{3} { value += $; }\n"
    "  long get() const override { return value + twice() + $; }\n"
    " private:\n  long twice() const { return 2 * $; }\n};\n}\n"
    "long probe@() { Derived@ derived; const Base@& base = derived; return base.get() + Base@().get(); }",
    "static long first@() { return $; }\nstatic long second@() { return __LINE__; }\n"
    "static long (*const table@[])() = {first@, second@};\n"
    "long probe@() { return table@[0]() + table@[1]() + (table@[0] == first@) + $; }",
    "template <class F> static long apply@(F function) { return function(); }\n"
    "static auto shared@ = [] { return 11L; };\nlong other@() { return apply@([] { return 1 + $; }) + shared@(); }\n"
    "long probe@() { return other@() + apply@([] { static long count; return ++count + $; }) + shared@(); }",
    "long select@(long x) {\n  switch (x % 5) {\n    case 0: return 4; case 1: return $; case 2: return 9;\n"
    '    case 3: return "text"[x % 4]; default: return 1;\n  }\n}\n'
    "long probe@() { return select@(1) + select@(3) + $; }",
    "struct Counter@ { static long count; long add(); };\nlong Counter@::count = seed_value;\n"
    "auto Counter@::add() -> long {\n#if 1\n  return count += $;\n#else\n  return 0;\n#endif\n}\n"
    "long probe@() { return Counter@().add() + __LINE__; }",
    "static inline long small@() { return $; }\n"
    "__attribute__((always_inline)) inline long inlined@() { return __LINE__ + small@(); }\n"
    "constexpr long constant@() { return __LINE__; }\nlong probe@() { return inlined@() + constant@() + $; }",
)
EXPRESSIONS = ("NL", "\nNL", "long(__LINE__)", "count_call()", "seed_value++", "count_instance<N>()", "(throw NL, 0L)")
EPILOGUE = """
static long run_probe(long index) {
  static long (*const probes[])() = {PROBES};
  try { return probes[index]() + call_count; } catch (long thrown) { return -thrown; }
}
"""


def generate_versions(seed, edit_count):
    """Return a source, and its text after each edit. `run_probe(index)` takes the index of a subject."""
    generator = random.Random(seed)
    subjects = generator.sample(SUBJECTS, len(SUBJECTS))
    template = PROLOGUE + "\n".join(subject.replace("@", str(index)) for index, subject in enumerate(subjects))
    template += EPILOGUE.replace("PROBES", ", ".join(f"probe{index}" for index in range(len(subjects))))
    pieces = template.split("$")
    expressions = ["1L"] * (len(pieces) - 1)
    versions = []
    for _ in range(edit_count + 1):
        versions.append(
            "".join(piece + expression for piece, expression in zip(pieces, [*expressions, ""], strict=True))
        )
        for index in generator.sample(range(len(expressions)), 2):
            expressions[index] = generator.choice(EXPRESSIONS).replace("NL", "{0}L").replace("<N>", "<{0}>")
            expressions[index] = expressions[index].format(generator.randrange(2, 9))
    return versions

"""The incremental compiler on single sources, which are linked into programs.

FORGE_TEST_SOURCES sets the number of seeded sources, and FORGE_TEST_SEED the first seed.
"""

import glob
import itertools
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from cxx_sources import SUBJECTS, generate_versions
from support import run_command, write_file

from torchforge.backends.overlay.engine.incremental.compiler import compile_source, prepare_next_compile
from torchforge.backends.overlay.engine.incremental.state import IncrementalState
from torchforge.runtime.elf import ElfFile
from torchforge.runtime.launcher.invocation import read_dependencies

CLANG = shutil.which("clang++") or max(glob.glob("/usr/bin/clang++-*"), default=None)
FLAGS = ["-std=c++20", "-O0", "-g1", "-fPIC", "-ffunction-sections", "-fdata-sections"]
LINKERS = itertools.cycle(name for name in ("bfd", "lld", "mold") if shutil.which(f"ld.{name}"))
FIRST_SEED = int(os.environ.get("FORGE_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FORGE_TEST_SOURCES", "1")))
# `padding` keeps an edit below the fraction of the text from which the whole source is compiled.
PROLOGUE = f'extern "C" int printf(const char*, ...);\nconst char* padding() {{ return "{"x" * 2000}"; }}\n'
MAIN = '\nint main() { printf("%ld", long(run())); }\n'
HEADER = """#define FOLDED constexpr
#define ERASED __attribute__((__always_inline__)) inline
struct Tag {};
template <class T> struct Traits { enum { size = 0 }; };
template <class T> long get_size(T) { return Traits<T>::size; }
inline long get_tag_size() { return get_size(Tag{}); }
"""

pytestmark = pytest.mark.skipif(CLANG is None, reason="needs Clang")


class Program:
    def __init__(self, directory):
        self.source = directory / "my sources/program.cpp"
        self.state = IncrementalState(Path(), "program.o")

    def compile_text(self, text):
        """Return the exit status."""
        write_file(self.source, text)
        outputs = ["-MD", "-MT", "program.o", "-MF", "program.d", "-o", "program.o"]
        return compile_source("context", [], [CLANG, *FLAGS, "-c", str(self.source), *outputs])

    def run_text(self, text):
        assert self.compile_text(text) == 0
        return link_and_run("program.o")


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Program(tmp_path)


def link_and_run(object_path):
    run_command("c++", f"-fuse-ld={next(LINKERS)}", object_path, "-o", "program")
    return run_command("./program").stdout


def list_public_symbols(object_path):
    symbols = ElfFile(Path(object_path)).read_symbols()
    return {(symbol.name, symbol.binding, symbol.is_defined, symbol.is_visible) for symbol in symbols if symbol.binding}


def write_header(path, text):
    write_file(path, text)
    # A header that was modified within the timestamps' tolerance of a compile prevents a reference.
    time.sleep(0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_edits_equal_whole_compile(program, seed):
    count = len(SUBJECTS)
    main = f'int main() {{ for (int i = 0; i < 2 * {count}; ++i) printf("%ld ", run_probe(i % {count})); }}'
    methods = []
    for text in generate_versions(seed, edit_count=5):
        actual = program.run_text(f"#include <stdio.h>\n{text}{main}")
        methods.append(program.state.read_method())
        run_command(CLANG, *FLAGS, "-c", program.source, "-o", "whole.o")
        assert actual == link_and_run("whole.o"), methods
        assert list_public_symbols("program.o") >= list_public_symbols("whole.o"), methods
    print(*methods, sep="\n")
    assert any(method.startswith("partial") for method in methods), methods


@pytest.mark.parametrize(
    ("code", "new_value", "expected_output", "expected_method"),
    [
        pytest.param(
            "long leaf() { return VALUE; }\nlong middle() { return leaf(); }\nlong other() { return 0; }\n"
            "long run() { try { return middle(); } catch (int thrown) { return thrown; } }",
            "(throw 7, 0)",
            "7",
            "partial: 4 of 6",
            id="function starts to throw",
        ),
        pytest.param(
            "constexpr long get() { return VALUE; }\nlong run() { char array[get()]; return sizeof(array); }",
            "7",
            "7",
            "whole: the edit is not limited",
            id="constexpr",
        ),
        pytest.param(
            "FOLDED long get() { return VALUE; }\nauto pointer = get;\n"
            "long run() { constexpr long size = get(); return size; }",
            "7",
            "7",
            "whole: the partial source does not compile",
            id="constexpr from a macro",
        ),
        pytest.param(
            "auto get() { return VALUE; }\nlong run() { return sizeof(get()); }",
            "1L",
            "8",
            "whole: the edit is not limited",
            id="deduced return type",
        ),
        pytest.param(
            "void define() {\n#define SIZE VALUE\n}\nlong run() { return SIZE; }",
            "7",
            "7",
            "whole: the edit is not limited",
            id="macro defined in a body",
        ),
        pytest.param(
            "long base = 6;\nstatic long copy = base;\nlong get() { return VALUE; }\nlong run() { return copy + 1; }",
            "2",
            "7",
            "whole: the variable b'_ZL4copy' would not be initialized",
            id="variable that only a stub uses",
        ),
        pytest.param(
            "long count;\ntemplate <int> struct Registrar { static inline long index = ++count; };\n"
            "void use() { (void)Registrar<0>::index; }\nlong get() { return VALUE; }\nlong run() { return count; }",
            "2",
            "1",
            "whole: the variable",
            id="registration by a template",
        ),
        pytest.param(
            "static auto next = [] { static long count; return ++count; };\n"
            "long get() { return next() * VALUE; }\nlong other() { return next(); }\n"
            "long run() { other(); return get(); }",
            "10",
            "20",
            "whole: the variable",
            id="static variable of a shared lambda",
        ),
        pytest.param(
            "static long unused() { return 7; }\nlong run() { return VALUE; }",
            "unused()",
            "7",
            "whole: the reference has no code",
            id="first use of a function",
        ),
        pytest.param(
            "template <class T> ERASED T get() {\nreturn VALUE;\n}\nlong run() { return get<long>(); }",
            "7",
            "7",
            "whole: a changed function is unused or only inlined",
            id="template that a macro inlines",
        ),
        pytest.param(
            "__attribute__((always_inline)) long get();\nlong run() { return get(); }\nlong get() {\nreturn VALUE;\n}",
            "7",
            "7",
            "whole: the partial source does not compile",
            id="inlined by an earlier declaration",
        ),
        pytest.param(
            "long get() {\nreturn VALUE;\n}\n__attribute__((flatten)) long run() { return get(); }",
            "7",
            "7",
            "whole: the edit is not limited",
            id="inlined by its caller",
        ),
        pytest.param(
            "template <> struct Traits<Tag> { enum { size = 5 }; };\nlong run() { return get_tag_size() + VALUE; }",
            "2",
            "7",
            "ordinary",
            id="specialization of a template that the preamble uses",
        ),
    ],
)
def test_edit_that_affects_other_code(program, code, new_value, expected_output, expected_method):
    write_header(program.source.with_name("macros.h"), HEADER)
    text = '#include "macros.h"\n' + PROLOGUE + code + MAIN
    assert program.compile_text(text.replace("VALUE", "1")) == 0
    assert program.run_text(text.replace("VALUE", new_value)) == expected_output
    assert program.state.read_method().startswith(expected_method)


def test_line_numbers_follow_an_added_line(program):
    text = (
        PROLOGUE
        + "long before() { return 1; }\nlong edited() { return VALUE; }\nlong run() { return __LINE__; }"
        + MAIN
    )
    assert program.compile_text(text.replace("VALUE", "1")) == 0
    assert program.run_text(text.replace("VALUE", "\n\n2")) == "7"
    assert program.state.read_method().startswith("partial")
    addresses = {symbol.name: hex(symbol.address) for symbol in ElfFile(Path("program")).read_symbols()}
    locations = run_command("addr2line", "-e", "program", addresses["_Z6beforev"], addresses["_Z3runv"]).stdout
    assert locations.splitlines() == [f"{program.source}:3", f"{program.source}:7"]


def test_error_is_reported_at_its_line(program, capfd):
    text = PROLOGUE + "long run() { return VALUE; }" + MAIN
    assert program.compile_text(text.replace("VALUE", "1")) == 0
    assert program.compile_text(text.replace("VALUE", "\nxyzzy")) == 1
    assert re.findall(r"program.cpp:(\d+):\d+: error: (.*)", capfd.readouterr().err) == [
        ("4", "use of undeclared identifier 'xyzzy'")
    ]
    assert program.run_text(text.replace("VALUE", "2")) == "2"


def test_modified_header_invalidates_reference_and_preamble(program):
    header = program.source.with_name("factor.h")
    write_header(header, "#define FACTOR 2\n")
    text = (
        f'#include "factor.h"\n{PROLOGUE}long get() {{ return FACTOR; }}\nlong run() {{ return get() * VALUE; }}{MAIN}'
    )
    assert program.compile_text(text.replace("VALUE", "1")) == 0
    prepare_next_compile("program.o")
    assert len(list(program.state.directory.glob("*.pch"))) == 1
    assert program.run_text(text.replace("VALUE", "10")) == "20"
    assert read_dependencies("program.d") == [str(program.source), str(header)]
    write_header(header, "#define FACTOR 3\n")
    assert program.run_text(text.replace("VALUE", "10")) == "30"
    assert program.run_text(text.replace("VALUE", "100")) == "300"
    assert program.state.read_method().startswith("partial")
    assert len(list(program.state.directory.glob("*.pch"))) == 1

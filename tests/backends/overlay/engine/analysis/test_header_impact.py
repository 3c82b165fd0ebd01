"""Which includers the proof rules skip, with the real preprocessor. test_header_edits.py checks that they may."""

import os

import pytest
from support import run_command, write_file

from torchforge.backends.overlay.engine.analysis.header_edit import HeaderEdit
from torchforge.backends.overlay.engine.analysis.header_impact import ImpactRequest, analyze_includers
from torchforge.backends.overlay.engine.analysis.preprocessed import PREPROCESSOR_FLAGS, split_output

HEADER = """#pragma once
#include "Base.h"
#define CHECK(x) fail(x, __FILE__, static_cast<unsigned>(__LINE__))
#define UNUSED 1
namespace at {
void fail(bool, const char*, unsigned);
struct Tensor {
  Tensor(long size) : size_(size) { CHECK(size > 0); }
  long numel() const { return size_; }
  long size_;
};
inline long twice(long x) { return 2 * x; }
}
"""
FILES = {
    "Base.h": "#pragma once\n",
    "Core.h": HEADER,
    "Wrap.h": '#include "Core.h"\ninline long wrap() { return at::twice(1); }\n',
    "a_minimal.cpp": '#include "Core.h"\n',
    "direct.cpp": '#include "Core.h"\nlong direct() { return at::twice(2); }\n',
    "indirect.cpp": '#include "Wrap.h"\nlong indirect() { return wrap(); }\n',
    "method.cpp": '#include "Wrap.h"\nlong method() { return at::Tensor(1).numel(); }\n',
    "unrelated.cpp": "long twice() { return 0; }\n",
}
ALL_INCLUDERS = {"a_minimal", "direct", "indirect", "method"}


class DirectoryPreprocessor:
    def __init__(self, directory):
        self.directory = directory
        self.expansions = {}
        self.current_sources = []

    def preprocess_sources(self, paths, *, in_base):
        if not in_base:
            self.current_sources += paths
        directory = self.directory / ("base" if in_base else "current")
        outputs = {path: run_command("c++", *PREPROCESSOR_FLAGS, path, cwd=directory).stdout for path in paths}
        return {path: [split_output(output, os.path.normpath, self.expansions)] for path, output in outputs.items()}


def analyze_edit(directory, old, new):
    edited_header = HEADER.replace(old, new)
    assert edited_header != HEADER
    for name, text in FILES.items():
        write_file(directory / "base" / name, text)
        write_file(directory / "current" / name, edited_header if name == "Core.h" else text)
    sources = [name for name in FILES if name.endswith(".cpp")]
    preprocessor = DirectoryPreprocessor(directory)
    request = ImpactRequest({"Core.h": HeaderEdit("Core.h", HEADER, edited_header)}, sources)
    return analyze_includers(request, preprocessor).reasons, preprocessor


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param("namespace at {", "// A comment.\n\nnamespace at {", set(), id="comment"),
        pytest.param("UNUSED 1", "UNUSED 2", set(), id="unused macro"),
        pytest.param('"Base.h"\n', '"Base.h"\n#include "Base.h"\n', set(), id="redundant include"),
        pytest.param("(long x) { return 2 * x", "(long y) { return 2 * y", set(), id="parameter name"),
        pytest.param("  long size_;", "  long size_;\n  long stride() const;", set(), id="new method"),
        pytest.param("inline long", "struct Fresh { long numel(); };\ninline long", set(), id="new class"),
        pytest.param("2 * x", "x + x", {"direct", "indirect"}, id="function body"),
        pytest.param("return size_", "return -size_", {"method"}, id="method body"),
        pytest.param("  long size_;", "  long offset_, size_;", {"method"}, id="data member"),
        pytest.param("fail(x,", "fail(!(x),", {"method"}, id="used macro"),
        pytest.param("inline long", "static_assert(true);\ninline long", ALL_INCLUDERS, id="static_assert"),
        pytest.param("inline long", "inline int operator-(Tensor);\ninline long", ALL_INCLUDERS, id="operator"),
        pytest.param("inline long twice", "long twice", ALL_INCLUDERS, id="external definition"),
        pytest.param("namespace at", "inline namespace at", ALL_INCLUDERS, id="inline namespace"),
    ],
)
def test_edit_affects_only_its_dependents(tmp_path, old, new, expected):
    reasons, _ = analyze_edit(tmp_path, old, new)
    affected_sources = {source for source, reason in reasons.items() if not reason.startswith("checks")}
    assert affected_sources == {f"{name}.cpp" for name in expected}


def test_comment_needs_no_compile(tmp_path):
    assert analyze_edit(tmp_path, "namespace at {", "// A comment.\nnamespace at {")[0] == {}


def test_new_name_is_checked_in_the_includer_with_the_least_context(tmp_path):
    reasons, _ = analyze_edit(tmp_path, "inline long", "inline void fresh() {}\ninline long")
    assert reasons == {"a_minimal.cpp": "checks Core.h"}


def test_includers_with_equal_macros_share_one_preprocessor_run(tmp_path):
    _, preprocessor = analyze_edit(tmp_path, "2 * x", "x + x")
    assert preprocessor.current_sources == ["a_minimal.cpp"]

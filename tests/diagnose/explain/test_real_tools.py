"""Explain the output of real failures of the installed compilers, linkers, CMake and ninja."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import write_file

from torchforge.common.errors import Finding
from torchforge.diagnose.explain import explain_text

EMPTY_MAIN = "int main() { return 0; }\n"
CMAKE_PREAMBLE = "cmake_minimum_required(VERSION 3.31)\nproject(demo NONE)\n"


@pytest.fixture
def explain_command(tmp_path: Path):
    """A function that writes `files` to `tmp_path`, runs `command` there, and returns the findings for its output."""

    def run_and_explain(*command: str, files: dict[str, str] | None = None) -> list[Finding]:
        # The CMake and ninja that are installed with forge take precedence over the system's older ones.
        program = shutil.which(command[0], path=Path(sys.executable).parent) or shutil.which(command[0])
        if program is None:
            pytest.skip(f"needs {command[0]}")
        for name, text in (files or {}).items():
            write_file(tmp_path / name, text)
        result = subprocess.run(
            [program, *command[1:]], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        return explain_text(result.stdout)

    return run_and_explain


def get_kinds(findings: list[Finding]) -> list[str]:
    return [finding.kind for finding in findings]


def test_compile_error_evidence_has_source_line_but_not_command(explain_command):
    flags = "-fdiagnostics-color=always " + "-DPADDING " * 300
    rules = f"rule cxx\n  command = g++ {flags} -c $in -o $out\nbuild mine.o: cxx mine.cpp\n"
    source = "int twice(int value) {\n  return vlaue * 2;\n}\nint later() { return nope; }\n"
    [finding] = explain_command("ninja", files={"build.ninja": rules, "mine.cpp": source})
    assert finding.kind == "compile-error"
    assert "mine.cpp:2:10: error:" in finding.evidence
    assert "return vlaue * 2;" in finding.evidence
    assert not any(text in finding.evidence for text in ("PADDING", "nope", "\x1b"))


@pytest.mark.parametrize(
    ("kind", "source", "flags"),
    [
        ("python-headers-missing", "#include <Python.h>\n", ["-nostdinc", "-I."]),
        ("cuda-dev-headers-missing", "#include <cublas_v2.h>\n", ["-nostdinc", "-I."]),
        ("standard-library-headers-missing", "#include <cstddef>\n", ["-nostdinc", "-I."]),
        ("new-gcc-missing-include", "uint8_t byte;\n", []),
        ("merge-conflict-left", "<" * 7 + " HEAD\n", []),
        ("compiler-flag-unknown", EMPTY_MAIN, ["-fno-such-thing"]),
        ("compiler-too-old", EMPTY_MAIN, ["-std=c++97"]),
        ("compiler-warning", "void f() { int unused; }\n", ["-Wall"]),
        ("compile-error", "void f() { int unused; }\n", ["-Wall", "-Werror"]),
        ("disk-full", EMPTY_MAIN, ["-S", "-o", "/dev/full"]),
    ],
)
def test_recognizes_compiler_error(explain_command, kind, source, flags):
    assert get_kinds(explain_command("g++", "-c", "a.cpp", *flags, files={"a.cpp": source})) == [kind]


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
@pytest.mark.parametrize(
    ("kind", "symbol", "flags"),
    [
        ("undefined-symbol", "mine", []),
        ("blas-link-incomplete", "dgesdd_", []),
        ("nccl-header-library-mismatch", "ncclCommSplit", []),
        ("aarch64-outline-atomics", "__aarch64_cas4_sync", []),
        ("library-not-found", "main", ["-lno_such_library"]),
        ("duplicate-symbol", "main", ["a.c"]),
    ],
)
def test_recognizes_linker_error(explain_command, linker, kind, symbol, flags):
    source = f"int {symbol}(void);\nint main(void) {{ return {symbol}(); }}\n"
    if shutil.which(f"ld.{linker}") is None:
        pytest.skip(f"needs ld.{linker}")
    findings = explain_command("gcc", f"-fuse-ld={linker}", "a.c", *flags, files={"a.c": source})
    if get_kinds(findings) == ["linker-missing"]:
        pytest.skip(f"this gcc cannot use {linker}")
    assert get_kinds(findings) == [kind]


@pytest.mark.parametrize(
    ("kind", "commands"),
    [
        ("submodules-missing", "add_subdirectory(third_party/gloo)"),
        ("submodules-missing", "add_subdirectory(third_party/absent)"),
        ("cmake-too-old", "cmake_minimum_required(VERSION 99.0)"),
        ("torch-cmake-package-not-found", "find_package(Torch REQUIRED NO_DEFAULT_PATH)"),
        ("cmake-package-not-found", "find_package(NoSuchThing REQUIRED)"),
        ("compiler-missing", "set(CMAKE_CXX_COMPILER /no/such/g++)\nenable_language(CXX)"),
        ("project-fatal-message", 'message(FATAL_ERROR "the moon is wrong")'),
        ("python-too-old", 'message(FATAL_ERROR "The moon can only be reached with the help of Python 3.99 or later")'),
        ("cmake-script-error", "if(${UNSET} VERSION_LESS 3)\nendif()"),
    ],
)
def test_recognizes_cmake_error(explain_command, kind, commands):
    files = {"CMakeLists.txt": CMAKE_PREAMBLE + commands, "third_party/gloo/.keep": ""}
    assert get_kinds(explain_command("cmake", "-S", ".", "-B", "build", files=files)) == [kind]


def test_missing_optional_cmake_package_is_not_error(explain_command):
    commands = "find_package(CUDNN CONFIG NO_DEFAULT_PATH)\nfind_package(NCCL)\n"
    findings = explain_command("cmake", "-S", ".", "-B", "build", files={"CMakeLists.txt": CMAKE_PREAMBLE + commands})
    assert {finding.severity for finding in findings} <= {"note"}


def test_recognizes_moved_build_directory(explain_command, tmp_path):
    assert explain_command("cmake", "-S", ".", "-B", "old", files={"CMakeLists.txt": CMAKE_PREAMBLE}) == []
    (tmp_path / "old").rename(tmp_path / "new")
    assert get_kinds(explain_command("cmake", "-S", ".", "-B", "new")) == ["stale-cmake-cache"]


@pytest.mark.nvcc
def test_recognizes_nvcc_errors(explain_command):
    files = {"k.cu": "__global__ void k(int* out) { *out = nope; }\n"}
    assert get_kinds(explain_command("nvcc", "-c", "k.cu", "-arch=sm_20", files=files)) == [
        "gpu-arch-dropped-by-toolkit"
    ]
    [finding] = explain_command("nvcc", "-c", "k.cu")
    assert finding.kind == "compile-error"
    assert "*out = nope;" in finding.evidence


@pytest.mark.parametrize(
    ("kind", "directory", "expected_fix"),
    [
        ("compile-error", "mine", "correct it"),
        ("compile-error", "aten/src/ATen", "forge clean"),
        ("bundled-library-fails", "third_party/kineto", "USE_KINETO=0"),
        ("toolkit-header-bug", "cuda-12.4/include", "another CUDA release"),
        ("torch-headers-rejected", "env/lib/python3.11/site-packages/torch/include", "this PyTorch supports"),
        ("system-header-error", "miniconda3/include", "package that owns the file"),
    ],
)
def test_fix_depends_on_owner_of_failing_file(explain_command, tmp_path, kind, directory, expected_fix):
    files = {"a.cpp": '#include "outer.h"\n', "outer.h": "#include <bad.h>\n", f"{directory}/bad.h": "int x = ;\n"}
    [finding] = explain_command("g++", "-fsyntax-only", f"-I{tmp_path / directory}", "a.cpp", files=files)
    assert finding.kind == kind
    assert expected_fix in finding.fix
    assert "from a.cpp:1" in finding.evidence


def test_template_error_is_attributed_to_use_site(explain_command):
    header = "template <class T> int size(T t) { return t.size(); }\n"
    header += "template <class T> int twice(T t) { return 2 * size(t); }\n"
    files = {"cuda-12.4/include/lib.h": header, "a.cpp": "#include <lib.h>\n\nint n = twice(1);\n"}
    [finding] = explain_command("g++", "-fsyntax-only", "-Icuda-12.4/include", "a.cpp", files=files)
    assert finding.kind == "compile-error"
    assert "If you changed `a.cpp`" in finding.fix
    assert re.search(r"a.cpp:3:.*required from here", finding.evidence)


def test_recognizes_installed_program_that_cannot_start(explain_command, tmp_path):
    files = {"conda/bin/main.c": "int f(void);\nint main(void) { return f(); }\n", "conda/lib/f.c": "int NAME() {}\n"}
    script = """
        gcc -shared -fPIC -DNAME=f conda/lib/f.c -o conda/lib/libf.so
        gcc conda/bin/main.c -Lconda/lib -lf -Wl,-rpath,"$PWD/conda/lib" -o conda/bin/cmake
        gcc -shared -fPIC -DNAME=g conda/lib/f.c -o conda/lib/libf.so
        "$PWD/conda/bin/cmake"
    """
    [finding] = explain_command("sh", "-c", script, files=files)
    assert finding.kind == "broken-host-installation"
    assert "TORCH_API" not in finding.fix


ERROR_LIKE_TEXT = "a.cpp:1:1: fatal error: Python.h: No such file or directory; RuntimeError: No space left on device"


@pytest.mark.parametrize("style", ["-fdiagnostics-show-line-numbers", "-fno-diagnostics-show-line-numbers"])
def test_source_quoted_by_compiler_warning_is_not_error(explain_command, style):
    source = f'[[deprecated("{ERROR_LIKE_TEXT}")]] void f();\nvoid g() {{ f(); auto unused = "{ERROR_LIKE_TEXT}"; }}\n'
    source += f"#warning {ERROR_LIKE_TEXT}\n"
    assert get_kinds(explain_command("g++", "-fsyntax-only", "-Wall", style, "a.cpp", files={"a.cpp": source})) == [
        "compiler-warning"
    ]


def test_source_quoted_by_python_is_not_error(explain_command):
    script = f'import warnings\nwarnings.warn("old" or "{ERROR_LIKE_TEXT}")\n'
    assert explain_command(sys.executable, "a.py", files={"a.py": script}) == []
    script += f'raise RuntimeError("the moon is wrong" or "{ERROR_LIKE_TEXT}")\n'
    [finding] = explain_command(sys.executable, "a.py", files={"a.py": script})
    assert finding.kind == "project-fatal-message"
    assert finding.cause.endswith(": the moon is wrong")
    assert 'a.py", line 3' in finding.evidence

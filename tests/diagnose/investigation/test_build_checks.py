"""Causes that are checked against a real CMake build."""

import sys
from pathlib import Path

import pytest
from support import run_command, write_file

from torchforge.diagnose.explain import explain_text
from torchforge.diagnose.explain.refinement import UNSURE_SENTENCE

CMAKE = Path(sys.executable).with_name("cmake")
NINJA = Path(sys.executable).with_name("ninja")
FILES = {
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.24)
project(demo CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
option(BUILD_LAZY "Build the lazy backend" ON)
option(USE_OTHER "Use another feature" ON)
add_library(torch_cuda OBJECT torch/csrc/comm.cpp)
target_include_directories(torch_cuda SYSTEM PRIVATE "nccl home/include")
add_library(nccl_ep OBJECT torch/csrc/comm.cpp)
add_library(cudnn_user OBJECT torch/csrc/conv.cpp)
if(BUILD_LAZY)
  set(lazy_sources torch/csrc/lazy/backend.cpp)
endif()
foreach(name lazy unlisted hidden)
  add_executable(${name} torch/csrc/main.cpp torch/csrc/hidden.cpp ${lazy_sources})
  target_compile_definitions(${name} PRIVATE CALLED=init_${name})
endforeach()
""",
    "nccl home/include/nccl.h": "",
    "torch/csrc/comm.cpp": "#include <nccl.h>\n",
    "torch/csrc/conv.cpp": "#include <cudnn_absent.h>\n",
    "torch/csrc/main.cpp": "namespace torch::lazy { void CALLED(); }\nint main() {\n  torch::lazy::CALLED();\n}\n",
    "torch/csrc/lazy/backend.cpp": "namespace torch::lazy {\nvoid init_lazy() {}\n}\n",
    "torch/csrc/unlisted.cpp": "namespace torch {\nnamespace lazy {\nvoid init_unlisted() {\n}\n}\n}\n",
    "torch/csrc/hidden.cpp": "namespace torch::lazy {\nvoid init_hidden(int) {}\n}\n",
    "torch/csrc/a_namesake.cpp": "namespace other {\nvoid init_lazy() {}\n}\n",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        write_file(root / name, text)
    run_command("git", "init", "-q", root)
    options = ("-DBUILD_LAZY=0", "-DUSE_OTHER=0", "-DCMAKE_CXX_FLAGS=-nostdinc -I.", f"-DCMAKE_MAKE_PROGRAM={NINJA}")
    run_command(CMAKE, "-S", root, "-B", root / "build", "-GNinja", *options)
    return root


def build_target(root, target):
    return run_command(NINJA, "-C", root / "build", target, check=False).stdout


def test_header_of_another_target_is_not_reported_as_uninstalled(root):
    log = build_target(root, "nccl_ep")
    [unverified] = explain_text(log)
    assert unverified.cause == f"Most likely NCCL was not found. {UNSURE_SENTENCE}"
    [finding] = explain_text(log, root, root / "build")
    assert finding.kind == "target-lacks-include-dir"
    assert f"exists in {root}/nccl home/include" in finding.cause
    assert finding.cause.endswith("the target `nccl_ep`.")
    assert f"CPATH='{root}/nccl home/include' forge configure" in finding.fix


def test_absent_header_confirms_cause(root):
    [finding] = explain_text(build_target(root, "cudnn_user"), root, root / "build")
    assert finding.cause == "cuDNN, or one of its parts, was not found."


def test_header_on_include_path_is_reported_as_existing(root):
    log = build_target(root, "nccl_ep").replace("nccl_ep.dir", "torch_cuda.dir")
    [finding] = explain_text(log, root, root / "build")
    assert "now exists" in finding.cause


@pytest.mark.parametrize(("target_name", "build_name"), [("foreign", "build"), ("nccl_ep", "unconfigured")])
def test_step_that_build_lacks_stays_unsure(root, target_name, build_name):
    log = build_target(root, "nccl_ep").replace("nccl_ep.dir", f"{target_name}.dir")
    assert explain_text(log, root, root / build_name) == explain_text(log)


def test_names_option_that_excludes_definition(root):
    import_log = f"ImportError: {root}/torch/lib/libtorch_python.so: undefined symbol: _ZN5torch4lazy9init_lazyEv"
    assert explain_text(import_log)[0].cause.endswith(UNSURE_SENTENCE)
    for log in (import_log, build_target(root, "lazy")):
        [finding] = explain_text(log, root, root / "build")
        assert finding.kind == "option-off-leaves-undefined-symbol"
        assert "torch/csrc/lazy/backend.cpp, which `BUILD_LAZY=OFF` excludes" in finding.cause
        assert "-D BUILD_LAZY=ON" in finding.fix


def test_library_of_another_build_stays_unsure(root):
    log = "ImportError: /opt/other/torch/lib/libtorch_python.so: undefined symbol: _ZN5torch4lazy9init_lazyEv"
    [finding] = explain_text(log, root, root / "build")
    assert finding.cause.endswith(UNSURE_SENTENCE)
    assert "BUILD_LAZY=OFF" in finding.evidence


def test_unlisted_source_is_not_attributed_to_option(root):
    [finding] = explain_text(build_target(root, "unlisted"), root, root / "build")
    assert finding.cause.endswith("torch/csrc/unlisted.cpp, which this build does not compile.")
    assert finding.evidence.endswith("BUILD_LAZY=OFF USE_OTHER=OFF")


def test_compiled_definition_stays_unsure(root):
    [finding] = explain_text(build_target(root, "hidden"), root, root / "build")
    assert finding.cause.endswith(UNSURE_SENTENCE)
    assert "hidden.cpp defines a function of this name" in finding.evidence

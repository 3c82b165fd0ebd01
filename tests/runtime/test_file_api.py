"""Tests of the File API reader and of `InstallRules`, which is built on it, against replies from a real CMake."""

import os

import pytest
from support import run_command, write_file

from torchforge.discovery.tools import find_tools
from torchforge.runtime.file_api import FileApiReply, InvalidReplyError, remove_corrupt_reply_files
from torchforge.runtime.incremental.configure_globs import ConfigureGlob, read_configure_globs
from torchforge.runtime.steps.install_rules import NO_SOURCE, InstallRules

LISTFILE = r"""
cmake_minimum_required(VERSION 3.31)
project(sample NONE)
cmake_file_api(QUERY API_VERSION 1 CODEMODEL 2.3 CMAKEFILES 1.1)
file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${CMAKE_SOURCE_DIR}" *.h)
file(GLOB_RECURSE nested_headers CONFIGURE_DEPENDS "tree/../tree/*.h")
install(FILES ${headers} DESTINATION include)
install(FILES a.h RENAME renamed.h DESTINATION "${CMAKE_SOURCE_DIR}/absolute")
install(DIRECTORY tree DESTINATION named)
install(DIRECTORY tree/ DESTINATION contents)
add_library(interface INTERFACE)
target_sources(interface INTERFACE FILE_SET HEADERS BASE_DIRS tree FILES tree/nested/b.h)
install(TARGETS interface EXPORT sample FILE_SET HEADERS DESTINATION file_set)
install(EXPORT sample DESTINATION share)
install(SCRIPT script.cmake)
install(CODE "execute_process(COMMAND sh \"${CMAKE_SOURCE_DIR}/wrap.sh\" first)")
add_subdirectory(excluded EXCLUDE_FROM_ALL)
file(WRITE "${CMAKE_BINARY_DIR}/forge/install-directories.txt" "${CMAKE_BINARY_DIR}\n")
"""


def run_cmake(root):
    tools = find_tools(os.environ)
    options = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools.ninja.path}", f"-DCMAKE_INSTALL_PREFIX={root}/package"]
    run_command(tools.cmake.path, "-S", root, "-B", root / "build", *options)


def read_install_rules(root):
    return InstallRules(f"{root}/build", str(root), "package")


@pytest.fixture
def root(tmp_path):
    write_file(tmp_path / "CMakeLists.txt", LISTFILE)
    write_file(tmp_path / "excluded/CMakeLists.txt", "install(FILES a.h DESTINATION include)\n")
    write_file(tmp_path / "script.cmake", f'include("{tmp_path}/included.cmake")\n')
    for name in ("a.h", "excluded/a.h", "tree/nested/b.h", "included.cmake", "wrap.sh"):
        write_file(tmp_path / name)
    run_cmake(tmp_path)
    return tmp_path


def test_reads_configure_inputs_and_globs_as_absolute_paths(root):
    reply = FileApiReply(f"{root}/build")
    assert {f"{root}/CMakeLists.txt", f"{root}/excluded/CMakeLists.txt"} <= reply.read_configure_inputs()
    assert sorted(read_configure_globs(f"{root}/build")) == [
        ConfigureGlob(f"{root}/*.h", False, [f"{root}/a.h"]),
        ConfigureGlob(f"{root}/tree/../tree/*.h", True, [f"{root}/tree/nested/b.h"]),
    ]


def test_finds_source_of_every_installed_file(root):
    run_command(find_tools(os.environ).cmake.path, "--install", root / "build")
    rules = read_install_rules(root)
    installed_files = (root / "build/install_manifest.txt").read_text().splitlines()
    sources = {os.path.relpath(path, root): rules.find_source(path) for path in installed_files}
    assert sources.pop("package/share/sample.cmake").startswith(f"{root}/build/CMakeFiles/Export/")
    assert sources == {
        "package/include/a.h": f"{root}/a.h",
        "absolute/renamed.h": f"{root}/a.h",
        "package/named/tree/nested/b.h": f"{root}/tree/nested/b.h",
        "package/contents/nested/b.h": f"{root}/tree/nested/b.h",
        "package/file_set/nested/b.h": f"{root}/tree/nested/b.h",
    }
    assert rules.find_source(f"{root}/package/contents/other.h") == NO_SOURCE


def test_finds_scripts_that_install_runs(root):
    assert set(read_install_rules(root).scripts) == {
        f"{root}/script.cmake",
        f"{root}/included.cmake",
        f"{root}/wrap.sh",
    }


def test_logic_digest_changes_with_install_code_and_scripts(root):
    digests = [read_install_rules(root).logic_digest]
    write_file(root / "wrap.sh", "true\n")
    digests.append(read_install_rules(root).logic_digest)
    write_file(root / "CMakeLists.txt", LISTFILE.replace("first", "second"))
    run_cmake(root)
    digests.append(read_install_rules(root).logic_digest)
    assert len(set(digests)) == 3


def test_cmake_rewrites_corrupt_reply_file_after_its_removal(root):
    (directory_reply,) = root.glob("build/.cmake/api/v1/reply/directory-.-*")
    os.truncate(directory_reply, 20)
    with pytest.raises(InvalidReplyError, match="not valid JSON"):
        read_install_rules(root)
    remove_corrupt_reply_files(f"{root}/build")
    run_cmake(root)
    assert read_install_rules(root).scripts

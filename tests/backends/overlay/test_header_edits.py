"""Seeded programs with an edited header give the same results over the wheel as after a full rebuild.

FORGE_TEST_PROGRAMS sets the number of programs, and FORGE_TEST_SEED the first seed.
"""

import json
import os
import shutil
from itertools import batched
from pathlib import Path

import mini_torch
import pytest
from cxx_programs import EDITS, Program, generate_program
from support import run_command, write_file

from torchforge.backends.overlay.engine.analysis import affected_sources
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.backends.overlay.engine.pipeline import preview_plan
from torchforge.runtime.workspace import read_cmake_cache

pytestmark = pytest.mark.slow
FIRST_SEED = int(os.environ.get("FORGE_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FORGE_TEST_PROGRAMS", len(EDITS))))
# The miniature wheel's registry has 32 entries.
PROGRAMS_PER_WHEEL = 22


def install_programs(root, programs, base_objects, directory):
    """Compile `programs` as they are in `root`, install a wheel with them in `directory`, and return its Python."""
    names = [name for program in programs for name in program.files if name.endswith(".cpp")]
    directory.mkdir()
    flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", *mini_torch.FLAGS, f"-I{root}"]
    run_command("c++", *flags, "-c", *(root / mini_torch.NATIVE / name for name in names), cwd=directory)
    objects = dict(base_objects)
    objects["lib/libtorch_cpu.so"] = [*objects["lib/libtorch_cpu.so"], *sorted(directory.glob("*.o"))]
    return mini_torch.install_wheel(directory / "env", root, objects)


def write_sources(root, files):
    for name, text in files.items():
        write_file(root / mini_torch.NATIVE / name, text)


def call_operators(python, names):
    code = f"import json, torch; print(json.dumps([torch.call(name, 3) for name in {names!r}]))"
    return json.loads(run_command(python, "-c", code, cwd="/").stdout)


def read_config(project):
    build_dir = project.root / "build/wheel"
    return OverlayConfig.from_cmake_cache(project.root, build_dir, read_cmake_cache(build_dir))


def list_planned_sources(project):
    return {Path(path).name for path in preview_plan(read_tree(read_config(project))).overlaid_sources}


@pytest.mark.parametrize("seeds", list(batched(SEEDS, PROGRAMS_PER_WHEEL, strict=False)), ids=lambda seeds: seeds[0])
def test_overlay_equals_full_rebuild(seeds, clone, mini_wheel, tmp_path, monkeypatch):
    programs = list(map(generate_program, seeds))
    names = [program.name for program in programs]
    for program in programs:
        write_sources(clone.root, program.files)
    clone.commit_all()
    clone.run_git("tag", "--force", "v2.6.0")
    clone.python = install_programs(clone.root, programs, mini_wheel.objects, tmp_path / "stock")
    clone.run_forge("configure", "--preset", "wheel")

    # Each edit alone goes through the prefilter, which forge otherwise uses only for a header with many includers.
    monkeypatch.setattr(affected_sources, "_MAX_UNFILTERED_SOURCES", 0)
    planned_sources = set()
    for program in programs:
        write_sources(clone.root, program.edited_files)
        planned_sources |= list_planned_sources(clone)
        write_sources(clone.root, {name: program.files[name] for name in program.edited_files})

    for program in programs:
        write_sources(clone.root, program.edited_files)
    expected = call_operators(install_programs(clone.root, programs, mini_wheel.objects, tmp_path / "rebuilt"), names)
    changed_sources = {
        f"{file.stem}.cpp"
        for file in tmp_path.glob("stock/*.o")
        if file.read_bytes() != (tmp_path / "rebuilt" / file.name).read_bytes()
    }
    assert changed_sources
    assert changed_sources - planned_sources == set()
    assert dict(zip(names, clone.call_operators(*names), strict=True)) == dict(zip(names, expected, strict=True))


def test_file_saved_during_base_analysis_does_not_corrupt_it(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    clone.run_forge("configure", "--preset", "wheel")
    shutil.rmtree(tmp_path / "cache/torchforge/overlay")
    tree = read_tree(read_config(clone))
    assert tree.differences == {}
    clone.replace_text(mini_torch.KERNEL, "#include <ATen/native/Factor.h>\n", "")
    preview_plan(tree)
    clone.run_git("checkout", mini_torch.KERNEL)
    clone.replace_text(f"{mini_torch.NATIVE}/Factor.h", "return 2", "return 5")
    assert clone.call_operators("scale") == [15]


def test_headers_with_equal_content_do_not_look_edited(clone, mini_wheel, tmp_path):
    stub = "#pragma once\nstruct Object;\n"
    includes = '#include "Stub.h"\n#include "StubCopy.h"\n#include "Edited.h"\n'
    files = {"Stub.h": stub, "StubCopy.h": stub, "Edited.h": "#pragma once\n", "Checker.cpp": '#include "Edited.h"\n'}
    files["Bystander.cpp"] = f"{includes}Object* get_object() {{ return nullptr; }}\n"
    write_sources(clone.root, files)
    os.utime(clone.root / mini_torch.NATIVE / "StubCopy.h", (1, 1))
    clone.commit_all()
    clone.run_git("tag", "--force", "v2.6.0")
    clone.python = install_programs(clone.root, [Program("", files, {})], mini_wheel.objects, tmp_path / "stock")
    clone.run_forge("configure", "--preset", "wheel")
    write_sources(clone.root, {"Edited.h": "#pragma once\ninline int get_new_value() { return 1; }\n"})
    assert list_planned_sources(clone) == {"Checker.cpp"}

"""Seeded edits of function bodies give the same results under `wheel-dev` as after a compile of the whole source.

FORGE_TEST_SOURCES sets the number of sources, and FORGE_TEST_SEED the first seed.
"""

import os

import pytest
from cxx_sources import SUBJECTS, generate_versions
from mini_torch import HELPERS, SOURCES
from support import run_command, write_file

pytestmark = pytest.mark.slow
FIRST_SEED = int(os.environ.get("FORGE_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FORGE_TEST_SOURCES", "1")))
EDIT_COUNT = 3
# Each probe runs twice, so that a second copy of a variable shows. The registry aborts if a name is registered twice.
INDEXES = list(range(len(SUBJECTS))) * 2
REGISTRATION = 'static c10::Register probe_op("probe", run_probe);\n'
MAIN = """#include <initializer_list>
#include <stdio.h>
int main() { for (long index : {INDEXES}) printf("%ld ", run_probe(index)); }
""".replace("INDEXES", ", ".join(map(str, INDEXES)))


def run_whole_source(text, compiler, root, directory):
    source = write_file(directory / "whole.cpp", text + MAIN)
    run_command(compiler, "-std=c++20", "-w", f"-I{root}", f"-I{root}/aten/src", source, "-o", directory / "whole")
    return list(map(int, run_command(directory / "whole").stdout.split()))


def test_overlay_equals_whole_compile(clone, tmp_path):
    result = clone.run_forge("configure", "--preset", "wheel-dev")
    if "was chosen" not in result.stdout + result.stderr:
        pytest.skip("needs Clang with its OpenMP runtime")
    clang = clone.read_presets()["configurePresets"][0]["cacheVariables"]["FORGE_CLANG"]
    methods = []
    for seed in SEEDS:
        for version in generate_versions(seed, EDIT_COUNT):
            text = SOURCES[HELPERS] + version
            write_file(clone.root / HELPERS, text + REGISTRATION)
            actual = clone.evaluate_with_torch(f"[torch.call('probe', index) for index in {INDEXES}]")
            assert actual == run_whole_source(text, clang, clone.root, tmp_path), f"seed {seed}"
            methods += [path.read_text() for path in clone.root.glob("build/wheel-dev/overlay/incremental/*/method")]
    assert any(method.startswith("partial") for method in methods), methods

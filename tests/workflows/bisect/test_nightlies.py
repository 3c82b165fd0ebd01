"""The nightly stage of `forge bisect`, with a local upstream repository and package index."""

import json
import platform
from datetime import date, timedelta

import mini_torch
import pytest
from support import write_file
from upstream import GitRepository, LocalIndex, find_site_packages, read_torch_files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="the overlay needs x86-64")]

GREETING_MODULE = "torch/nn/__init__.py"
COMMIT_COUNT = 16
COMMITS_PER_DAY = 4
FIRST_BAD_NUMBER = 11
EDITS_BY_COMMIT_NUMBER = {
    # The overlay refuses this edit, so this commit and the next need the following nightly as their base.
    10: {f"{mini_torch.NATIVE}/native_functions.yaml": "- func: other\n"},
    FIRST_BAD_NUMBER: {GREETING_MODULE: "greeting = 'goodbye'\n"},
}


def create_history(upstream, index, wheel_files):
    """Add commits to `upstream`, and a nightly for each day to `index`. Return the number of each commit, by hash."""
    commit_numbers = {}
    for number in range(1, COMMIT_COUNT + 1):
        commit = upstream.commit_files({"notes.txt": str(number), **EDITS_BY_COMMIT_NUMBER.get(number, {})})
        commit_numbers[commit] = number
        if number % COMMITS_PER_DAY == 0:
            day = date(2025, 1, 1) + timedelta(days=number // COMMITS_PER_DAY)
            files = wheel_files | {GREETING_MODULE: (upstream.root / GREETING_MODULE).read_bytes()}
            index.publish_wheel(f"2.6.0.dev{day:%Y%m%d}+cpu", upstream.create_nightly_commit(day), files)
    return commit_numbers


def test_bisect_tests_nightlies_then_overlays_remaining_commits(tmp_path):
    upstream = GitRepository(mini_torch.create_checkout(tmp_path / "upstream").root)
    python = mini_torch.install_wheel(
        tmp_path / "env", upstream.root, mini_torch.build_objects(upstream.root, tmp_path)
    )
    site_packages = find_site_packages(python)
    # pip reads every visible distribution, and from Python 3.15 on, one without METADATA is an error.
    metadata = "Metadata-Version: 2.1\nName: torch\nVersion: 2.6.0+cpu\n"
    write_file(site_packages / "torch-2.6.0+cpu.dist-info/METADATA", metadata)
    index = LocalIndex(tmp_path / "index")
    commit_numbers = create_history(upstream, index, read_torch_files(python))
    clone = GitRepository.from_clone(upstream, tmp_path / "clone", python=python)
    clone.run_forge("configure", "--preset", "wheel")
    # Like pytest, this script names the target Python in its shebang, yet it must import the nightly.
    script = f"#!{python}\nimport torch\nassert (torch.greeting, torch.call('scale', 1)) == ('hello', 2)\n"
    write_file(python.with_name("check"), script).chmod(0o755)
    installed_packages = sorted(site_packages.iterdir())

    arguments = ("--json", "--nightly-index", index.url, "v2.6.0", "HEAD", "--", "check")
    document = json.loads(clone.run_forge("bisect", *arguments, **index.environment).stdout)

    assert commit_numbers[document["first_bad"]] == FIRST_BAD_NUMBER
    steps = [
        (commit_numbers[step["commit"]], step["is_nightly"], step["built_with"], step["verdict"])
        for step in document["steps"]
    ]
    assert steps == [
        (8, True, "torch 2.6.0.dev20250103+cpu", "good"),
        (12, True, "torch 2.6.0.dev20250104+cpu", "bad"),
        (10, False, "torch 2.6.0.dev20250104+cpu", "good"),
        (11, False, "torch 2.6.0.dev20250104+cpu", "bad"),
    ]
    assert sorted(site_packages.iterdir()) == installed_packages
    assert not list(clone.root.glob(".forge/sides/bisect/nightlies/*"))

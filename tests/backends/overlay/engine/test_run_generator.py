"""The script that runs a checkout's code generator under the target Python."""

import json
import sys
from pathlib import Path

import mini_torchgen
import pytest
import yaml
from support import run_command, write_file

import torchforge

SCRIPT = "torchforge/backends/overlay/engine/support/run_generator.py"
BASE_SCHEMAS = mini_torchgen.FILES[mini_torchgen.SCHEMAS]


def run_generator(directory, name, arguments, *, package_parent=Path(torchforge.__file__).parents[1], **fields):
    """Run a generator on `directory`/checkout. Return the digests of its outputs, and the lines that it printed."""
    output_directory = directory / f"{name}.partial"
    request = {
        "key": "",
        "edits": {},
        "checkout": str(directory / "checkout"),
        "base_commit": "",
        "shared_stamp": str(directory / "shared/aten.json"),
        "reuses_base": False,
        "source_directory": str(directory / "checkout"),
        "output_directory": str(output_directory),
        "checked_headers": "",
        "yaml_directory": str(package_parent / "yaml"),
        "arguments": [*arguments, str(output_directory)],
        **fields,
    }
    request_path = write_file(directory / f"{name}.request", json.dumps(request))
    # With -S, the interpreter has no PyYAML of its own.
    result = run_command(sys.executable, "-E", "-S", package_parent / SCRIPT, request_path)
    return json.loads((directory / f"{name}.outputs").read_text()), result.stdout.splitlines()


def run_torchgen(directory, name, **fields):
    return run_generator(directory, name, ["-m", "torchgen.gen"], **fields)


def run_torchgen_on_base(directory, name):
    return run_torchgen(directory, name, base_commit="HEAD", source_directory=str(directory / "sources"))


@pytest.fixture(scope="module")
def recorded_directory(tmp_path_factory):
    """A directory with a checkout of `mini_torchgen` and the shared run on its commit."""
    directory = tmp_path_factory.mktemp("torchgen")
    for path, text in mini_torchgen.FILES.items():
        write_file(directory / "checkout" / path, text)
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "base"]):
        run_command("git", *arguments, cwd=directory / "checkout")
    run_torchgen_on_base(directory, "base")
    return directory


@pytest.mark.parametrize(
    ("schemas", "expected_calls"),
    [
        pytest.param(BASE_SCHEMAS, [], id="no edit"),
        pytest.param(f"tan x tan_cpu\n{BASE_SCHEMAS}", ["declare tan", "register tan"], id="new operator"),
        pytest.param(BASE_SCHEMAS.replace("sin x sin_cpu\n", ""), [], id="removed operator"),
        pytest.param(BASE_SCHEMAS.replace(" unary", ""), ["declare abs", "register abs"], id="tag"),
        pytest.param(BASE_SCHEMAS.replace("abs_cpu", "abs_fast"), ["register abs"], id="renamed kernel"),
        pytest.param(BASE_SCHEMAS.replace(" - ", " neg_cpu "), ["register neg"], id="new kernel"),
    ],
)
def test_run_for_changed_operators_equals_full_run(recorded_directory, schemas, expected_calls):
    write_file(recorded_directory / "checkout" / mini_torchgen.SCHEMAS, schemas)
    full_digests, _ = run_torchgen(recorded_directory, "full")
    digests, calls = run_torchgen(recorded_directory, "edit", reuses_base=True)
    assert digests == {path: digest for path, digest in full_digests.items() if "Everything" not in path}
    assert calls == expected_calls
    base_digests = json.loads((recorded_directory / "base.outputs").read_text())
    for path, digest in digests.items():
        if digest != base_digests.get(path):
            assert (recorded_directory / "edit" / path).read_text() == (recorded_directory / "full" / path).read_text()


def test_base_output_is_copied_unless_it_is_corrupt(recorded_directory):
    digests, calls = run_torchgen_on_base(recorded_directory, "second")
    assert calls == []
    write_file(recorded_directory / "shared/aten/abs.h", "corrupt")
    assert run_torchgen_on_base(recorded_directory, "third")[0] == digests
    assert (recorded_directory / "third/abs.h").read_text() == (recorded_directory / "second/abs.h").read_text()


def test_generator_imports_yaml_from_the_site_packages_that_contain_forge(tmp_path):
    site_packages = tmp_path / "site-packages"
    site_packages.mkdir()
    for package in (torchforge, yaml):
        (site_packages / package.__name__).symlink_to(Path(package.__file__).parent)
    generator = "import pathlib, sys, yaml\npathlib.Path(sys.argv[1], 'a.h').write_text(yaml.safe_load('a: b')['a'])\n"
    write_file(tmp_path / "checkout/generate.py", generator)
    run_generator(tmp_path, "edit", ["generate.py"], package_parent=site_packages)
    assert (tmp_path / "edit/a.h").read_text() == "b"

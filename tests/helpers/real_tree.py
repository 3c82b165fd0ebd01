"""A copy of a real PyTorch checkout, with the Python that has its wheel."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import ExampleProject, run_command

_INHERITED_VARIABLES = ("CPATH", "MAX_JOBS", "CCACHE_DIR")
_GENERATED_ENTRIES = ("build", ".forge", "CMakePresets.json", "CMakeUserPresets.json", "compile_commands.json")


def get_required_path(environment, variable):
    if not environment.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(environment[variable])


def list_generated_entries(root):
    """Return the top-level names that forge generates in `root`. Current trees track a CMakePresets.json."""
    tracked = run_command("git", "ls-files", "--", "CMakePresets.json", cwd=root, check=False).stdout.split()
    return set(_GENERATED_ENTRIES).difference(tracked)


class RealTree(ExampleProject):
    @classmethod
    @contextmanager
    def create_copy(cls, shell, root):
        source, python = (get_required_path(shell, name) for name in ("FORGE_REAL_TREE", "FORGE_WHEEL_PYTHON"))
        root.mkdir()
        generated = list_generated_entries(source)
        run_command("cp", "-a", *(entry for entry in source.iterdir() if entry.name not in generated), root)
        tree = cls(root.resolve(), python)
        tree.shell = {name: shell[name] for name in _INHERITED_VARIABLES if name in shell}
        tree.release = tree.run_git("rev-parse", "HEAD").strip()
        yield tree
        shutil.rmtree(root)

    def get_environment(self, **variables):
        return super().get_environment(**self.shell | variables)

    def configure(self, preset, *arguments):
        self.run_forge("configure", "--preset", preset, "--python", self.python, *arguments)

    def run_forge_and_print(self, *arguments, **options):
        result = self.run_forge(*arguments, **options)
        print(f"\n$ forge {' '.join(arguments)}\n{result.stderr}{result.stdout}")
        return result

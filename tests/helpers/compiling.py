"""Run the compiler launcher without CMake, with a real compiler and ccache."""

import shutil
import sys
import time
from typing import NamedTuple

import pytest
from support import REPOSITORY, run_command, write_file, write_script

from torchforge.presets.launcher import _CCACHE_SETTINGS

DEPFILE_OPTIONS = ("-MD", "-MT", "a.o", "-MF", "a.d")

# How an object was produced.
CACHE_HIT = "cache hit"
WITH_PCH = "compiled with a PCH"
WITHOUT_PCH = "compiled without a PCH"

_LAUNCHER = (sys.executable, "-E", "-S", REPOSITORY / "torchforge/runtime/run.py", "launcher.compile")
_COMPILER_FAMILIES = {"g++": "gcc", "clang++": "clang"}
_TIMESTAMP_GRANULARITY_SECONDS = 0.03


class ProgramResult(NamedTuple):
    exit_status: int
    compile_mode: str


class LauncherProject:
    """A checkout with the include directories `first` and `include`, and a compiler wrapper that logs its arguments."""

    def __init__(self, root, cache_directory, compiler="g++", *, precompile=False, preset="dev"):
        self.root = root
        self.cache_directory = cache_directory
        self.build_dir = root / "build" / preset
        (self.build_dir / "forge").mkdir(parents=True, exist_ok=True)
        self.source_number = 0
        self.flags = [f"-I{root}/first", f"-I{root}/include"]
        self.settings = {**_CCACHE_SETTINGS, "CCACHE_BASEDIR": root, "CCACHE_DIR": cache_directory}
        if compiler in _COMPILER_FAMILIES:
            self.settings["FORGE_COMPILER"] = _COMPILER_FAMILIES[compiler]
        if precompile:
            self.settings["FORGE_PRECOMPILE"] = root
        self.compiler = write_script(root / compiler, f'echo "$*" >> calls\nexec {_find_compiler(compiler)} "$@"')

    def write_header(self, name, text, directory="include"):
        write_file(self.root / directory / name, text)
        # The launcher does not trust a file whose timestamp is in the current tick of the file system's clock.
        time.sleep(_TIMESTAMP_GRANULARITY_SECONDS)

    def compile_source(
        self,
        text,
        *flags,
        new_source=True,
        check=True,
        output_options=(*DEPFILE_OPTIONS, "-o", "a.o", "-c"),
        suffix="cpp",
    ):
        """Compile `text` to `a.o`. With `new_source` false, it has the previous file name and can be a cache hit."""
        if new_source:
            self.source_number += 1
        source = write_file(self.root / f"{self.source_number}.{suffix}", text)
        write_file(self.build_dir / "calls")
        settings = [f"{name}={value}" for name, value in self.settings.items()]
        command = [self.compiler, *self.flags, *flags, *output_options, source]
        return run_command(*_LAUNCHER, *settings, "--", "ccache", *command, cwd=self.build_dir, check=check)

    def run_program(self, text, *flags, **options):
        """Compile `text` as `compile_source` does, expecting no diagnostics. Then link and run it."""
        assert self.compile_source(text, *flags, **options).stderr == ""
        run_command("gcc", "a.o", cwd=self.build_dir)
        return ProgramResult(run_command("./a.out", cwd=self.build_dir, check=False).returncode, self.compile_mode)

    @property
    def compiler_calls(self):
        """The arguments of each compiler process that the last compile started."""
        return (self.build_dir / "calls").read_text().splitlines()

    @property
    def compile_mode(self):
        """How the last object was produced."""
        compiles = [call for call in self.compiler_calls if " -c " in call]
        if not compiles:
            return CACHE_HIT
        return WITH_PCH if " -include" in compiles[-1] else WITHOUT_PCH


def _find_compiler(name):
    for candidate in (name, *(f"{name}-{version}" for version in range(30, 15, -1))):
        path = shutil.which(candidate)
        if path:
            return path
    return pytest.skip(f"needs {name}")

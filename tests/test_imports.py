"""What each part of forge may import. import-linter checks the order of the packages."""

import sys

from support import REPOSITORY, run_command

IMPORT_RUNTIME = """
import importlib, pkgutil, sys, torchforge.runtime as runtime
for module in pkgutil.walk_packages(runtime.__path__, "torchforge.runtime."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_no_op_build_imports_no_slow_module():
    code = "import sys, torchforge.cli.commands.build, torchforge.backends.source.backend; print(*sys.modules)"
    slow_modules = {"rich", "elftools", "psutil", "packaging", "platformdirs", "torch", "torchforge.resolve.plan"}
    assert slow_modules.isdisjoint(run_command(sys.executable, "-c", code).stdout.split())


def test_runtime_imports_only_the_standard_library():
    loaded = run_command(sys.executable, "-S", "-c", IMPORT_RUNTIME, cwd=REPOSITORY).stdout.split()
    assert "torchforge.runtime.launcher.compile" in loaded
    assert {name.split(".")[1] for name in loaded if name.startswith("torchforge.")} == {"runtime"}

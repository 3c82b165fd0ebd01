import os

from support import write_file

from torchforge.runtime.incremental.scripts import ScriptFinder


def test_follows_imports_within_checkout(tmp_path):
    write_file(tmp_path / "gen/main.py", "import os, tools.a as a\nfrom . import (\n  b,  # c\n)\nimport torch\n")
    write_file(tmp_path / "tools/a.py", "def f():\n    from gen.d import name\n")
    for name in ("gen/__init__.py", "gen/b.py", "gen/c.py", "gen/d.py", "torch/__init__.py"):
        write_file(tmp_path / name)
    inputs = ScriptFinder(str(tmp_path), "torch").find_command_inputs(f"cd {tmp_path} && python -m gen.main", "/")
    relative_inputs = sorted(os.path.relpath(path, tmp_path) for path in inputs)
    assert relative_inputs == ["gen/__init__.py", "gen/b.py", "gen/d.py", "gen/main.py", "tools/a.py"]


def test_configure_dependency_that_is_a_directory_has_no_inputs(tmp_path):
    assert ScriptFinder(str(tmp_path), "torch").find_listfile_inputs(str(tmp_path)) == []

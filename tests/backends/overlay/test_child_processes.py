"""Every Python that descends from `forge run` or `forge shell` runs the edits, or fails to import torch."""

import json
import os
import shutil

import pytest
from mini_torch import KERNEL, NATIVE
from support import FORGE, run_command, write_file

PRINT_RESULT = "import torch; print(torch.greeting, torch.call('scale', 3))"
EDITED_RESULT = "edited 33"
PARENT_SCRIPT = """
import json, multiprocessing, os, shutil, subprocess, sys

def compute_result():
    import torch
    return f"{torch.greeting} {torch.call('scale', 3)}"

def run_child(*command, **variables):
    result = subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)
    return result.stdout.strip() or result.stderr.splitlines()[-1]

if __name__ == "__main__":
    import torch
    target, user_directory, code = sys.argv[1:]
    python = sys.executable
    inherited = os.environ["PYTHONPATH"]
    mirror = os.path.dirname(os.path.dirname(torch.__file__))
    site = next(entry for entry in sys.path if entry.startswith(sys.prefix))
    grandchild_code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}], env={{}})"
    results = {
        "-I": run_child(python, "-I", "-c", code),
        "-E": run_child(python, "-E", "-c", code),
        "env -i": run_child("env", "-i", python, "-c", code),
        "replaced PYTHONPATH": run_child("python3", "-c", code, PYTHONPATH=user_directory),
        "-S with sys.path": run_child(python, "-S", "-c", code, PYTHONPATH=os.pathsep.join(sys.path)),
        "-S with the mirror": run_child(python, "-S", "-c", code, PYTHONPATH=f"{mirror}:{site}"),
        "-S with the wheel": run_child(python, "-S", "-c", code, PYTHONPATH=site),
        "-I -S": run_child(python, "-I", "-S", "-c", f"import sys; sys.path.insert(0, {site!r}); {code}"),
        "earlier sitecustomize": run_child(target, "-c", code, PYTHONPATH=f"{user_directory}:{inherited}"),
        "child of the target": run_child(target, "-c", grandchild_code, PYTHONPATH=inherited),
        "console script": run_child("print-result"),
        "console script as a file": run_child(python, shutil.which("print-result")),
        "-S alone": run_child(python, "-S", "-c", code),
    }
    del os.environ["PYTHONPATH"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results["spawn"] = pool.apply(compute_result)
    print(json.dumps(results))
"""
PRINT_CACHES = """
import json, os, torch
print(json.dumps([os.environ[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "TORCH_COMPILE_CACHE_KEY_TAG")]))
"""


def edit_kernel_and_python(project):
    project.replace_text(KERNEL, "x * factor()", "x * 11")
    project.replace_text("torch/nn/__init__.py", "hello", "edited")


@pytest.fixture
def user_directory(tmp_path):
    return write_file(tmp_path / "user/sitecustomize.py").parent


@pytest.fixture
def console_script(mini):
    script = write_file(mini.python.parent / "print-result", f"#!{mini.python}\n{PRINT_RESULT}\n")
    script.chmod(0o755)
    yield script
    script.unlink()


def test_children_run_the_edits_whatever_their_flags_and_variables(mini, console_script, user_directory, tmp_path):
    edit_kernel_and_python(mini)
    parent = write_file(tmp_path / "parent.py", PARENT_SCRIPT)
    arguments = ("-C", mini.root, "run", "sh", "-c", 'cd / && exec python "$@"', "sh", parent)
    results = json.loads(mini.run_forge(*arguments, mini.python, user_directory, PRINT_RESULT, cwd="/").stdout)
    assert results.pop("-S alone").startswith("ModuleNotFoundError: No module named 'torch'")
    assert results == dict.fromkeys(results, EDITED_RESULT)
    assert mini.run_forge("run", mini.python, "-I", "-c", PRINT_RESULT).stdout == f"{EDITED_RESULT}\n"
    assert run_command(console_script, cwd="/").stdout == "hello 6\n"

    search_path = f"{user_directory}:{mini.root}/build/wheel/python"
    result = run_command(mini.python, "-c", PRINT_RESULT, cwd="/", env={"PYTHONPATH": search_path})
    assert result.stdout == f"{EDITED_RESULT}\n"


def test_installers_see_the_target_python(mini):
    code = "import pip._internal, sys, sysconfig; print(sys.executable, sysconfig.get_path('scripts'), sys.prefix)"
    assert mini.run_forge("run", "python", "-c", code).stdout.split() == [
        str(path) for path in (mini.python, *mini.python.parents[:2])
    ]


def test_children_see_the_installation_of_the_target_python(mini):
    code = "import sys, sysconfig; print(sys.base_prefix, sys.base_exec_prefix, sysconfig.get_paths(), sys.path[-4:])"
    expected = run_command(mini.python, "-c", code).stdout
    *installation, _ = expected.partition("}")
    standard_library = run_command(mini.python, "-c", "import os; print(os.path.dirname(os.__file__), end='')").stdout
    script = 'python -c "$1"; PYTHONPATH=$2 python -c "$1"'
    output = mini.run_forge("run", "sh", "-c", script, "sh", code, standard_library).stdout
    assert output.count("".join(installation)) == 2
    assert "/base/" not in output


def test_import_fails_after_the_build_is_cleaned_even_without_a_cache_directory(clone, tmp_path):
    clone.run_forge("configure", "--preset", "wheel")
    script = '"$@" clean --all && cd / && python -c "import torch"'
    variables = {"XDG_CACHE_HOME": write_file(tmp_path / "file") / "cache", "TMPDIR": tmp_path}
    output = clone.expect_failure("run", "sh", "-c", script, "sh", *FORGE, **variables)
    assert "will not let torch run without your edits" in output


def test_shell_refuses_a_program_of_another_checkout(mini, clone):
    environment = mini.get_environment(**mini.run_forge_json("shell")["environment"])
    python = shutil.which("python", path=environment["PATH"])
    script = write_file(clone.root / "test/script.py", PRINT_RESULT)
    for command, cwd in (([python, "-c", PRINT_RESULT], script.parent), ([python, script], mini.root)):
        result = run_command(*command, cwd=cwd, env=environment, check=False)
        assert f"belongs to the checkout {clone.root}" in result.stderr
        assert result.stdout == ""


def test_shell_replaces_the_hook_of_an_earlier_forge(mini):
    edit_kernel_and_python(mini)
    environment = mini.get_environment(**mini.run_forge_json("shell")["environment"])
    hook = write_file(
        mini.root / "build/wheel/python/sitecustomize.py",
        "import sys\n"
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'torch':\n"
        "            raise ImportError('RECORD changed')\n"
        "sys.meta_path.insert(0, Finder())\n",
    )
    # A shell that an earlier forge opened has this PYTHONPATH, and runs the target Python.
    environment["PYTHONPATH"] = os.pathsep.join([environment["PYTHONPATH"].split(os.pathsep)[0], str(hook.parent)])
    assert run_command(mini.python, "-c", PRINT_RESULT, cwd="/", env=environment).stdout == f"{EDITED_RESULT}\n"


def test_cache_keys_follow_the_edits_that_concern_them(mini):
    def read_cache_variables():
        return json.loads(mini.run_forge("run", "python", "-c", PRINT_CACHES).stdout)

    directory, tag = read_cache_variables()
    edit_kernel_and_python(mini)
    kernel_directory, kernel_tag = read_cache_variables()
    assert kernel_directory == directory
    assert kernel_tag != tag
    mini.replace_text(f"{NATIVE}/Factor.h", "return 2", "return 3")
    assert read_cache_variables()[0] != directory
    mini.run_git("checkout", ".")
    assert read_cache_variables() == [directory, tag]

"""The example project's add kernel, which the tests of bench, bisect, debug and inspect modify."""

ADD_KERNEL = "aten/src/ATen/native/cpu/AddKernel.cpp"
SUM_EXPRESSION = "left[i] + right[i]"
ADD_CHECK_SCRIPT = "from tinytorch import Tensor\n\nassert (Tensor([2]) + Tensor([3])).values == [5]\n"

_IGNORED_DIRECTORIES = {"sides", ".git", "__pycache__"}


def capture_user_state(project):
    """Return a value that changes if the working tree, the user's build or the target Python is modified."""
    modification_times = {}
    for directory in (project.root, project.python.parents[1]):
        for file in directory.rglob("*"):
            if file.is_file() and _IGNORED_DIRECTORIES.isdisjoint(file.parts):
                modification_times[file] = file.stat().st_mtime_ns
    return modification_times, project.run_git("status", "--short", "--branch")

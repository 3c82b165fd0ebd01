"""usage: random_edits.py DIRECTORY SEED ACTION_COUNT [OVERLAY...]

Apply a seeded random sequence of a developer's actions to a checkout. After each build, the package must compute what
the sources specify. Periodically, it must also equal a clean build of a copy that uses no compiler cache.

Under `unshare -rm` the checkout is on a small tmpfs, which one of the actions fills.
"""

import contextlib
import json
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
from support import FORGE, ExampleProject, create_venv, run_command, write_file, write_script

from torchforge.discovery.tools import find_tools

NATIVE_DIRECTORY = "aten/src/ATen/native"
KERNEL = f"{NATIVE_DIRECTORY}/cpu/AddKernel.cpp"
OPTIONAL_KERNEL = f"{NATIVE_DIRECTORY}/cpu/SubKernel.cpp"
HEADER = "extra/Bias.h"
SHADOWING_HEADER = "aten/src/extra/Bias.h"
INSTALLED_HEADER = "aten/src/ATen/Note.h"
GENERATOR_MODULE = "tools/digit.py"
ACTIONS_PER_CLEAN_BUILD = 100
BUILD_PROBABILITY = 0.35
PAST_SECONDS = -1000
FUTURE_SECONDS = 3600
BEHAVIOUR_SCRIPT = """
import json
from tinytorch import _C, version
def call_operator(operator, right):
    try:
        return operator([0], right, False)[0]
    except RuntimeError as error:
        return "size mismatch" if "size" in str(error) else "no kernel"
names = sorted(name for name, value in vars(_C).items() if callable(value) and name != "cuda_info")
results = {name: call_operator(getattr(_C, name), [0]) for name in names}
checks_bounds = call_operator(_C.add, [0, 0]) == "size mismatch"
print(json.dumps({"version": version.__version__, "results": results, "checks_bounds": checks_bounds}))
"""


class RandomEditSequence:
    """A checkout in which each decimal digit of `add(0, 0)` comes from another kind of input.

    From the lowest digit up, they are the kernel, a header, a module that the generator imports, and the compiler.
    """

    def __init__(self, project, work_directory, seed, configure_flags=(), disk=None):
        """Edit, configure and build `project`. `disk` is the mount point of its tmpfs, if it has one."""
        self.project = project
        self.root = project.root
        self.work_directory = work_directory
        self.disk = disk
        self.random = random.Random(seed)
        self.preset = "cpu-dev"
        self.cmake = find_tools(os.environ).cmake.path
        self.history = []
        # It is set after damage that only forge, and not CMake or ninja alone, can repair.
        self.requires_forge = False
        self.compiler = write_script(work_directory / "bin/g++", 'exec g++ -DTOOL=0 "$@"')
        self.uses_compiler_wrapper = not configure_flags
        wrapper_flags = ["-D", f"CXX={self.compiler}", "-D", f"CC={shutil.which('gcc')}"]
        self.configure_flags = list(configure_flags) or wrapper_flags

        self._add_digits_to_kernel()
        project.commit_all()
        project.run_git("branch", "other")
        self._configure_project(project, *self.configure_flags)
        project.run_forge("build")

    def run_actions(self, action_count):
        """Run `action_count` actions, often several between two builds, and return the number of times each ran."""
        counts = Counter()
        actions = self._generate_actions()
        try:
            for index in range(1, action_count + 1):
                action = next(actions)
                self.history.append(action.__name__)
                action()
                counts[action.__name__] += 1
                needs_clean_build = index == action_count or index % ACTIONS_PER_CLEAN_BUILD == 0
                if needs_clean_build or self.random.random() < BUILD_PROBABILITY:
                    self._build_and_check()
                    counts["builds checked"] += 1
                if needs_clean_build:
                    self._compare_with_clean_build()
                    counts["clean builds"] += 1
        except AssertionError as error:
            # The tmpfs disappears with this process, and the cause of the failure may be many actions back.
            run_command("cp", "-a", self.root, self.work_directory / "failed-checkout")
            raise AssertionError(f"At action {index}, after {self.history[-200:]}") from error
        return counts

    # The actions.

    def save_file(self):
        self._edit_input(self._select_input(), 0)

    def copy_old_file(self):
        name = self._select_input()
        path = write_file(self.root / name, self._randomize_digit(name))
        set_relative_mtime(path, -self.random.randrange(10**3, 10**6))

    def restore_old_file(self):
        name = self._select_input()
        backup = write_file(self.root / f"{name}.bak", self._randomize_digit(name))
        set_relative_mtime(backup, PAST_SECONDS)
        backup.rename(self.root / name)

    def restore_old_directory(self):
        set_relative_mtime(write_file(self.root / "extra.bak/Bias.h", self._randomize_digit(HEADER)), PAST_SECONDS)
        shutil.rmtree(self.root / "extra")
        (self.root / "extra.bak").rename(self.root / "extra")

    def change_symlink_target(self):
        digit = self.random.randrange(3)
        target = self.root / f"links/bias{digit}"
        if not target.exists():
            set_relative_mtime(write_file(target, f"#define BIAS {digit}\n"), PAST_SECONDS)
        (self.root / HEADER).unlink()
        (self.root / HEADER).symlink_to(f"../links/bias{digit}")

    def save_file_with_future_mtime(self):
        self._edit_input(self._select_input(), FUTURE_SECONDS)

    def add_or_remove_shadowing_header(self):
        header = self.root / SHADOWING_HEADER
        if header.exists():
            header.unlink()
        else:
            set_relative_mtime(write_file(header, "#define BIAS 7\n"), PAST_SECONDS)

    def add_or_remove_operator(self):
        kernel = self.root / OPTIONAL_KERNEL
        declarations = f"{NATIVE_DIRECTORY}/native_functions.yaml"
        if kernel.exists():
            kernel.unlink()
            self.project.replace_text(declarations, "- func: sub\n", "")
        else:
            write_file(kernel, kernel.with_name("MulKernel.cpp").read_text().replace("mul_", "sub_"))
            self.project.replace_text(declarations, "- func: mul\n", "- func: mul\n- func: sub\n")

    def add_or_remove_generator_file(self):
        path = self.root / "tinytorchgen/unused.py"
        if path.exists():
            path.unlink()
        else:
            write_file(path)

    def change_option_default(self):
        listfile = self.root / "CMakeLists.txt"
        text = re.sub(r'one size" \w+', f'one size" {self.random.choice(["ON", "OFF"])}', listfile.read_text())
        set_relative_mtime(write_file(listfile, text), self.random.choice([0, PAST_SECONDS, FUTURE_SECONDS]))

    def replace_compiler(self):
        text = re.sub(r"TOOL=\d", f"TOOL={self.random.randrange(2)}", self.compiler.read_text())
        set_relative_mtime(write_file(self.compiler, text), PAST_SECONDS)

    def switch_branch(self):
        self.project.commit_all()
        is_on_main = self.project.run_git("branch", "--show-current") == "main\n"
        self.project.run_git("switch", "-q", "other" if is_on_main else "main")

    def switch_preset(self):
        self.preset = "cpu-debug" if self.preset == "cpu-dev" else "cpu-dev"
        self._configure_project(self.project, *self.configure_flags)

    def set_cache_variable_manually(self):
        value = self.random.choice(["ON", "OFF"])
        run_command(self.cmake, f"-DUSE_BOUNDS_CHECKS={value}", f"build/{self.preset}", cwd=self.root, check=False)
        self.requires_forge = True

    def overwrite_configured_header(self):
        write_file(self.root / "aten/src/ATen/Config.h", f"#define USE_BOUNDS_CHECKS {self.random.randrange(2)}\n")

    def corrupt_output(self):
        self._corrupt_random_file(
            "tinytorch/lib/*.so",
            "tinytorch/include/ATen/*",
            "tinytorch/csrc/generated/*",
            "tinytorch/version.py",
            f"build/{self.preset}/aten/**/*Kernel*.o",
        )

    def corrupt_internal_file(self):
        build_dir = f"build/{self.preset}"
        self._corrupt_random_file(
            f"{build_dir}/forge/*.*",
            f"{build_dir}/.ninja_*",
            f"{build_dir}/**/*.ninja",
            f"{build_dir}/CMakeCache.txt",
            f"{build_dir}/.cmake/api/v1/reply/*",
            ".forge/published.json",
            ".forge/cmake/*",
            ".forge/python/**/*.py*",
        )
        self.requires_forge = True

    def run_query_command(self):
        self.project.run_forge(*self.random.choice([["status"], ["why"], ["build", "--dry-run"]]), check=False)

    def save_during_build(self):
        with self._start_build():
            action = self.random.choice([self.save_file, self.copy_old_file, self.add_or_remove_shadowing_header])
            action()

    def kill_build(self):
        with self._start_build() as build_process:
            # All processes are suspended first, so that none of them starts another.
            suspended_processes = set()
            while new_processes := {build_process, *get_descendants(build_process)} - suspended_processes:
                suspended_processes |= new_processes
                for process in new_processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.suspend()
            for process in suspended_processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        # A kill during a fresh configure leaves no cache, and `cmake --build` does not start without one.
        if not (self.root / f"build/{self.preset}/CMakeCache.txt").exists():
            self.requires_forge = True

    def build_on_full_disk(self):
        action = self.random.choice([self.save_file, self.add_or_remove_operator, self.change_option_default])
        action()
        filler = self.disk / "filler"
        with open(filler, "wb") as file:
            remaining_bytes = 4096 * self.random.randrange(100)
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.disk).free - remaining_bytes)
        self._run_build(check=False)
        filler.unlink()
        self.requires_forge = True

    def _generate_actions(self):
        """Yield each action once in random order, and then indefinitely with the cheap ones six times as frequent."""
        cheap_actions = [
            self.save_file,
            self.copy_old_file,
            self.restore_old_file,
            self.restore_old_directory,
            self.change_symlink_target,
            self.save_file_with_future_mtime,
            self.corrupt_output,
        ]
        expensive_actions = [
            self.add_or_remove_shadowing_header,
            self.add_or_remove_operator,
            self.add_or_remove_generator_file,
            self.change_option_default,
            self.replace_compiler,
            self.switch_branch,
            self.switch_preset,
            self.set_cache_variable_manually,
            self.overwrite_configured_header,
            self.corrupt_internal_file,
            self.run_query_command,
            self.save_during_build,
            self.kill_build,
        ]
        if self.disk:
            expensive_actions.append(self.build_on_full_disk)
        actions = cheap_actions + expensive_actions
        while True:
            yield from self.random.sample(actions, len(actions))
            actions = cheap_actions * 6 + expensive_actions

    # Editing.

    def _add_digits_to_kernel(self):
        write_file(self.root / HEADER, "#define BIAS 0\n")
        write_file(self.root / GENERATOR_MODULE, "DIGIT = 0\n")
        write_file(self.root / INSTALLED_HEADER, "// 0\n")
        replace_text = self.project.replace_text
        replace_text(KERNEL, "static void", f"#include <{HEADER}>\n#ifndef TOOL\n#define TOOL (0)\n#endif\nstatic void")
        replace_text(KERNEL, "+ right[i]", "+ right[i] + 1000 * TOOL + 100 * GENERATED + 10 * BIAS + 0")
        generator = "tinytorchgen/gen.py"
        replace_text(generator, "\ndeclarations,", "\nfrom tools.digit import DIGIT\n\ndeclarations,")
        replace_text(generator, '    f"#define FORALL', '    f"#define GENERATED {DIGIT}\\n"\n    f"#define FORALL')

    def _select_input(self):
        names = [KERNEL, KERNEL, HEADER, HEADER, SHADOWING_HEADER, GENERATOR_MODULE, INSTALLED_HEADER]
        return self.random.choice([name for name in names if (self.root / name).exists()])

    def _randomize_digit(self, name):
        """Return the text of the file `name` with a random digit at the end of the line that ends in one."""
        return re.sub(r"\d(;?)$", rf"{self.random.randrange(3)}\1", (self.root / name).read_text(), flags=re.M)

    def _edit_input(self, name, mtime_offset_seconds):
        set_relative_mtime(write_file(self.root / name, self._randomize_digit(name)), mtime_offset_seconds)

    def _corrupt_random_file(self, *patterns):
        """Remove or truncate one file that matches one of `patterns`."""
        files = sorted(filter(Path.is_file, self.root.glob(self.random.choice(patterns))))
        if not files:
            return
        path = self.random.choice(files)
        self.history.append(str(path.relative_to(self.root)))
        if self.random.random() < 0.3:
            path.unlink()
        else:
            os.truncate(path, min(20, path.stat().st_size // 2))

    # Building.

    def _configure_project(self, project, *flags):
        project.run_forge("configure", "--preset", self.preset, "-D", "FORGE_PRECOMPILE=0", *flags)

    def _select_build_command(self):
        forge_command = [*FORGE, "build"]
        if self.requires_forge:
            return forge_command
        cmake_command = [self.cmake, "--build", "--preset", self.preset]
        ninja_command = [self.root / ".forge/bin/ninja", "-C", f"build/{self.preset}"]
        return self.random.choice([forge_command, cmake_command, cmake_command, ninja_command])

    def _run_build(self, *, check=True):
        command = self._select_build_command()
        self.history.append(" ".join(Path(argument).name for argument in command[-3:]))
        run_command(*command, cwd=self.root, env=self.project.get_environment(), check=check)

    @contextlib.contextmanager
    def _start_build(self):
        """Edit a file, start a build, and yield its process when it has done a random part of its work."""
        self.save_file()
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": self.project.get_environment()}
        with subprocess.Popen(self._select_build_command(), cwd=self.root, **options) as build:
            process = psutil.Process(build.pid)
            # Progress is measured in child processes and not in seconds, so that it does not depend on the load.
            required_child_count = self.random.randrange(1, 9)
            observed_children = set()
            while build.poll() is None and len(observed_children) < required_child_count:
                observed_children.update(get_descendants(process))
                time.sleep(0.03)
            yield process

    # Checking.

    def _read_digit(self, name, pattern=r"(\d);?$"):
        return int(re.search(pattern, (self.root / name).read_text(), re.M)[1])

    def _get_expected_behaviour(self):
        header = SHADOWING_HEADER if (self.root / SHADOWING_HEADER).exists() else HEADER
        add_result = 100 * self._read_digit(GENERATOR_MODULE) + 10 * self._read_digit(header) + self._read_digit(KERNEL)
        if self.uses_compiler_wrapper:
            add_result += 1000 * self._read_digit(self.compiler, r"TOOL=(\d)")
        results = {"add": add_result, "mul": 0}
        if (self.root / OPTIONAL_KERNEL).exists():
            results["sub"] = 0
        return {
            "version": "0.1.0a0+git" + self.project.run_git("rev-parse", "HEAD")[:7],
            "results": results,
            "checks_bounds": 'one size" ON' in (self.root / "CMakeLists.txt").read_text(),
        }

    def _build_and_check(self):
        self._run_build()
        self.requires_forge = False
        actual = query_behaviour(self.project)
        expected = self._get_expected_behaviour()
        assert actual == expected, f"expected {expected}, got {actual}"
        installed_text = (self.root / "tinytorch/include/ATen/Note.h").read_text()
        assert (self.root / INSTALLED_HEADER).read_text() in installed_text

    def _compare_with_clean_build(self):
        clean_directory = self.work_directory / "clean"
        clean_root = clean_directory / "tree"
        shutil.rmtree(clean_directory, ignore_errors=True)
        shutil.copytree(self.root / ".git", clean_root / ".git")
        for name in self.project.run_git("ls-files", "--cached", "--others", "--exclude-standard").splitlines():
            if (self.root / name).exists():
                write_file(clean_root / name, (self.root / name).read_text())
        clean_project = ExampleProject(clean_root, create_venv(clean_directory / "env"))
        flags = ["-D", "USE_CCACHE=0"]
        if self.uses_compiler_wrapper:
            flags += self.configure_flags
        self._configure_project(clean_project, *flags)
        clean_project.run_forge("build")

        assert query_behaviour(self.project) == query_behaviour(clean_project)
        actual = read_installed_files(self.project)
        expected = read_installed_files(clean_project)
        assert actual == expected, [name for name in {*actual, *expected} if actual.get(name) != expected.get(name)]


def set_relative_mtime(path, offset_seconds):
    timestamp = time.time() + offset_seconds
    os.utime(path, (timestamp, timestamp))


def get_descendants(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def query_behaviour(project):
    return json.loads(run_command(project.python, "-S", "-c", BEHAVIOUR_SCRIPT, cwd=project.root).stdout)


def read_installed_files(project):
    """Return the content of each installed or generated file, and the disassembly of each library, by relative path."""
    contents = {}
    for pattern in ("tinytorch/include/**/*.h", "tinytorch/csrc/generated/*", "tinytorchgen/packaged/**/*.[py]*[yl]"):
        contents.update({path: path.read_bytes() for path in project.root.glob(pattern) if path.is_file()})
    for library in project.root.glob("tinytorch/**/*.so"):
        disassembly = run_command("objdump", "-d", "-j.text", "--no-show-raw-insn", "--no-addresses", library).stdout
        # Addresses depend on the length of the checkout's path.
        contents[library] = re.sub(r"0x[0-9a-f]+\(%rip\)|#.*|.*file format.*", "", disassembly)
    return {str(path.relative_to(project.root)): content for path, content in contents.items()}


def main(work_directory, seed, action_count, *overlays):
    project_directory = Path(work_directory, "disk")
    project_directory.mkdir(parents=True)
    # FORGE_TEST_MOUNTS is the mount namespace of the caller. The tmpfs is mounted only in another, private one.
    mount_namespace = os.readlink("/proc/self/ns/mnt")
    disk = None
    if mount_namespace != os.environ.get("FORGE_TEST_MOUNTS", mount_namespace):
        disk = project_directory
        run_command("mount", "-t", "tmpfs", "-o", "size=48m", "small", disk)
    project = ExampleProject.from_example(project_directory, *overlays)
    counts = RandomEditSequence(project, Path(work_directory), int(seed), disk=disk).run_actions(int(action_count))
    usages = [resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    print(json.dumps({**counts, "CPU seconds": round(cpu_seconds)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

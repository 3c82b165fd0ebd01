"""Builds of the example that several tests share, because a first build takes longer than most tests."""

import os

import pytest
from support import ExampleProject, run_command

from torchforge.discovery.tools import find_tools

ADD_KERNEL = "aten/src/ATen/native/cpu/AddKernel.cpp"
# The access and modification times, for `os.utime`, of a file that is older than any build.
OLD_TIMESTAMPS = (10**9, 10**9)


class SharedBuild(ExampleProject):
    def build_with_cmake(self, *arguments, **variables):
        """Run `cmake --build` without forge, and return the descriptions of its steps."""
        return parse_build_steps(self.run_cmake("--build", "--preset", "cpu", *arguments, **variables))

    def run_cmake(self, *arguments, **variables):
        cmake = find_tools(os.environ).cmake.path
        return run_command(cmake, *arguments, cwd=self.root, env=self.get_environment(**variables))

    def compute_sum(self):
        """Return what the built `add` kernel computes for 1 and 2."""
        return self.evaluate_expression("_C.add([1], [2], False)")[0]

    def has_bounds_checks(self):
        code = "from tinytorch import _C; _C.add([1], [], 0)"
        return run_command(self.python, "-c", code, cwd=self.root, check=False).returncode != 0

    def get_head_commit(self):
        return self.run_git("rev-parse", "HEAD").strip()

    def restore_sources(self, commit):
        """Reset the tracked files to `commit` and remove the untracked ones. Ignored build outputs are kept."""
        self.run_git("reset", "-q", "--hard", commit)
        self.run_git("clean", "-qfd")


def parse_build_steps(result):
    """Return the step descriptions in the standard output of a build."""
    return [line.partition("] ")[2] for line in result.stdout.splitlines() if line.startswith("[")]


def _create_build(tmp_path_factory, overlays=(), prepare=None):
    project = SharedBuild.from_example(tmp_path_factory.mktemp("shared"), *overlays)
    configure_arguments = prepare(project) if prepare else ()
    project.run_forge("configure", "--preset", "cpu", *configure_arguments)
    project.commit_all()
    project.run_forge("build")
    return project


def create_shared_build_fixtures(*overlays, prepare=None):
    """Return a module-scoped fixture that builds the example, and a fixture that restores that build for each test.

    The module must assign the first to the name `first_build`. `prepare` edits the project before it is configured,
    and returns further arguments for `forge configure`.
    """

    @pytest.fixture(scope="module")
    def first_build(tmp_path_factory):
        return _create_build(tmp_path_factory, overlays, prepare)

    @pytest.fixture
    def tree(first_build):
        commit = first_build.get_head_commit()
        first_build.build_with_cmake()
        yield first_build
        first_build.restore_sources(commit)

    return first_build, tree


class _SessionBuild:
    """The `cpu` build of the unmodified example, which all modules in a pytest process share."""

    def __init__(self, tmp_path_factory):
        self.project = _create_build(tmp_path_factory)
        self.commit = self.project.get_head_commit()
        self.needs_configure = False

    def restore_project(self):
        self.project.restore_sources(self.commit)
        if self.needs_configure:
            self.project.run_forge("configure", "--preset", "cpu", "--python", self.project.python)
            self.project.run_forge("build")
            self.needs_configure = False
        return self.project


# It is kept in the stash, because pytest would evaluate a session-scoped fixture once for each module that imports it.
_SESSION_BUILD = pytest.StashKey()


def create_session_build_fixture(*, is_up_to_date=True, may_reconfigure=False):
    """Return a fixture for the session's shared build, with the edits of earlier tests reverted.

    Pass `is_up_to_date=False` for tests whose first command builds anyway, and `may_reconfigure=True` for tests that
    change or remove the configuration.
    """

    @pytest.fixture
    def project(pytestconfig, tmp_path_factory):
        if _SESSION_BUILD not in pytestconfig.stash:
            pytestconfig.stash[_SESSION_BUILD] = _SessionBuild(tmp_path_factory)
        session_build = pytestconfig.stash[_SESSION_BUILD]
        restored_project = session_build.restore_project()
        if is_up_to_date:
            restored_project.build_with_cmake()
        session_build.needs_configure = may_reconfigure
        return restored_project

    return project

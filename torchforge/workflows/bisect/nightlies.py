"""The nightly wheels of the commits under bisection. Each is installed in its own virtual environment."""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from torchforge.backends.cmake_backend import CMakeBackend
from torchforge.backends.state import ConfigureRequest
from torchforge.common.errors import Finding, ForgeError
from torchforge.common.files import glob_sorted
from torchforge.common.versions import Version, parse_version
from torchforge.discovery.python import TargetPython, inspect_python
from torchforge.runtime.files import write_atomically
from torchforge.tools import git, process
from torchforge.tools.git_upstream import find_upstream_remote
from torchforge.workflows.nightlies.commits import (
    fetch_upstream,
    get_installed_commit,
    get_main_commits_by_day,
    get_nightly_cuda_versions,
)
from torchforge.workflows.nightlies.index import PackageIndex, get_pytorch_index_url, get_variant_name

# The second form is the header that pip writes when the interpreter's path is too long for a shebang.
_PYTHON_SCRIPT_HEADER = re.compile(rb"#![^\n]*python|#!/bin/sh\n'''exec'")
_SCRIPT_HEADER_LENGTH = 512
_MIN_RANGE_FOR_NIGHTLIES = timedelta(days=2)
_VENV_TIMEOUT_SECONDS = 600
_MAX_EVIDENCE_LENGTH = 500


class NightlyEnvironments:
    """Finds and installs nightlies, under `directory`, that match the settings of the user's `backend`."""

    def __init__(self, backend: CMakeBackend, directory: Path) -> None:
        self._backend = backend
        self._directory = directory
        self._index_url = ""
        self.versions_by_commit: dict[str, str] = {}
        """The version of each nightly, by the commit of main that it was built from."""

    def find_nightlies(self, commits: Sequence[str], index_url: str) -> None:
        """Set `versions_by_commit` to the nightlies of `commits`, which are ordered from oldest to newest.

        With an empty `index_url`, use the network only if `commits` include upstream commits of several days, and
        report a failure as a warning.
        """
        root = self._backend.root
        reporter = self._backend.reporter
        remote = find_upstream_remote(root)
        last_upstream_commit = _find_merge_base_with_main(root, commits[-1], remote)
        if not index_url and not _has_multi_day_upstream_range(root, commits, last_upstream_commit):
            return
        try:
            if _needs_fetch(root, remote, last_upstream_commit or commits[-1]):
                remote = fetch_upstream(root, reporter)
            commits_by_date = {
                day: commit for day, commit in get_main_commits_by_day(root, remote).items() if commit in commits
            }
            index = self._select_index(index_url, remote)
            self.versions_by_commit = _query_versions(index, commits_by_date)
        except ForgeError as error:
            if index_url:
                raise
            finding = error.findings[0]
            reporter.report_findings(
                [replace(finding, severity="warning", cause=f"{finding.cause} No nightly is used.")]
            )
            return
        self._index_url = index.url
        if not self.versions_by_commit:
            cause = f"No nightly of these commits is on {index}, so each step is a build."
            fix = "PyTorch keeps nightlies for about two months. --nightly-index selects another index."
            reporter.report_findings([Finding("no-nightlies", "note", cause, fix=fix)])

    def create_overlay_request(self, commit: str) -> ConfigureRequest:
        """Return the request for an overlay on the nightly of `commit`, installing that nightly if necessary."""
        version = self.versions_by_commit[commit]
        python = self._ensure_installed(version)
        actual_commit = get_installed_commit(self._backend.root, python)
        if actual_commit not in ("", commit):
            cause = f"torch {version} was built from {actual_commit[:10]}, not from {commit[:10]}."
            raise ForgeError("wheel-is-not-base", cause, fix="")
        return self._backend.create_overlay_request(python.executable, commit)

    def prune_environments(self, retained_commits: Collection[str]) -> None:
        """Remove the environments of all nightlies except those of `retained_commits`."""
        retained_versions = {self.versions_by_commit.get(commit) for commit in retained_commits}
        for environment_directory in glob_sorted(self._directory, "*"):
            if environment_directory.name not in retained_versions:
                shutil.rmtree(environment_directory)

    def _inspect_target_python(self) -> TargetPython:
        return inspect_python(str(self._backend.configuration.python.path), "the configuration", os.environ)

    def _select_index(self, index_url: str, remote: str) -> PackageIndex:
        """Return the user's index, or else PyTorch's nightly index for a CUDA version that suits the toolkit."""
        index = PackageIndex(self._inspect_target_python(), index_url)
        if index.is_user_configured():
            return index
        toolkit = self._backend.configuration.dependencies["cuda"]
        cuda_version: Version = ()
        if toolkit:
            cuda_version = parse_version(toolkit.version or "")[:2]
        same_major_versions = [
            version
            for version in get_nightly_cuda_versions(self._backend.root, remote)
            if version[:1] == cuda_version[:1]
        ]
        if same_major_versions and cuda_version not in same_major_versions:
            cuda_version = min(same_major_versions)
        return replace(index, url=get_pytorch_index_url(get_variant_name(cuda_version)))

    def _ensure_installed(self, version: str) -> TargetPython:
        environment_directory = self._directory / version
        completion_stamp = environment_directory / "installed"
        if not completion_stamp.exists():
            shutil.rmtree(environment_directory, ignore_errors=True)
            python = _create_derived_environment(self._inspect_target_python(), environment_directory)
            PackageIndex(python, self._index_url).install_torch(version, self._backend.reporter)
            write_atomically(completion_stamp, "")
        return _inspect_environment(environment_directory)


def _find_merge_base_with_main(root: Path, commit: str, remote: str) -> str:
    """Return the merge base of `commit` and the main branch of `remote`, or "" if there is no such branch or base."""
    if not remote:
        return ""
    result = git.run_command(root, "merge-base", commit, f"refs/remotes/{remote}/main")
    if not result.ok:
        return ""
    return result.stdout.strip()


def _has_multi_day_upstream_range(root: Path, commits: Sequence[str], last_upstream_commit: str) -> bool:
    if last_upstream_commit not in commits:
        return False
    return _get_commit_date(root, last_upstream_commit) - _get_commit_date(root, commits[0]) >= _MIN_RANGE_FOR_NIGHTLIES


def _needs_fetch(root: Path, remote: str, commit: str) -> bool:
    """Return whether the fetched history of nightlies ends before the date of `commit`."""
    if not remote:
        return True
    return max(get_main_commits_by_day(root, remote), default=date.min) < _get_commit_date(root, commit)


def _query_versions(index: PackageIndex, commits_by_date: dict[date, str]) -> dict[str, str]:
    """Return, by commit, the version of each nightly on `index` that has a date in `commits_by_date`."""
    if not commits_by_date:
        return {}
    first_date = min(commits_by_date)
    versions_by_commit = {}
    # The index yields the newest nightly first.
    for nightly in index.iter_nightlies():
        if nightly.day < first_date:
            break
        if nightly.day in commits_by_date:
            versions_by_commit[commits_by_date[nightly.day]] = nightly.version
    return versions_by_commit


def _get_commit_date(root: Path, commit: str) -> date:
    return date.fromisoformat(git.check_output(root, "log", "-1", "--no-show-signature", "--format=%cs", commit, "--"))


def _create_derived_environment(target_python: TargetPython, directory: Path) -> TargetPython:
    """Create a virtual environment that falls back to the packages and scripts of `target_python`."""
    command: list[str | Path] = [target_python.executable, "-m", "venv", "--without-pip", directory]
    result = process.run_captured(command, timeout=_VENV_TIMEOUT_SECONDS)
    if not result.ok:
        raise ForgeError(
            "wheel-not-installed",
            f"{target_python.executable} cannot create a virtual environment for a nightly.",
            evidence=result.output[-_MAX_EVIDENCE_LENGTH:],
            fix="Use --no-nightlies.",
        )
    python = _inspect_environment(directory)
    pth_lines = [
        f"import site; site.addsitedir({str(path)!a})\n"
        for path in target_python.search_path
        if path.name in ("site-packages", "dist-packages")
    ]
    write_atomically(python.site_packages / "target.pth", "".join(pth_lines))
    pip_config = target_python.prefix / "pip.conf"
    if _is_readable_file(pip_config):
        write_atomically(directory / "pip.conf", pip_config.read_bytes(), mode=0o600)
    _write_script_wrappers(target_python, python)
    # The .pth file has changed the packages that the environment sees.
    return _inspect_environment(directory)


def _write_script_wrappers(target_python: TargetPython, python: TargetPython) -> None:
    """Make the scripts of `target_python` run under `python`. Otherwise `pytest` would import the wrong torch."""
    for script in glob_sorted(target_python.scripts_directory, "*"):
        wrapper = python.scripts_directory / script.name
        if not wrapper.exists() and _is_python_script(script):
            command = shlex.join([str(python.executable), str(script)])
            write_atomically(wrapper, f'#!/bin/sh\nexec {command} "$@"\n', mode=0o755)


def _is_python_script(path: Path) -> bool:
    if not _is_readable_file(path):
        return False
    with path.open("rb") as file:
        return bool(_PYTHON_SCRIPT_HEADER.match(file.read(_SCRIPT_HEADER_LENGTH)))


def _is_readable_file(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK)


def _inspect_environment(directory: Path) -> TargetPython:
    return inspect_python(str(directory), "the bisection", os.environ)

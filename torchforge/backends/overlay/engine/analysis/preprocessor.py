"""Preprocesses sources and headers with the wheel's flags, as in the base commit and as in the checkout."""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from torchforge.backends.overlay.engine import history, torch_layout
from torchforge.backends.overlay.engine.analysis.expansion_store import ExpansionStore, PreprocessorJob, run_job
from torchforge.backends.overlay.engine.analysis.header_impact import UnitsBySource
from torchforge.backends.overlay.engine.analysis.include_graph import IncludeGraph
from torchforge.backends.overlay.engine.analysis.preprocessed import TranslationUnit
from torchforge.backends.overlay.engine.config import COMPILER_VARIABLES
from torchforge.backends.overlay.engine.headers import HeaderSearch
from torchforge.backends.overlay.engine.ninja_file import PREPROCESS_RULE, SUPPORT_DIRECTORY, OverlayStep, RunSteps
from torchforge.backends.overlay.engine.tree import SourceTree
from torchforge.runtime.digest import compute_digest, compute_json_digest
from torchforge.runtime.files import get_file_signature, remove_files, write_if_changed

CreateCommands = Callable[[str, bool], list[list[str]]]
"""Returns a source's command for each variant, without the source, for the base if the second argument is true.

There is none for a source that this preset cannot compile.
"""

# More jobs than this run through ninja, which shows their progress. A preview does not run them.
_MAX_DIRECT_JOBS = 24
_SECONDS_PER_JOB = 1.2


class OverlayPreprocessor:
    """Implements `header_impact.Preprocessor`. A result for the base is valid until the wheel or a flag changes."""

    def __init__(
        self,
        tree: SourceTree,
        include_graph: IncludeGraph,
        header_search: HeaderSearch,
        create_commands: CreateCommands,
        run_steps: RunSteps | None,
    ) -> None:
        self._tree = tree
        self._config = tree.config
        self._include_graph = include_graph
        self._header_search = header_search
        self._create_commands = create_commands
        self._run_steps = run_steps
        self._directory = self._config.work_directory / "preprocessed" / compute_digest(self._config.cache_key, 8)
        self._base_root = self._directory / "base-tree"
        self._store = ExpansionStore(self._directory / "expansions")
        self.is_incomplete = False
        """Whether a preview has left out some jobs, so that the analysis is only an upper bound."""

    def preprocess_sources(self, paths: Collection[str], *, in_base: bool) -> UnitsBySource:
        """Return the units of each of `paths`. A header is preprocessed as the only `#include` of a source."""
        jobs = {path: self._create_job(path, in_base) for path in sorted(paths)}
        # A failure is not reused, because a generated header that was missing may exist now.
        units: dict[str, list[TranslationUnit]] = {
            path: self._store.load_units(job) or [] for path, job in jobs.items()
        }
        pending_jobs = {path: job for path, job in jobs.items() if job.commands and not units[path]}
        if len(pending_jobs) > _MAX_DIRECT_JOBS and self._run_steps is None:
            self.is_incomplete = True
        elif pending_jobs:
            self._prepare_inputs(pending_jobs, in_base)
            self._run_jobs(pending_jobs, in_base)
            units.update({path: self._store.load_units(job) or [] for path, job in pending_jobs.items()})
        return units

    def can_preprocess(self, path: str) -> bool:
        return bool(self._find_commands(path, in_base=True))

    def _run_jobs(self, jobs: dict[str, PreprocessorJob], in_base: bool) -> None:
        if self._run_steps is None or len(jobs) <= _MAX_DIRECT_JOBS:
            with ThreadPoolExecutor(int(self._config.get_value("FORGE_JOBS"))) as executor:
                list(executor.map(run_job, jobs.values()))
            return
        steps = []
        script = SUPPORT_DIRECTORY / "run_preprocessor.py"
        for path, job in jobs.items():
            request_path = Path(f"{job.result_path}.request")
            write_if_changed(request_path, json.dumps(job))
            remove_files(job.result_path)
            command = [sys.executable, "-E", "-S", str(script), str(request_path)]
            description = f"Preprocessing {path} (as in the wheel)" if in_base else f"Preprocessing {path}"
            output = os.path.relpath(job.result_path, self._config.work_directory)
            steps.append(OverlayStep(PREPROCESS_RULE, output, request_path, command, description, _SECONDS_PER_JOB))
        self._run_steps(steps)

    def _create_job(self, path: str, in_base: bool) -> PreprocessorJob:
        source = self._get_source_location(path, in_base)
        commands = self._find_commands(path, in_base)
        if in_base:
            commands = [[self._redirect_to_base(argument) for argument in command] for command in commands]
        commands = [[*command, str(source)] for command in commands]
        generated_directory = self._header_search.get_generated_include_directory(in_base=in_base)
        root = self._base_root if in_base else self._config.root
        path_prefixes = [(f"{generated_directory}/ATen/", "aten/src/ATen/"), (f"{generated_directory}/", "")]
        if path in self._tree.generated_files and not _is_header(path):
            path_prefixes.append((f"{source.parent}/", f"{posixpath.dirname(path)}/"))
        path_prefixes += [(f"{root}/", ""), (f"{self._config.root}/", "")]
        inputs = [commands, self._compiler_signatures, self._header_search.get_missing_headers(path)]
        key = compute_json_digest(inputs if in_base else [inputs, self._list_edit_signatures()])
        result_path = self._directory / ("base" if in_base else "current") / f"{path}.units"
        return PreprocessorJob(key, str(result_path), str(self._directory / "expansions"), commands, path_prefixes)

    def _find_commands(self, path: str, in_base: bool) -> list[list[str]]:
        if not _is_header(path):
            return self._create_commands(path, in_base)
        # A header takes the flags of an includer that is in the base, so that its key does not depend on the edits.
        for includer in sorted(self._include_graph.get_transitive_includers(path) & self._tree.base_files):
            if includer.endswith((".cpp", ".cc")):
                commands = self._create_commands(includer, in_base)
                if commands:
                    return commands[:1]
        return []

    def _get_source_location(self, path: str, in_base: bool) -> Path:
        if _is_header(path):
            return self._directory / ("base" if in_base else "current") / f"{path}.cpp"
        return self._get_location(path, in_base)

    def _get_location(self, path: str, in_base: bool) -> Path:
        tree = self._tree
        is_generated = path in tree.generated_files or path in tree.wheel_generated_headers
        if is_generated and _is_header(path):
            return self._header_search.get_generated_include_directory(in_base=in_base) / path.removeprefix("aten/src/")
        if is_generated:
            return tree.get_base_location(path) if in_base else tree.get_location(path)
        return (self._base_root if in_base else self._config.root) / path

    def _redirect_to_base(self, argument: str) -> str:
        """Return `argument`, with an include directory of the checkout replaced by its copy from the base commit."""
        if argument == f"-I{self._header_search.get_generated_include_directory(in_base=False)}":
            return f"-I{self._header_search.get_generated_include_directory(in_base=True)}"
        directory = Path(argument.removeprefix("-I"))
        if argument.startswith("-I") and directory.is_relative_to(self._config.root):
            relative_path = directory.relative_to(self._config.root)
            if relative_path.parts[:1] in ((), *((name,) for name in torch_layout.WATCHED_PATHS)):
                return f"-I{self._base_root / relative_path}"
        return argument

    def _prepare_inputs(self, paths: Collection[str], in_base: bool) -> None:
        self._header_search.update_generated_includes(in_base=in_base)
        for path in filter(_is_header, paths):
            wrapper_text = f'#include "{self._get_location(path, in_base)}"\n'
            write_if_changed(self._get_source_location(path, in_base), wrapper_text)
        # The link is made last, so it marks a complete copy.
        third_party_link = self._base_root / "third_party"
        if in_base and not third_party_link.is_symlink():
            for directory in self._directory.parent.glob("*"):
                if directory != self._directory:
                    shutil.rmtree(directory)
            history.extract_commit(self._config.root, self._config.base_commit, self._base_root)
            third_party_link.symlink_to(self._config.root / "third_party")

    @property
    def environment_key(self) -> list[object]:
        """What the results depend on besides the checkout and the preset."""
        return [
            self._compiler_signatures,
            self._header_search.include_flags,
            self._header_search.list_missing_headers(),
        ]

    @cached_property
    def _compiler_signatures(self) -> list[str]:
        return [get_file_signature(self._config.get_value(name)) for name in COMPILER_VARIABLES]

    def _list_edit_signatures(self) -> list[tuple[str, str]]:
        tree = self._tree
        paths = [*tree.differences, *(path for path, file in tree.generated_files.items() if file.base != file.current)]
        return [(path, get_file_signature(tree.get_location(path))) for path in paths if not path.endswith(".py")]


def _is_header(path: str) -> bool:
    return not path.endswith(torch_layout.SOURCE_SUFFIXES)

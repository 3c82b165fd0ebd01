"""Keep the build graph equal to the one that a first CMake run would generate for the checkout as it is now.

ninja reruns CMake only when a listfile is newer than the graph, and then keeps the CMake cache. `GraphTracker` also
detects listfiles that were replaced by older ones, undeclared inputs, added and removed sources, and generated files
that another program modified. When an input changed, it discards the cache, whose values may depend on the old content.

Anyone may run CMake: forge, this module, ninja or an IDE. Each run rewrites `configure.stamp`, and the tracker loads
the results of a run when it first sees its stamp.
"""

from __future__ import annotations

import os
import time

from torchforge.runtime.files import (
    get_file_signature,
    get_mtime_ns,
    get_output_signature,
    get_signature_mtime_ns,
    read_text_or_empty,
    remove_files,
    touch_file,
    write_if_changed,
)
from torchforge.runtime.incremental.child_process import run_child_process
from torchforge.runtime.incremental.cmake_cache import finish_configure, is_cache_from_preset
from torchforge.runtime.incremental.graph_state import GraphState
from torchforge.runtime.snapshot import FileSnapshot, find_files_modified_between, try_reset_mtime
from torchforge.runtime.workspace import read_cmake_cache

RECONFIGURE_MESSAGE = "Re-running CMake"
# A file that is saved during the first run requires a second.
_MAX_CMAKE_RUNS = 2


class ReconfigureReason:
    """Why CMake has to run again, and whether it has to start from an empty cache."""

    def __init__(self, description: str, *, needs_fresh_cache: bool) -> None:
        self.description = description
        self.needs_fresh_cache = needs_fresh_cache


class GraphTracker:
    def __init__(self, build_dir: str) -> None:
        self.build_dir = build_dir
        self._records_directory = f"{build_dir}/forge"
        self._configure_stamp = f"{self._records_directory}/configure.stamp"
        self._in_progress_marker = f"{self._records_directory}/configuring"
        self._has_unsaved_changes = False
        self._load_state()

    def get_reconfigure_reason(self) -> ReconfigureReason | None:
        """Return why CMake has to run, or None if the graph is up to date. Write no file."""
        state = self._state
        if not self._has_finished_configure():
            return ReconfigureReason("the last configure did not finish", needs_fresh_cache=True)

        changed_inputs = state.inputs.find_changed_files()
        if changed_inputs:
            return ReconfigureReason(f"{self._format_path(changed_inputs[0])} changed", needs_fresh_cache=True)

        # All presets share the files that a configure writes into the source tree.
        if read_text_or_empty(f"{self.root}/.forge/active") != self.build_dir:
            return ReconfigureReason("another preset was configured", needs_fresh_cache=False)

        modified_files = self._find_modified_outputs()
        if modified_files:
            return ReconfigureReason(
                f"{self._format_path(modified_files[0])} was changed outside the build",
                needs_fresh_cache=any(path.endswith(".ninja") for path in modified_files),
            )

        if self._is_source_scan_current():
            return None
        added_or_removed_files = self._find_added_or_removed_files()
        if added_or_removed_files:
            path = added_or_removed_files[0]
            # A path outside the checkout, such as a removed library, may be a cached search result.
            is_external = not path.startswith(f"{self.root}/")
            return ReconfigureReason(f"{self._format_path(path)} was added or removed", needs_fresh_cache=is_external)
        return None

    def reconfigure_if_needed(self) -> int:
        """Run CMake if the graph is out of date, save the state, and return CMake's exit code or 0."""
        for _ in range(_MAX_CMAKE_RUNS):
            reason = self.get_reconfigure_reason()
            if reason is None:
                self.save_state()
                return 0
            print(f"[0/1] {RECONFIGURE_MESSAGE}, because {reason.description}", flush=True)
            exit_code = self._run_cmake(reason)
            if exit_code:
                return exit_code
        if not self._has_finished_configure():
            print(
                f"forge: CMake left no complete graph in {self.build_dir}. Run `forge configure --fresh`.", flush=True
            )
            return 1
        if self.get_reconfigure_reason():
            # Files that change during every run are written by the configure itself, so they are accepted.
            inputs = self._state.inputs
            inputs.record_files(inputs.find_touched_files())
            self._state.generated_sources.update(self._find_added_or_removed_files())
        self.save_state()
        return 0

    def record_configure_results(self) -> None:
        """Load the results of a CMake run that has just finished."""
        if self._load_configure_results():
            # Another run would not remove these from the graph, so they must not trigger one.
            self._state.required_sources.difference_update(self.find_missing_sources())

    def save_state(self) -> None:
        """Store the state if it has changed. Call this only when `get_reconfigure_reason` returns None."""
        if not self._has_unsaved_changes:
            return
        from torchforge.runtime.incremental.source_scanner import SourceScanner

        # The step that generates version.py depends on this file, so a new commit needs no configure.
        revision_path = f"{self._records_directory}/revision.txt"
        write_if_changed(revision_path, SourceScanner(self.root, "").read_revision(self.root) + "\n")
        self._state.scan_signatures[revision_path] = get_file_signature(revision_path)
        self._state.save_to_disk()
        self._has_unsaved_changes = False

    def can_ninja_regenerate(self) -> bool:
        """Return whether ninja may rerun CMake, as it does for a touched listfile or a regenerated source list."""
        now_ns = time.time_ns()
        for snapshot in (self._state.inputs, self._state.regeneration_triggers):
            latest_mtime_ns = max(map(get_signature_mtime_ns, snapshot.signatures.values()), default=0)
            if latest_mtime_ns > now_ns or snapshot.find_touched_files():
                return True
        return False

    def reset_future_mtimes(self) -> None:
        """Reset mtimes that are in the future, for which ninja would rerun CMake 100 times and then fail."""
        now_ns = touch_file(f"{self._records_directory}/clock")
        for path in (*self._state.inputs.signatures, *self._state.regeneration_triggers.signatures):
            if get_mtime_ns(path) > now_ns:
                try_reset_mtime(path)

    def record_ninja_regeneration(self) -> None:
        """Record that ninja has brought the graph up to date. Call this only when there is no reconfigure reason."""
        for snapshot in (self._state.inputs, self._state.regeneration_triggers):
            snapshot.record_files(snapshot.find_touched_files())
        self._has_unsaved_changes = True
        self.save_state()

    def find_missing_sources(self) -> list[str]:
        return sorted(path for path in self._state.required_sources if not os.path.exists(path))

    def _load_state(self) -> None:
        self._cmake_cache = read_cmake_cache(self.build_dir)
        self.root = self._cmake_cache.get("CMAKE_HOME_DIRECTORY", "")
        self._state = GraphState.from_disk(self.build_dir)
        self._has_unsaved_changes = False

    def _has_finished_configure(self) -> bool:
        """Return whether the last CMake run finished. Load its results if the state is that of an earlier run."""
        if os.path.exists(self._in_progress_marker):
            return False
        if self._state.configure_stamp_signature == get_file_signature(self._configure_stamp):
            return True
        return self._load_configure_results()

    def _find_modified_outputs(self) -> list[str]:
        """Return the files that CMake wrote and that have been modified since."""
        # Configured files are compared by content, because the install overwrites some with identical copies.
        paths = self._state.configured_files.find_changed_files()
        signatures = self._state.graph_file_signatures
        return paths + [path for path, signature in signatures.items() if get_output_signature(path) != signature]

    def _is_source_scan_current(self) -> bool:
        signatures = self._state.scan_signatures
        return bool(signatures) and all(get_file_signature(path) == signature for path, signature in signatures.items())

    def _find_added_or_removed_files(self) -> list[str]:
        """Scan the checkout, and return the sources that were added or removed since CMake ran."""
        from torchforge.runtime.incremental.source_scanner import SourceScanner

        state = self._state
        package = self._cmake_cache.get("FORGE_PACKAGE", "")
        scanner = SourceScanner(self.root, package)
        recorded_sources = set(read_text_or_empty(f"{self._records_directory}/sources.txt").splitlines())
        differences = scanner.find_sources() ^ recorded_sources
        for pattern, is_recursive, recorded_matches in state.globs:
            for path in scanner.find_glob_differences(pattern, recorded_matches, is_recursive=is_recursive):
                if not path.startswith(f"{self.build_dir}/") and not path.endswith(("~", ".pyc")):
                    differences.add(path)
        if differences:
            # The files that the build itself creates in the source tree do not count.
            installed_files = read_text_or_empty(f"{self._records_directory}/installed.txt").splitlines()
            differences -= {*state.configured_files.signatures, *state.generated_sources, *installed_files}
            differences = {path for path in differences if not path.startswith(f"{self.root}/{package}gen/packaged/")}

        # This adds git's files to `read_signatures`, so that a new commit leads to `save_state`.
        scanner.read_revision(self.root)
        # Any required source may come from a glob that forge does not know of, so its directory is watched too.
        source_directories = {os.path.dirname(path) for path in state.required_sources}
        state.scan_signatures = {directory: get_file_signature(directory) for directory in source_directories}
        state.scan_signatures.update(scanner.read_signatures)
        self._has_unsaved_changes = True
        return sorted(differences) or self.find_missing_sources()

    def _load_configure_results(self) -> bool:
        """Update the state from the last CMake run. Return False if that run left no complete graph."""
        from torchforge.runtime.incremental.regeneration import read_configure_result

        result = read_configure_result(self.build_dir, self._cmake_cache)
        if result is None:
            return False
        state = self._state
        manifest_mtime_ns = get_mtime_ns(f"{self.build_dir}/build.ninja")
        now_ns = max(time.time_ns(), manifest_mtime_ns)

        # An input keeps the content that was recorded when the cache was created, since the cache may depend on it.
        # The exceptions are inputs in the build directory, which CMake itself rewrites.
        state.inputs.remove_all_except(result.inputs)
        state.inputs.record_files(path for path in result.inputs if path.startswith(f"{self.build_dir}/"))
        new_inputs = result.inputs - state.inputs.signatures.keys()
        state.inputs.record_files(new_inputs)
        cache_creation_ns = get_mtime_ns(f"{self._records_directory}/fresh.stamp")
        state.inputs.mark_as_changed(find_files_modified_between(new_inputs, cache_creation_ns, now_ns))

        # A new trigger counts as touched until ninja has checked the graph.
        triggers = state.regeneration_triggers
        triggers.remove_all_except(result.regeneration_triggers)
        triggers.mark_as_missing(result.regeneration_triggers - triggers.signatures.keys())

        state.configured_files = FileSnapshot()
        state.configured_files.record_files(result.configured_files)
        overwritten_files = find_files_modified_between(result.configured_files, manifest_mtime_ns, now_ns)
        state.configured_files.mark_as_changed(overwritten_files)

        state.configure_stamp_signature = get_file_signature(self._configure_stamp)
        state.graph_file_signatures = {path: get_output_signature(path) for path in result.graph_files}
        state.required_sources = result.required_sources
        state.generated_sources = result.generated_sources
        state.globs = [(glob.pattern, glob.is_recursive, glob.matches) for glob in result.globs]
        state.scan_signatures = {}
        self._has_unsaved_changes = True
        return True

    def _run_cmake(self, reason: ReconfigureReason) -> int:
        cmake = self._cmake_cache.get("CMAKE_COMMAND", "")
        if not os.path.exists(cmake):
            # That CMake was installed with forge, which may have moved since.
            cmake = "cmake"
        command = [cmake, "-S", self.root, "-B", self.build_dir]
        preset = self._cmake_cache.get("FORGE_PRESET")
        is_preset_cache = is_cache_from_preset(self.build_dir)
        touch_file(self._in_progress_marker)
        if reason.needs_fresh_cache and preset:
            if not is_preset_cache:
                print(f"forge: Recreating the CMake cache from the preset {preset}. Manually set variables are lost.")
            command += ["--preset", preset]
            remove_files(f"{self.build_dir}/CMakeCache.txt", self._state.path)
            is_preset_cache = True
        exit_code = run_child_process(command)
        self._load_state()
        if exit_code == 0:
            finish_configure(self.build_dir, is_preset_cache=is_preset_cache)
            self.record_configure_results()
        return exit_code

    def _format_path(self, path: str) -> str:
        return path.removeprefix(f"{self.root}/")

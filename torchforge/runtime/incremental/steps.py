"""Make ninja rerun every build step whose inputs or outputs differ from those of its last run.

ninja compares the mtimes of declared inputs with those of outputs. It therefore misses an input that is replaced by an
older file, an input that is not declared (a compiler, a module that a generator imports), an input that is saved while
its step runs, a new header that shadows another, and an output that another program overwrites. `StepTracker` records
the signatures of all inputs and outputs in a `StepState`, and *invalidates* the affected steps: it appends an entry
with an invalid command hash to `.ninja_log`, which makes ninja rerun the step. ninja then rebuilds its dependents.

A build calls three methods. They need only a ninja build directory, not CMake.

1. `invalidate_stale_outputs` compares the files with the state, and invalidates the steps that ninja would miss.
2. `record_build_start` creates the `started` marker file, whose mtime is the start time of the build. ninja runs next.
3. `record_build_results` records the outputs of the steps that ran and the inputs that they discovered, invalidates
   the steps whose inputs were modified during the build, and removes the marker.

If the third call does not happen, because the build was killed or ninja was started directly, the marker remains, and
the next `invalidate_stale_outputs` makes that call first.

The invariants are:

- Once a change to an input is recorded, ninja knows of it too: either the input is declared and newer than every
  output, or the steps that use it are invalidated. The log is written before the state is saved, so a crash in between
  only repeats the invalidation.
- An output is trusted only while it has the signature that was recorded after its step finished. A finished step
  without a recorded output is invalidated, so losing the state causes a rebuild, never a stale result.
- `is_complete` is true only if `all` was built and nothing has changed since. Only then may the caller skip ninja.

"Touched" and "changed" are defined in `runtime.snapshot`. A step is identified by the absolute path of an output.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import (
    MISSING_SIGNATURE,
    UNKNOWN_SIGNATURE,
    get_mtime_ns,
    get_output_signature,
    get_signature_mtime_ns,
    read_text_or_empty,
    remove_files,
    touch_file,
)
from torchforge.runtime.incremental.ninja_logs import DepsLog, invalidate_log_entries, read_build_log
from torchforge.runtime.incremental.step_state import (
    HEADER_ADDED,
    INPUT_CHANGED,
    INPUT_LIST_CHANGED,
    OUTPUT_MODIFIED,
    OUTPUT_NOT_RECORDED,
    StaleCause,
    StepState,
)
from torchforge.runtime.snapshot import find_files_modified_between, try_reset_mtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchforge.runtime.incremental.ninja_logs import BuildLogEntry

    StaleSteps = dict[str, StaleCause]
    """The steps to invalidate, each with its cause."""


class StepTracker:
    def __init__(self, build_dir: str) -> None:
        self.build_dir = build_dir
        self._records_directory = f"{build_dir}/forge"
        self._start_marker = f"{self._records_directory}/started"
        self._publish_stamp = f"{self._records_directory}/publish.stamp"
        # It changes only together with `build.ninja`, which ninja does not miss, so it is not tracked as an input.
        self._configure_stamp = f"{self._records_directory}/configure.stamp"
        self._state = StepState.from_disk(build_dir)

    @property
    def stale_causes(self) -> dict[str, StaleCause]:
        """The cause of each invalidation since the last complete build, by the output's name in `.ninja_log`."""
        return self._state.stale_causes

    @property
    def is_graph_summary_current(self) -> bool:
        return self._state.manifest_signature == get_output_signature(f"{self.build_dir}/build.ninja")

    @property
    def can_skip_ninja(self) -> bool:
        """Whether ninja would find nothing to do for `all`. It is valid after `invalidate_stale_outputs`."""
        return self._state.is_complete and not self._state.has_always_dirty_steps

    def get_stale_reason(self) -> str:
        """Return why the build is out of date, or "" if it is up to date. Write no file."""
        if not self._state.is_complete or os.path.exists(self._start_marker):
            return "the last build did not build everything"
        changed_inputs = self._state.inputs.find_changed_files()
        if changed_inputs:
            return INPUT_CHANGED.format(changed_inputs[0])
        modified_outputs = self._find_modified_outputs()
        if modified_outputs:
            return OUTPUT_MODIFIED.format(modified_outputs[0])
        if self._state.search_directories.has_touched_directory():
            causes = list(self._find_steps_affected_by_new_headers().values())
            if causes:
                return causes[0].format_message()
        return ""

    def invalidate_stale_outputs(self) -> None:
        """Invalidate the steps that are stale because of a change since the last build that ninja would miss."""
        state = self._state
        if state.manifest_signature != MISSING_SIGNATURE and os.path.exists(self._start_marker):
            self.record_build_results(is_deferred=True)

        touched_inputs = state.inputs.find_touched_files()
        modified_outputs = self._find_modified_outputs()
        has_new_graph = not self.is_graph_summary_current
        has_touched_directory = state.search_directories.has_touched_directory()
        if not (touched_inputs or modified_outputs or has_new_graph or has_touched_directory):
            return

        changed_inputs = self._find_changed_inputs(touched_inputs)
        last_build_ns = get_mtime_ns(f"{self.build_dir}/.ninja_log")
        state.inputs.record_files(touched_inputs)
        changed_modules = [path for path in changed_inputs if path.endswith(".py")]
        if changed_modules:
            from torchforge.runtime.incremental.scripts import remove_bytecode

            remove_bytecode(changed_modules)

        stale_steps: StaleSteps = {}
        # A changed module may import other modules than before, which changes the undeclared inputs.
        if has_new_graph or changed_modules:
            stale_steps.update(self._update_graph_summary())
            stale_steps.update(self._find_unrecorded_steps())
            self._update_tracked_inputs()
        inputs_missed_by_ninja = [
            path
            for path in changed_inputs
            if get_mtime_ns(path) <= last_build_ns or path in state.graph.undeclared_inputs
        ]
        stale_steps.update(self._find_steps_with_changed_inputs(inputs_missed_by_ninja))
        stale_steps.update(self._discard_outputs(modified_outputs))
        if has_touched_directory:
            stale_steps.update(self._find_steps_affected_by_new_headers())
        self._invalidate_steps(stale_steps)

        # ninja has work to do for a newer input even if its content is the same.
        if stale_steps or changed_inputs or any(get_mtime_ns(path) > last_build_ns for path in touched_inputs):
            state.is_complete = False
        state.save_to_disk()

    def record_build_start(self) -> None:
        """Create the start marker, and reset mtimes that are in the future, which would mislead ninja."""
        state = self._state
        now_ns = touch_file(self._start_marker)
        future_outputs = [
            path
            for path, signature in state.output_signatures.items()
            if get_signature_mtime_ns(signature) > now_ns and path in state.graph.outputs
        ]
        reset_outputs = [path for path in future_outputs if try_reset_mtime(path)]
        self._invalidate_steps(self._discard_outputs(reset_outputs))
        has_reset_inputs = state.inputs.reset_future_mtimes(now_ns)
        if has_reset_inputs or future_outputs:
            state.save_to_disk()

    def record_build_results(self, *, has_built_all: bool = False, is_deferred: bool = False) -> None:
        """Record what ninja did since `record_build_start`, and invalidate the steps whose inputs changed meanwhile.

        `has_built_all` means that ninja built the `all` target successfully. `is_deferred` means that ninja exited
        some time ago, so other programs may have modified its outputs.
        """
        state = self._state
        start_ns = get_mtime_ns(self._start_marker)
        touched_inputs = state.inputs.find_touched_files()
        state.inputs.record_files(touched_inputs)

        stale_steps: StaleSteps = {}
        if not self.is_graph_summary_current:
            stale_steps.update(self._update_graph_summary())
        rebuilt_outputs = self._record_rebuilt_outputs(is_deferred)
        if not state.graph.traced_steps.isdisjoint(rebuilt_outputs):
            stale_steps.update(self._update_graph_summary())
        stale_steps.update(self._find_unrecorded_steps())

        state.discovered_inputs = DepsLog(self.build_dir).get_input_paths() - {self._configure_stamp}
        # Inputs in the build directory are excluded because the compiler launcher creates some during the build.
        new_inputs = [path for path in self._update_tracked_inputs() if not path.startswith(f"{self.build_dir}/")]
        end_ns = self._read_file_system_clock()
        touched_inputs = [path for path in touched_inputs if path in state.inputs.signatures]
        # A touched input whose time of modification cannot be determined counts as modified after every step.
        modification_times = dict.fromkeys(touched_inputs, end_ns)
        modification_times.update(find_files_modified_between(touched_inputs + new_inputs, start_ns, end_ns))
        stale_steps.update(self._find_steps_with_racy_inputs(modification_times, rebuilt_outputs, start_ns))
        stale_steps.update(self._find_steps_affected_by_new_headers(build_interval_ns=(start_ns, end_ns)))
        self._invalidate_steps(stale_steps)

        is_still_complete = state.is_complete and not rebuilt_outputs
        state.is_complete = (has_built_all or is_still_complete) and not stale_steps
        if has_built_all:
            # ninja also reruns a step that does not create its output.
            state.has_always_dirty_steps = any(
                path in state.graph.always_dirty_steps or state.output_signatures.get(path) == MISSING_SIGNATURE
                for path in rebuilt_outputs
            )
            if not stale_steps:
                state.stale_causes = {}
        state.save_to_disk()
        remove_files(self._start_marker)

    def _update_graph_summary(self) -> StaleSteps:
        """Summarize `build.ninja` again, remove obsolete outputs, and return the steps whose input list changed."""
        from torchforge.runtime.incremental.graph_analysis import summarize_graph

        state = self._state
        manifest_signature = get_output_signature(f"{self.build_dir}/build.ninja")
        old_graph = state.graph
        new_graph = summarize_graph(self.build_dir)
        # An obsolete output could still be included or installed. A modified or declared one is a source now.
        for path in old_graph.outputs - new_graph.outputs:
            is_unmodified = state.output_signatures.pop(path, None) == get_output_signature(path)
            if is_unmodified and path not in new_graph.declared_inputs:
                remove_files(path)
        if manifest_signature != state.manifest_signature:
            state.is_complete = False
        state.manifest_signature = manifest_signature
        state.graph = new_graph
        # ninja misses that a glob lost a file or gained an old one, unless the command line lists the files.
        return {
            step: StaleCause(INPUT_LIST_CHANGED, step)
            for step, old_digest in old_graph.input_list_digests.items()
            if new_graph.input_list_digests.get(step, old_digest) != old_digest
        }

    def _update_tracked_inputs(self) -> set[str]:
        """Track exactly the inputs that the build does not produce, and return those that were not tracked before."""
        state = self._state
        paths = {*state.graph.declared_inputs, *state.graph.undeclared_inputs, *state.discovered_inputs}
        paths = paths - state.graph.outputs - state.output_signatures.keys() - {self._configure_stamp}
        state.inputs.remove_all_except(paths)
        new_paths = paths - state.inputs.signatures.keys()
        state.inputs.record_files(new_paths)
        return new_paths

    def _record_rebuilt_outputs(self, is_deferred: bool) -> list[str]:
        """Record and return the outputs of the steps that finished since the last call. Record installed files too.

        A step that failed or was killed has no new log entry, so its partial output is never recorded.
        """
        state = self._state
        log = read_build_log(self.build_dir)
        checksums = {output: entry.compute_checksum() for output, entry in log.items()}
        rebuilt_outputs = [
            output
            for output, checksum in checksums.items()
            if output in state.graph.outputs and state.log_checksums.get(output) != checksum
        ]
        state.log_checksums = checksums

        installed_files = []
        if self._publish_stamp in rebuilt_outputs:
            # The publish step lists all the files that it maintains, so its list replaces the previous one.
            installed_files = read_text_or_empty(f"{self._records_directory}/installed.txt").splitlines()
            state.output_signatures = {
                path: signature for path, signature in state.output_signatures.items() if path in state.graph.outputs
            }
        for path in rebuilt_outputs + installed_files:
            state.output_signatures[path] = get_output_signature(path)
        if is_deferred:
            for path in self._find_outputs_modified_after_build(rebuilt_outputs, installed_files, log):
                state.output_signatures[path] = UNKNOWN_SIGNATURE
        return rebuilt_outputs

    def _find_outputs_modified_after_build(
        self, rebuilt_outputs: list[str], installed_files: list[str], log: dict[str, BuildLogEntry]
    ) -> list[str]:
        """Return the files that were modified or removed between their step's end and a deferred recording."""
        now_ns = self._read_file_system_clock()
        paths = [path for path in rebuilt_outputs if get_mtime_ns(path) > log[path].get_latest_end_time_ns()]
        paths += find_files_modified_between(rebuilt_outputs, get_mtime_ns(f"{self.build_dir}/.ninja_log"), now_ns)
        paths += find_files_modified_between(installed_files, get_mtime_ns(self._publish_stamp), now_ns)
        signatures = self._state.output_signatures
        paths += [path for path in rebuilt_outputs + installed_files if signatures[path] == MISSING_SIGNATURE]
        return paths

    def _find_modified_outputs(self) -> list[str]:
        signatures = self._state.output_signatures
        return [path for path, signature in signatures.items() if get_output_signature(path) != signature]

    def _find_changed_inputs(self, touched_inputs: list[str]) -> list[str]:
        """Return those of `touched_inputs` that have to be treated as changed."""
        inputs = self._state.inputs
        changed_inputs = inputs.find_changed_files(touched_inputs)
        if not self._state.is_complete:
            # The recorded content may be an edit that is not built yet. An older mtime would hide it from ninja.
            changed_inputs += [
                path for path in touched_inputs if get_mtime_ns(path) < get_signature_mtime_ns(inputs.signatures[path])
            ]
        return changed_inputs

    def _find_unrecorded_steps(self) -> StaleSteps:
        """Return the steps that ninja considers finished but whose outputs have no recorded signature."""
        unrecorded_outputs = self._state.graph.outputs - self._state.output_signatures.keys()
        if not unrecorded_outputs:
            return {}
        finished_outputs = unrecorded_outputs & read_build_log(self.build_dir).keys()
        return {output: StaleCause(OUTPUT_NOT_RECORDED, output) for output in finished_outputs}

    def _find_steps_with_racy_inputs(
        self, modification_times: dict[str, int], rebuilt_outputs: list[str], build_start_ns: int
    ) -> StaleSteps:
        """Return the steps that use an input in `modification_times` and did not start after it was modified."""
        # In this order, each step's cause is its most recently modified input.
        inputs_by_time = sorted(modification_times, key=modification_times.__getitem__)
        candidates = self._find_steps_with_changed_inputs(inputs_by_time)
        if not candidates:
            return {}
        log = read_build_log(self.build_dir)
        for step in candidates.keys() & rebuilt_outputs:
            if log[step].get_earliest_start_time_ns(build_start_ns) >= modification_times[candidates[step].path]:
                del candidates[step]
        return candidates

    def _find_steps_affected_by_new_headers(self, build_interval_ns: tuple[int, int] | None = None) -> StaleSteps:
        """Rescan the header search directories, and return the compiles that a new file in them can change."""
        from torchforge.runtime.incremental.header_shadowing import rescan_search_directories

        effects = rescan_search_directories(self.build_dir, self._state, build_interval_ns)
        stale_steps = {}
        for step, source in self._find_dependent_steps(list(effects.has_include_sources)).items():
            stale_steps[step] = StaleCause(HEADER_ADDED, effects.has_include_sources[source])
        for step, header in effects.shadowed_objects.items():
            stale_steps[step] = StaleCause(HEADER_ADDED, header)
        return stale_steps

    def _find_steps_with_changed_inputs(self, inputs: list[str]) -> StaleSteps:
        return {step: StaleCause(INPUT_CHANGED, path) for step, path in self._find_dependent_steps(inputs).items()}

    def _find_dependent_steps(self, inputs: list[str]) -> dict[str, str]:
        """Map each step that directly uses any of `inputs` to the last one in `inputs` that it uses."""
        if not inputs:
            return {}
        graph = self._state.graph
        steps_by_input = {path: list(graph.undeclared_inputs.get(path, ())) for path in inputs}
        for step, path in DepsLog(self.build_dir).find_dependent_outputs(steps_by_input).items():
            steps_by_input[path].append(step)
        if not graph.declared_inputs.isdisjoint(inputs):
            from torchforge.runtime.incremental.graph_analysis import read_command_edges

            for edge in read_command_edges(self.build_dir):
                for path in steps_by_input.keys() & edge.inputs:
                    steps_by_input[path].append(edge.outputs[0])
        return {step: path for path, steps in steps_by_input.items() for step in steps if step in graph.outputs}

    def _discard_outputs(self, paths: list[str]) -> StaleSteps:
        """Drop the recorded signatures of `paths`, and return the steps that regenerate them."""
        stale_steps = {}
        for path in paths:
            # `_update_graph_summary` may have dropped the path as obsolete.
            if self._state.output_signatures.pop(path, None) is None:
                continue
            # A recorded file that no step declares as an output was installed by the publish step.
            step = path if path in self._state.graph.outputs else self._publish_stamp
            stale_steps[step] = StaleCause(OUTPUT_MODIFIED, path)
        return stale_steps

    def _invalidate_steps(self, stale_steps: StaleSteps) -> None:
        """Make ninja rerun `stale_steps`, and record their causes for `forge why`."""
        if not stale_steps:
            return
        for step, logged_name in invalidate_log_entries(self.build_dir, stale_steps).items():
            self._state.stale_causes[logged_name] = stale_steps[step]
            self._state.log_checksums.pop(step, None)

    def _read_file_system_clock(self) -> int:
        """Return the current time in nanoseconds by the clock that sets ctimes, which can differ from the system's."""
        return touch_file(f"{self._records_directory}/clock")

"""The state that `steps.StepTracker` stores between builds.

These are plain classes because a no-op build loads them, and cannot afford to import `dataclasses` or `typing`.
"""

from __future__ import annotations

from torchforge.runtime import disk_cache
from torchforge.runtime.files import MISSING_SIGNATURE
from torchforge.runtime.snapshot import DirectorySnapshot, FileSnapshot

_FORMAT_VERSION = 2

# The values of `StaleCause.template`.
INPUT_CHANGED = "{} changed"
HEADER_ADDED = "{} is new"
OUTPUT_MODIFIED = "{} was changed outside the build"
OUTPUT_NOT_RECORDED = "its last build was not recorded"
INPUT_LIST_CHANGED = "an input was added or removed"


class StaleCause(tuple[str, str]):
    """The reason why an output is stale: a named tuple of a message `template` and the `path` that it refers to."""

    def __new__(cls, template: str, path: str) -> StaleCause:
        return super().__new__(cls, (template, path))

    @property
    def template(self) -> str:
        return self[0]

    @property
    def path(self) -> str:
        return self[1]

    def format_message(self) -> str:
        return self.template.format(self.path)


class GraphSummary:
    """The facts about one `build.ninja` that `graph_analysis.summarize_graph` extracts.

    Paths are absolute. A step is identified by its first output.
    """

    def __init__(self) -> None:
        self.outputs: set[str] = set()
        """All outputs of all steps."""
        self.declared_inputs: set[str] = set()
        """The inputs that `build.ninja` lists and that no step produces."""
        self.undeclared_inputs: dict[str, list[str]] = {}
        """The steps that use each file without listing it: compilers, linkers, system libraries and scripts."""
        self.traced_steps: set[str] = set()
        """The generators that run under `steps.traced`. Each run can change their undeclared inputs."""
        self.include_dirs: set[str] = set()
        """The include directories of all compiles."""
        self.input_list_digests: dict[str, str] = {}
        """A digest of the list of inputs of each custom command."""
        self.always_dirty_steps: set[str] = set()
        """The steps with a declared input that does not exist, which ninja runs in every build."""


class StepState:
    """What was last recorded about the steps of one build directory. Paths are absolute unless noted otherwise."""

    def __init__(self, build_dir: str) -> None:
        self._path = f"{build_dir}/forge/steps.record"
        # In a copy of a checkout the stored paths refer to the original, so the key includes `build_dir`.
        self._cache_key = f"{_FORMAT_VERSION} {build_dir}"

        self.graph = GraphSummary()
        self.manifest_signature = MISSING_SIGNATURE
        """The output signature of the `build.ninja` that `graph` summarizes."""
        self.inputs = FileSnapshot()
        """The declared, undeclared and discovered inputs that the build does not produce."""
        self.discovered_inputs: set[str] = set()
        """The files in ninja's deps log, which are mostly headers."""
        self.search_directories = DirectorySnapshot()
        """The directories in which a compiler may have searched for a header."""
        self.output_signatures: dict[str, str] = {}
        """The output signature of each built or installed file, as its step left it."""
        self.log_checksums: dict[str, int] = {}
        """A checksum of each output's entry in `.ninja_log`. A different entry shows that its step ran again."""
        self.stale_causes: dict[str, StaleCause] = {}
        """The cause of each invalidation since the last complete build, by the output's name in `.ninja_log`."""
        self.is_complete = False
        """Whether the `all` target was built and nothing has changed since."""
        self.has_always_dirty_steps = False
        """Whether ninja has work to do even when nothing has changed."""

    @classmethod
    def from_disk(cls, build_dir: str) -> StepState:
        """Load the state of `build_dir`. It is empty if the file is missing, corrupt or in another format."""
        state = cls(build_dir)
        fields = disk_cache.load_entry(state._path, state._cache_key)
        if fields is None:
            return state
        vars(state.graph).update(fields["graph"])
        state.manifest_signature = fields["manifest_signature"]
        state.inputs = FileSnapshot.from_builtins(fields["inputs"])
        state.discovered_inputs = fields["discovered_inputs"]
        state.search_directories = DirectorySnapshot.from_builtins(fields["search_directories"])
        state.output_signatures = fields["output_signatures"]
        state.log_checksums = fields["log_checksums"]
        state.stale_causes = {name: StaleCause(*cause) for name, cause in fields["stale_causes"].items()}
        state.is_complete = fields["is_complete"]
        state.has_always_dirty_steps = fields["has_always_dirty_steps"]
        return state

    def save_to_disk(self) -> None:
        """Store the state. Increment `_FORMAT_VERSION` whenever these fields or those of `GraphSummary` change."""
        fields = {
            "graph": vars(self.graph),
            "manifest_signature": self.manifest_signature,
            "inputs": self.inputs.to_builtins(),
            "discovered_inputs": self.discovered_inputs,
            "search_directories": self.search_directories.to_builtins(),
            "output_signatures": self.output_signatures,
            "log_checksums": self.log_checksums,
            "stale_causes": {name: tuple(cause) for name, cause in self.stale_causes.items()},
            "is_complete": self.is_complete,
            "has_always_dirty_steps": self.has_always_dirty_steps,
        }
        disk_cache.save_entry(self._path, self._cache_key, fields)

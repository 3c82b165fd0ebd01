"""The state that `graph.GraphTracker` stores between builds."""

from __future__ import annotations

from torchforge.runtime import disk_cache
from torchforge.runtime.files import MISSING_SIGNATURE
from torchforge.runtime.snapshot import FileSnapshot

_FORMAT_VERSION = "2"


class GraphState:
    """What was last recorded about the CMake run that generated the graph of one build directory."""

    def __init__(self, build_dir: str) -> None:
        self.path = f"{build_dir}/forge/graph.record"

        self.configure_stamp_signature = MISSING_SIGNATURE
        """It identifies the CMake run, since each run rewrites `configure.stamp`."""
        self.inputs = FileSnapshot()
        """The files that CMake read or ran. A change to one requires a configure with an empty cache."""
        self.regeneration_triggers = FileSnapshot()
        """The other files that can make ninja rerun CMake, such as generated source lists and their inputs."""
        self.configured_files = FileSnapshot()
        """The outputs of `configure_file()`."""
        self.graph_file_signatures: dict[str, str] = {}
        """The output signatures of `build.ninja` and the other files that describe the build."""
        self.required_sources: set[str] = set()
        """The files outside the build directory without which ninja refuses to start."""
        self.generated_sources: set[str] = set()
        """The files outside the build directory that the build produces."""
        self.globs: list[tuple[str, bool, list[str]]] = []
        """Each `file_api.ConfigureGlob`, as a plain tuple, so that checking it does not require parsing the reply."""
        self.scan_signatures: dict[str, str] = {}
        """The signatures of the paths that the last source scan read. It is empty if a new scan is required."""

    @classmethod
    def from_disk(cls, build_dir: str) -> GraphState:
        """Load the state of `build_dir`. It is empty if the file is missing, corrupt or in another format."""
        state = cls(build_dir)
        fields = disk_cache.load_entry(state.path, _FORMAT_VERSION)
        if fields is None:
            return state
        state.configure_stamp_signature = fields["configure_stamp_signature"]
        state.inputs = FileSnapshot.from_builtins(fields["inputs"])
        state.regeneration_triggers = FileSnapshot.from_builtins(fields["regeneration_triggers"])
        state.configured_files = FileSnapshot.from_builtins(fields["configured_files"])
        state.graph_file_signatures = fields["graph_file_signatures"]
        state.required_sources = fields["required_sources"]
        state.generated_sources = fields["generated_sources"]
        state.globs = fields["globs"]
        state.scan_signatures = fields["scan_signatures"]
        return state

    def save_to_disk(self) -> None:
        """Store the state. Increment `_FORMAT_VERSION` whenever these fields change."""
        fields = {
            "configure_stamp_signature": self.configure_stamp_signature,
            "inputs": self.inputs.to_builtins(),
            "regeneration_triggers": self.regeneration_triggers.to_builtins(),
            "configured_files": self.configured_files.to_builtins(),
            "graph_file_signatures": self.graph_file_signatures,
            "required_sources": self.required_sources,
            "generated_sources": self.generated_sources,
            "globs": self.globs,
            "scan_signatures": self.scan_signatures,
        }
        disk_cache.save_entry(self.path, _FORMAT_VERSION, fields)

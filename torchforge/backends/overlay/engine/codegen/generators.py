"""Runs a code generator once on the base commit, and on the edited checkout whenever its inputs change."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from torchforge.backends.overlay.engine import naming, torch_layout
from torchforge.backends.overlay.engine.cache import get_shared_directory
from torchforge.backends.overlay.engine.cmake_model.custom_commands import GeneratorRule, get_overlay_arguments
from torchforge.backends.overlay.engine.cmake_model.values import BUILD_ROOT, SOURCE_ROOT
from torchforge.backends.overlay.engine.codegen.inputs import GeneratorInputs, Revision, get_stamp_path, read_stamp
from torchforge.backends.overlay.engine.ninja_file import GENERATE_RULE, SUPPORT_DIRECTORY, OverlayStep, RunSteps
from torchforge.backends.overlay.engine.tree import GeneratedFile, SourceTree
from torchforge.common.errors import ForgeError
from torchforge.runtime.digest import compute_digest
from torchforge.runtime.files import get_file_signature, read_bytes_or_empty, write_if_changed

GENERATOR_SECONDS = {torch_layout.ATEN: 20, torch_layout.AUTOGRAD: 9, torch_layout.STUBS: 7}
"""The estimated time of one run for all operators."""
_INCREMENTAL_SECONDS = 5
_COPY_SECONDS = 1
_OPERATOR_DATA = re.compile(r"/(native_functions|derivatives)\.yaml$")
_SHA256_LENGTH = 64


class GeneratorRequest(TypedDict):
    """The parameters of `support/run_generator.py`."""

    key: str
    edits: dict[str, str]
    checkout: str
    base_commit: str
    """The commit to extract into `source_directory`, or "" to run on the checkout."""
    shared_stamp: str
    reuses_base: bool
    source_directory: str
    output_directory: str
    checked_headers: str
    yaml_directory: str
    arguments: list[str]


class CodeGenerator:
    def __init__(self, tree: SourceTree, inputs: GeneratorInputs, name: str, rule: GeneratorRule) -> None:
        self.name = name
        self._tree = tree
        self._config = tree.config
        self._inputs = inputs
        self._arguments = get_overlay_arguments(name, rule["commands"][0])

    def get_pending_revisions(self) -> list[Revision]:
        """Return the required revisions whose output is missing or outdated."""
        return [revision for revision in self._get_required_revisions() if not self._is_current(revision)]

    def get_stamp_path(self, revision: Revision) -> Path:
        return get_stamp_path(self._config, self.name, revision)

    def get_shared_stamp_path(self) -> Path:
        """Return the stamp of the base commit's output that all checkouts share."""
        return get_shared_directory(self._config) / "generated" / f"{self.name}.json"

    def can_reuse_base(self) -> bool:
        """Return whether only operators were edited, so that the generator need not run for the others."""
        edited_inputs = self._inputs.filter_inputs(self.name, self._tree.differences)
        return self.name in torch_layout.CXX_GENERATORS and all(map(_OPERATOR_DATA.search, edited_inputs))

    def write_request(self, revision: Revision) -> None:
        """Write the parameters of `support/run_generator.py`, and invalidate the previous run."""
        stamp_path = self.get_stamp_path(revision)
        output_directory = stamp_path.with_suffix(".partial")
        is_base = revision == Revision.BASE
        source_directory = stamp_path.with_suffix(".sources") if is_base else self._config.root
        request: GeneratorRequest = {
            "key": self._config.cache_key,
            # Any edited file may turn out to be an input.
            "edits": {} if is_base else self._compute_digests(self._tree.differences),
            "checkout": str(self._config.root),
            "base_commit": self._config.base_commit if is_base else "",
            "shared_stamp": str(self.get_shared_stamp_path()),
            "reuses_base": not is_base and self.can_reuse_base(),
            "source_directory": str(source_directory),
            "output_directory": str(output_directory),
            "checked_headers": torch_layout.CHECKED_HEADERS if self.name == torch_layout.ATEN else "",
            "yaml_directory": self._config.get_value("FORGE_YAML"),
            "arguments": [
                argument.replace(BUILD_ROOT, str(output_directory)).replace(SOURCE_ROOT, str(source_directory))
                for argument in self._arguments
            ],
        }
        stamp_path.unlink(missing_ok=True)
        write_if_changed(stamp_path.with_suffix(".request"), json.dumps(request))

    def create_steps(self) -> list[OverlayStep]:
        """Return one step for each pending revision."""
        return [self.create_step(revision) for revision in self.get_pending_revisions()]

    def create_step(self, revision: Revision) -> OverlayStep:
        script = SUPPORT_DIRECTORY / "run_generator.py"
        stamp_path = self.get_stamp_path(revision)
        # Python validates cached bytecode by modification time, and would write it into the checkout.
        no_bytecode_options = ["-B", "-X", f"pycache_prefix={stamp_path.with_suffix('.none')}"]
        python = self._config.get_value("FORGE_PYTHON")
        command = [python, "-E", *no_bytecode_options, str(script), str(stamp_path.with_suffix(".request"))]
        seconds = GENERATOR_SECONDS[self.name]
        if revision == Revision.BASE:
            description = f"Generating {self.name} code as in the wheel"
            if self.get_shared_stamp_path().exists():
                description = f"Copying the prepared {self.name} code"
                seconds = _COPY_SECONDS
        else:
            description = f"Generating {self.name} code from your edits"
            if self.can_reuse_base():
                seconds = _INCREMENTAL_SECONDS
        output = str(stamp_path.relative_to(self._config.work_directory))
        return OverlayStep(GENERATE_RULE, output, script, command, description, seconds)

    def collect_output(self) -> dict[str, GeneratedFile]:
        """Return the generated files by path. An unchanged file has the same location for both revisions.

        Unchanged headers that the wheel ships are omitted.
        """
        listings = {revision: self._read_output_listing(revision) or {} for revision in self._get_required_revisions()}
        base_digests = listings.get(Revision.BASE, {})
        edited_digests = listings.get(Revision.EDITED, base_digests)
        files = {}
        for path in sorted(base_digests.keys() | edited_digests.keys()):
            is_unchanged = base_digests.get(path) == edited_digests.get(path)
            is_shipped = path in self._tree.wheel_generated_headers
            if torch_layout.UNCOMPILED_OUTPUT.search(path) or (is_unchanged and is_shipped):
                continue
            base_file = None
            if path in base_digests:
                base_file = self._get_output_directory(Revision.BASE) / path
                if is_shipped:
                    self._verify_shipped_header(path, base_file)
            edited_file = None
            if is_unchanged:
                edited_file = base_file
            elif path in edited_digests:
                edited_file = self._get_output_directory(Revision.EDITED) / path
            files[path] = GeneratedFile(base_file, edited_file)
        return files

    def _get_required_revisions(self) -> list[Revision]:
        revisions = []
        # Type stubs are replaced in full, so they need no base version to be compared with.
        if self.name in torch_layout.CXX_GENERATORS:
            revisions.append(Revision.BASE)
        if self._inputs.filter_inputs(self.name, self._tree.differences):
            revisions.append(Revision.EDITED)
        return revisions

    def _verify_shipped_header(self, path: str, base_file: Path) -> None:
        """Raise ForgeError unless the wheel's header `path` matches `base_file`.

        Compiling only the differences is correct only if the wheel was built from the same generated code.
        """
        shipped_content = read_bytes_or_empty(self._tree.wheel.site_packages / naming.get_shipped_path(path))
        wrapper_match = torch_layout.HEADER_WRAPPING.match(shipped_content)
        if wrapper_match:
            shipped_content = wrapper_match[1]
        if _get_code_lines(shipped_content) != _get_code_lines(read_bytes_or_empty(base_file)):
            raise ForgeError(
                "wheel-is-not-base",
                f"The wheel's {path} differs from the one that commit {self._config.base_commit[:10]} generates.",
                fix="Specify the wheel's commit with `--base REV`, or build from source.",
            )

    def _get_output_directory(self, revision: Revision) -> Path:
        return self.get_stamp_path(revision).with_suffix("")

    def _compute_digests(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the digest of each file of the checkout in `paths`. That of a deleted file is empty."""
        digests = {}
        for path in paths:
            file = self._config.root / path
            digests[path] = compute_digest(read_bytes_or_empty(file), _SHA256_LENGTH) if file.is_file() else ""
        return digests

    def _is_current(self, revision: Revision) -> bool:
        """Return whether the last run for `revision` is complete, and its edited inputs are still the same."""
        stamp = read_stamp(self._config, self.name, revision)
        if stamp is None or self._read_output_listing(revision) is None:
            return False
        if revision == Revision.BASE:
            return True
        inputs = self._inputs.filter_inputs(self.name, {*self._tree.differences, *stamp["edits"]})
        recorded_digests = {path: stamp["edits"][path] for path in inputs if path in stamp["edits"]}
        return recorded_digests == self._compute_digests(path for path in inputs if path in self._tree.differences)

    def _read_output_listing(self, revision: Revision) -> dict[str, str] | None:
        """Return the digest of each output by path, or None if the listing is missing or corrupt."""
        listing_path = self.get_stamp_path(revision).with_suffix(".outputs")
        try:
            return dict(json.loads(listing_path.read_text(encoding="utf-8")))
        except (FileNotFoundError, TypeError, ValueError):
            return None


def run_generators(
    tree: SourceTree, inputs: GeneratorInputs, generators: list[CodeGenerator], run_steps: RunSteps
) -> None:
    """Run the pending revisions of `generators`.

    A run is invalidated if one of its inputs was saved in the meantime, because it may have read either version. A run
    that can reuse the base commit's remains pending if that is pending too.
    """
    config = tree.config
    signatures = {path: get_file_signature(config.root / path) for path in tree.differences}
    steps = []
    for generator in generators:
        revisions = generator.get_pending_revisions()
        if Revision.BASE in revisions and generator.can_reuse_base():
            revisions = [Revision.BASE]
        for revision in revisions:
            generator.write_request(revision)
            steps.append(generator.create_step(revision))
    try:
        run_steps(steps)
    finally:
        inputs.clear_cache()
        edited_paths = {*signatures, *SourceTree(config, tree.wheel).differences}
        saved_paths = [path for path in edited_paths if signatures.get(path) != get_file_signature(config.root / path)]
        for generator in generators:
            if inputs.filter_inputs(generator.name, saved_paths):
                generator.get_stamp_path(Revision.EDITED).unlink(missing_ok=True)


def _get_code_lines(content: bytes) -> list[bytes]:
    """Omit blank lines and the "generated" comment, which contains the path that the script was started with."""
    return [line for line in content.splitlines() if line.strip() and b"generated" not in line.partition(b"//")[2]]

"""usage: run.py steps.publish ROOT PACKAGE RECORDS_DIRECTORY CMAKE

Bring the package directory up to date with the build. Libraries are installed as hard links. CMake's install, which
visits thousands of headers, runs only when another file has changed. Files that are no longer installed are removed.
"""

from __future__ import annotations

import os
from pathlib import Path

from torchforge.runtime.files import (
    MISSING_SIGNATURE,
    get_file_signature,
    get_output_signature,
    read_text_or_empty,
    remove_files,
    write_atomically,
    write_depfile,
    write_if_changed,
)
from torchforge.runtime.steps.hard_links import replace_with_hard_link
from torchforge.runtime.steps.publish_record import InstalledCopy, PublishRecord
from torchforge.runtime.torch_cache_script import update_installed_script

_OUTPUT_DIRECTORY_NAMES = ("bin", "include", "lib", "lib64", "share", "test")
# "grind.h" matches valgrind.h and callgrind.h, which are copied into a source directory.
_OUTPUT_SUFFIXES = (".so", "grind.h")


def main(arguments: list[str]) -> None:
    root, package, records_directory, cmake = arguments
    _Publisher(root, package, records_directory, cmake).publish_build()


class _Publisher:
    def __init__(self, root: str, package: str, records_directory: str, cmake: str) -> None:
        self._root = root
        self._package = package
        self._records_directory = records_directory
        self._cmake = cmake
        self._configure_stamp = f"{records_directory}/configure.stamp"
        self._record = PublishRecord(root)
        # `cmake/Publish.cmake` lists each built file as "link <path>" or "copy <path>".
        artifact_lines = read_text_or_empty(f"{records_directory}/artifacts.txt").splitlines()
        self._linkable_files = {line.removeprefix("link ") for line in artifact_lines if line.startswith("link ")}

    def publish_build(self) -> None:
        record = self._record
        for built_path, installed_path in record.hard_links.items():
            if built_path in self._linkable_files:
                replace_with_hard_link(built_path, installed_path)
        stale_copies = {
            path
            for path, copy in record.copies.items()
            if get_file_signature(copy.source) != copy.source_signature
            or get_output_signature(path) != copy.output_signature
        }
        if stale_copies or self._has_changed_rules():
            self._run_install(stale_copies)
            record.save_to_disk()
        build_dir = Path(self._records_directory).parent
        self._write_step_outputs(update_installed_script(Path(self._root), self._package, build_dir, record))

    def _has_changed_rules(self) -> bool:
        """Return whether a configure ran, another preset was published, or an install script was modified."""
        signatures = self._record.script_signatures
        if self._configure_stamp not in signatures:
            return True
        return any(get_file_signature(path) != signature for path, signature in signatures.items())

    def _run_install(self, stale_copies: set[str]) -> None:
        """Run CMake's install, remove obsolete files, and update the record."""
        # This step runs after every edit, and usually does not need these modules.
        from torchforge.runtime.snapshot import compute_file_digest
        from torchforge.runtime.steps.install import run_install
        from torchforge.runtime.steps.install_rules import NO_SOURCE, InstallRules

        record = self._record
        build_dir = os.path.dirname(self._records_directory)
        rules = InstallRules(build_dir, self._root, self._package)
        script_signatures = {path: get_file_signature(path) for path in (self._configure_stamp, *rules.scripts)}
        if rules.logic_digest != record.logic_digest:
            stale_copies = set(record.copies)

        # CMake skips a hard link to its source and omits it from the manifest, so these are carried over.
        hard_links = {
            built_path: installed_path
            for built_path, installed_path in record.hard_links.items()
            if built_path in self._linkable_files and rules.find_source(installed_path) == built_path
        }
        linked_paths = set(hard_links.values())
        remove_files(*(set(record.output_files) - record.copies.keys() - linked_paths))

        existing_copies = {path: copy for path, copy in record.copies.items() if path not in linked_paths}
        # A destination that another program wrote is copied again, but keeps its mtime if its content is right.
        unrecorded_paths = set(rules.find_existing_destinations()) - record.copies.keys() - linked_paths
        for path in unrecorded_paths:
            existing_copies[path] = InstalledCopy(
                NO_SOURCE, MISSING_SIGNATURE, get_output_signature(path), compute_file_digest(path)
            )
        copies = run_install(self._cmake, build_dir, rules, existing_copies, stale_copies | unrecorded_paths)

        for path in record.copies.keys() - copies.keys():
            # Outside the output directories, a stale file may be a source that git has written since the last install.
            is_unmodified_copy = path not in stale_copies and rules.find_source(path) != path
            if self._is_build_output(path) or is_unmodified_copy:
                remove_files(path)

        for path, copy in copies.items():
            if copy.source in self._linkable_files:
                hard_links[copy.source] = path
        for built_path, installed_path in hard_links.items():
            replace_with_hard_link(built_path, installed_path)
            copies.pop(installed_path, None)

        record.output_files = sorted(filter(self._is_build_output, [*copies, *hard_links.values()]))
        record.copies = copies
        record.hard_links = hard_links
        record.script_signatures = script_signatures
        record.logic_digest = rules.logic_digest

    def _is_build_output(self, path: str) -> bool:
        """Return whether only a build creates `path`. An install may also overwrite a file that git tracks."""
        if not path.startswith(f"{self._root}/"):
            return False
        directories = [f"{self._package}/{name}/" for name in _OUTPUT_DIRECTORY_NAMES]
        directories.append(f"{self._package}gen/packaged/")
        return path.removeprefix(f"{self._root}/").startswith(tuple(directories)) or path.endswith(_OUTPUT_SUFFIXES)

    def _write_step_outputs(self, cache_script: Path) -> None:
        """Write the list of installed files, the depfile and the stamp."""
        record = self._record
        # `StepTracker` reruns this step when a file in this list is modified or removed.
        list_path = f"{self._records_directory}/installed.txt"
        installed_files = [*record.copies, *record.hard_links.values(), record.path, cache_script, list_path]
        write_if_changed(list_path, "".join(f"{path}\n" for path in installed_files))

        stamp = f"{self._records_directory}/publish.stamp"
        sources = {copy.source for copy in record.copies.values() if copy.source}
        write_depfile(f"{self._records_directory}/publish.d", stamp, sorted(sources | record.script_signatures.keys()))
        write_atomically(stamp, "")

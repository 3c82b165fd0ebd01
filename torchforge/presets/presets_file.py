"""Adds and removes forge's entries in the checkout's presets files, and preserves all their other content."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.presets.document import (
    GENERATED_DESCRIPTION,
    SECTIONS,
    PresetEntry,
    PresetsDocument,
    create_vendor_marker,
    is_generated_entry,
    iterate_entries,
    list_generated_entries,
    read_document,
)
from torchforge.runtime.files import write_if_changed
from torchforge.settings.preset_names import Preset
from torchforge.settings.variables import get_setting_names
from torchforge.tools import git
lazy from torchforge.presets.cmake_inputs import CMakeInputs

CMAKE_NAME_PREFIX = "forge-"
"""The prefix of a preset's CMake name, if the tree already uses the plain name."""
_PROJECT_FILE_NAME = "CMakePresets.json"
_USER_FILE_NAME = "CMakeUserPresets.json"
FILE_NAMES = (_PROJECT_FILE_NAME, _USER_FILE_NAME)
_MIN_SCHEMA_VERSION = 3
# CMake reads these environment variables before forge's modules run, so the preset itself has to clear them.
_READ_BEFORE_PROJECT = ("CMAKE_TOOLCHAIN_FILE", "CMAKE_SYSROOT")


@dataclass(frozen=True)
class PresetsEdit:
    """A pending change to the presets file `path`."""

    path: Path
    before: PresetsDocument | None
    after: PresetsDocument

    @property
    def has_only_generated_entries(self) -> bool:
        other_keys = self.after.keys() - {"version", *SECTIONS}
        return not other_keys and all(map(is_generated_entry, iterate_entries(self.after)))

    def write_file(self) -> bool:
        """Apply the edit and return whether the file changed. A file with equivalent JSON keeps its formatting."""
        if self.after == self.before:
            return False
        return write_if_changed(self.path, json.dumps(self.after, indent=2, ensure_ascii=False) + "\n")


def create_preset_entries(preset: Preset, inputs: CMakeInputs, root: Path, jobs: int) -> dict[str, PresetEntry]:
    """Return the configure, build and test entries of `preset`, by section."""
    name = preset.cmake_name
    marker = create_vendor_marker(name)
    configure_entry: PresetEntry = {"name": name}
    if preset.parent:
        configure_entry["inherits"] = preset.parent
    configure_entry |= {
        "description": GENERATED_DESCRIPTION,
        "generator": "Ninja",
        "binaryDir": "${sourceDir}/build/${presetName}",
        "cacheVariables": _create_cache_variables(inputs, root),
        "environment": _create_environment(inputs, root),
        "vendor": marker,
    }
    return {
        "configurePresets": configure_entry,
        "buildPresets": {"name": name, "configurePreset": name, "jobs": jobs, "vendor": marker},
        "testPresets": {"name": name, "configurePreset": name, "output": {"outputOnFailure": True}, "vendor": marker},
    }


def plan_edit(root: Path, entries: dict[str, PresetEntry]) -> PresetsEdit:
    """Validate both presets files in `root`, and return the unapplied edit that adds or replaces `entries`."""
    documents = _read_documents(root)
    target_name = _select_target_file(root, documents)
    before = documents.get(target_name)
    after = _reconcile_with_tree(before or {}, read_tree_presets(root))
    after["version"] = max(after.get("version", 0), _MIN_SCHEMA_VERSION)
    documents[target_name] = after
    for section, entry in entries.items():
        for file_name, document in documents.items():
            _check_name_available(root / file_name, document.get(section, ()), entry["name"], file_name == target_name)
        after[section] = _add_or_replace_entry(after.get(section, []), entry)
    return PresetsEdit(root / target_name, before, after)


def list_generated_presets(root: Path) -> list[str]:
    """Return the names, as forge's commands accept them, of the presets that forge has written in `root`."""
    names = []
    for document in _read_documents(root).values():
        names += [entry["name"].removeprefix(CMAKE_NAME_PREFIX) for entry in list_generated_entries(document)]
    return list(dict.fromkeys(names))


def read_tree_presets(root: Path) -> dict[str, PresetEntry]:
    """Return, by name, the configure presets of a CMakePresets.json that belongs to the tree."""
    if not _has_tree_presets(root):
        return {}
    document = read_document(root / _PROJECT_FILE_NAME) or {}
    return {entry["name"]: entry for entry in document.get("configurePresets", ())}


def remove_generated_entries(root: Path) -> None:
    """Remove forge's entries from the untracked presets files in `root`, and delete a file that has no other content.

    An entry that one of the user's presets refers to is retained.
    """
    tracked_names = git.list_tracked_files(root, FILE_NAMES) or ()
    documents = _read_documents(root)
    referenced_names = _find_names_referenced_by_user(documents.values())
    for file_name, document in documents.items():
        if file_name in tracked_names or not list_generated_entries(document):
            continue
        remaining = dict(document)
        for section in document.keys() & SECTIONS:
            remaining[section] = [
                entry
                for entry in document[section]
                if not is_generated_entry(entry) or entry["name"] in referenced_names
            ]
        if any(value for key, value in remaining.items() if key != "version"):
            PresetsEdit(root / file_name, document, remaining).write_file()
        else:
            (root / file_name).unlink()


def _create_cache_variables(inputs: CMakeInputs, root: Path) -> dict[str, str]:
    variables = {name: _escape_value(value, root) for name, value in inputs.variables.items()}
    variables["FORGE_PRESET"] = "${presetName}"
    variables["FORGE_SHELL_SETTINGS"] = ";".join(sorted(get_setting_names() - inputs.environment.keys()))
    return variables


def _create_environment(inputs: CMakeInputs, root: Path) -> dict[str, str]:
    # A null would leave the shell's value in effect, so these are set to "" and forge's CMake modules unset them.
    unset_names = [name for name, value in inputs.environment.items() if value is None]
    unset_names += _READ_BEFORE_PROJECT
    environment = dict.fromkeys(unset_names, "")
    for name, value in inputs.environment.items():
        if value is not None:
            environment[name] = _escape_value(value, root)
    environment["FORGE_UNSET"] = " ".join(unset_names)
    return environment


def _escape_value(value: str, root: Path) -> str:
    """Return the CMake list `value` with each `$` escaped, and with `${sourceDir}` in place of a leading `root`.

    With the macro, paths agree with CMake's own even if the checkout is reached through a symlink.
    """
    items = []
    for item in value.split(";"):
        if item.startswith(("CCACHE_", "FORGE_")):
            # A `NAME=value` setting of the compiler launcher.
            name, separator, setting = item.partition("=")
            items.append(name + separator + _escape_item(setting, root))
        else:
            items.append(_escape_item(item, root))
    return ";".join(items)


def _escape_item(text: str, root: Path) -> str:
    if text == str(root) or text.startswith(f"{root}/"):
        return "${sourceDir}" + text.removeprefix(str(root)).replace("$", "${dollar}")
    return text.replace("$", "${dollar}")


def _read_documents(root: Path) -> dict[str, PresetsDocument]:
    """Return the content of the presets files that exist in `root`, by file name."""
    documents = {name: read_document(root / name) for name in FILE_NAMES}
    return {name: document for name, document in documents.items() if document is not None}


def _has_tree_presets(root: Path) -> bool:
    if not (root / _PROJECT_FILE_NAME).exists():
        return False
    tracked_names = git.list_tracked_files(root, [_PROJECT_FILE_NAME])
    if tracked_names is None:
        # Outside a git repository, a file without generated entries is assumed to belong to the tree.
        return not list_generated_entries(read_document(root / _PROJECT_FILE_NAME))
    return bool(tracked_names)


def _select_target_file(root: Path, documents: Mapping[str, PresetsDocument]) -> str:
    """Return the name of the file that receives forge's entries. It is never a file that git tracks."""
    tracked_names = git.list_tracked_files(root, FILE_NAMES) or ()
    belongs_to_tree = _PROJECT_FILE_NAME in tracked_names or _has_tree_presets(root)
    if not belongs_to_tree and not list_generated_entries(documents.get(_USER_FILE_NAME)):
        return _PROJECT_FILE_NAME
    if _USER_FILE_NAME in tracked_names:
        raise ForgeError(
            "presets-file-tracked",
            f"git tracks {_USER_FILE_NAME}, and forge never edits a tracked file.",
            fix=f"Run `git rm --cached {_USER_FILE_NAME}`.",
        )
    return _USER_FILE_NAME


def _reconcile_with_tree(document: PresetsDocument, tree_presets: Mapping[str, PresetEntry]) -> PresetsDocument:
    """Return a copy of `document` whose generated entries are consistent with `tree_presets`.

    A branch switch can add or remove presets of the tree. One duplicate name or missing parent invalidates all presets.
    """
    reconciled = dict(document)
    for section in document.keys() & SECTIONS:
        reconciled[section] = []
        for entry in map(dict, document[section]):
            if is_generated_entry(entry):
                if entry["name"] in tree_presets:
                    continue
                if str(entry.get("inherits")) not in tree_presets:
                    entry.pop("inherits", None)
            reconciled[section].append(entry)
    return reconciled


def _check_name_available(path: Path, entries: Iterable[PresetEntry], name: str, is_target_file: bool) -> None:
    """Raise ForgeError if one of the `entries` of `path` has `name`, unless it is a generated one being replaced."""
    for entry in entries:
        if entry["name"] == name and not (is_target_file and is_generated_entry(entry)):
            raise ForgeError(
                "preset-name-taken",
                f"{path} already has a preset called '{name}' that forge may not replace.",
                fix=f"Rename the preset '{name}' in that file, or select another one with `--preset`.",
            )


def _add_or_replace_entry(entries: list[PresetEntry], new_entry: PresetEntry) -> list[PresetEntry]:
    name = new_entry["name"]
    if all(entry["name"] != name for entry in entries):
        return [*entries, new_entry]
    return [new_entry if entry["name"] == name else entry for entry in entries]


def _find_names_referenced_by_user(documents: Iterable[PresetsDocument]) -> list[object]:
    """Return the values of `inherits` and `configurePreset` in the entries that forge did not generate."""
    names: list[object] = []
    for document in documents:
        for entry in iterate_entries(document):
            if is_generated_entry(entry):
                continue
            for reference in (entry.get("inherits"), entry.get("configurePreset")):
                if isinstance(reference, list):
                    names += reference
                else:
                    names.append(reference)
    return names

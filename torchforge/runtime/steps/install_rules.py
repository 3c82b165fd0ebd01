"""The source of each installed file, and the scripts that an install runs, from CMake's File API."""

from __future__ import annotations

import os
import re

from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.file_api import FileApiReply, InstalledPath, Installer
from torchforge.runtime.files import read_bytes_if_readable, read_text_or_empty
from torchforge.runtime.incremental.scripts import ScriptFinder

NO_SOURCE = ""
"""The source of an installed file that no rule copies, such as one that `install(CODE)` writes."""
_INCLUDE_COMMAND = re.compile(r'^ *include\("((?:[^"\\]|\\.)*)"', re.M)


class InstallRules:
    def __init__(self, build_dir: str, root: str, package: str) -> None:
        self._prefix = f"{root}/{package}"
        self._file_sources: dict[str, str] = {}
        # Both paths of each entry are absolute and end in a slash.
        self._directory_rules: list[InstalledPath] = []

        reply = FileApiReply(build_dir)
        # The reply also has the directories with EXCLUDE_FROM_ALL, whose rules an install does not run.
        included_directories = set(read_text_or_empty(f"{build_dir}/forge/install-directories.txt").splitlines())
        rule_descriptions = []
        generated_scripts = []
        for directory in reply.directories:
            if directory.binary_directory not in included_directories:
                continue
            installers = reply.read_installers(directory)
            for installer in installers:
                self._add_installer(installer)
                rule_descriptions.append([installer.kind, installer.destination])
            # The reply does not have the text of `install(CODE)`. Only the directory's generated script does.
            if any(installer.kind in ("code", "script") for installer in installers):
                generated_scripts.append(directory.install_script)

        self.scripts = self._find_scripts(generated_scripts, build_dir, ScriptFinder(root, package))
        """The source files that an install runs, such as the script that wraps PyTorch's headers."""
        script_texts = [_read_script(path) for path in generated_scripts + self.scripts]
        self.logic_digest = compute_json_digest([rule_descriptions, script_texts])
        """A digest of the list of rules and of all the code that an install runs."""

    def find_source(self, installed_path: str) -> str:
        """Return the file that a rule copies to `installed_path`, or `NO_SOURCE`. A later rule overrides an earlier."""
        if installed_path in self._file_sources:
            return self._file_sources[installed_path]
        for rule in reversed(self._directory_rules):
            if installed_path.startswith(rule.destination):
                source = rule.source + installed_path.removeprefix(rule.destination)
                if os.path.lexists(source):
                    return source
        return NO_SOURCE

    def find_existing_destinations(self) -> list[str]:
        """Return the existing files that a rule would overwrite, whichever program created them."""
        paths = list(self._file_sources)
        for destination in {rule.destination for rule in self._directory_rules if rule.destination != rule.source}:
            for directory, _, names in os.walk(destination):
                paths += [os.path.normpath(os.path.join(directory, name)) for name in names]
        return [path for path in paths if os.path.isfile(path) and self.find_source(path) not in (NO_SOURCE, path)]

    def _add_installer(self, installer: Installer) -> None:
        for path in installer.paths:
            destination = os.path.normpath(os.path.join(self._prefix, path.destination))
            if installer.kind == "directory":
                self._directory_rules.append(InstalledPath(f"{path.source}/", f"{destination}/"))
            else:
                self._file_sources[destination] = path.source

    def _find_scripts(self, generated_scripts: list[str], build_dir: str, finder: ScriptFinder) -> list[str]:
        """Return the source files that `generated_scripts` include, read or run, directly or indirectly."""
        listfiles = list(generated_scripts)
        for listfile in listfiles:
            for quoted_path in _INCLUDE_COMMAND.findall(_read_script(listfile)):
                path = re.sub(r"\\(.)", r"\1", quoted_path).replace("${CMAKE_INSTALL_PREFIX}", self._prefix)
                path = os.path.normpath(path)
                # The scripts of subdirectories that run code are already in `generated_scripts`.
                if path not in listfiles and os.path.basename(path) != "cmake_install.cmake":
                    listfiles.append(path)
        scripts = [path for path in listfiles if not path.startswith(f"{build_dir}/") and os.path.isfile(path)]
        for listfile in listfiles:
            scripts += finder.find_listfile_inputs(listfile)
        return scripts


def _read_script(path: str) -> str:
    return os.fsdecode(read_bytes_if_readable(path))

"""Reads the globs with CONFIGURE_DEPENDS from CMake's `VerifyGlobs.cmake`. The File API has them only from 3.30 on."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from torchforge.runtime.files import read_text_or_empty

_GLOB_CHECK = re.compile(r'^file\(GLOB(_RECURSE)? NEW_GLOB (.*?)"([^"]*)"\)\nset\(OLD_GLOB\n(.*?)^  \)', re.M | re.S)


class ConfigureGlob(NamedTuple):
    """A `file(GLOB)` or `file(GLOB_RECURSE)` with CONFIGURE_DEPENDS."""

    pattern: str
    is_recursive: bool
    matches: list[str]
    """The normalized, absolute paths that it matched when CMake ran."""


def read_configure_globs(build_dir: str) -> list[ConfigureGlob]:
    script = read_text_or_empty(f"{build_dir}/CMakeFiles/VerifyGlobs.cmake")
    globs = []
    for recurse_suffix, options, pattern, match_list in _GLOB_CHECK.findall(script):
        base_directory = "".join(re.findall(r'RELATIVE "([^"]*)"', options))
        paths = re.findall(r'"(.*)"', match_list)
        matches = [os.path.normpath(os.path.join(base_directory, path)) for path in paths]
        globs.append(ConfigureGlob(pattern, bool(recurse_suffix), matches))
    return globs

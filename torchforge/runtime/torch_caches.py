"""Keys PyTorch's run-time caches by the code that they depend on. This module runs in the process that imports torch.

Inductor and `cpp_extension` identify torch's headers by their directory alone, and Inductor's graph caches hash only
torch's Python files. `torch_cache_script.py` writes a copy of this module that ends in a call of `apply_cache_keys`,
so it imports nothing from forge.
"""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_APPLIED_KEYS_VARIABLE = "FORGE_CACHE_KEYS"
_TAG_VARIABLE = "TORCH_COMPILE_CACHE_KEY_TAG"
_KEY_SUFFIX = re.compile(r"/?forge-[0-9a-f]{16}$")
_EXTENSION_MODULE = "torch.utils.cpp_extension"


def apply_cache_keys(cache_root: str, header_key: str, code_key: str, jiterator_key: str) -> None:
    """Add the keys to the variables that name the caches. A cache without a variable goes under `cache_root`.

    `jiterator_key` is empty if the tree has no jiterator.
    """
    applied_keys = f"{header_key} {code_key} {jiterator_key}"
    # A parent with the same build has keyed the variables already. If it set one since, it expects that exact value.
    is_inherited = os.environ.get(_APPLIED_KEYS_VARIABLE) == applied_keys
    os.environ[_APPLIED_KEYS_VARIABLE] = applied_keys
    caches = (
        ("TORCHINDUCTOR_CACHE_DIR", "inductor", header_key),
        ("TORCH_EXTENSIONS_DIR", "extensions", header_key),
        ("PYTORCH_KERNEL_CACHE_PATH", "jiterator", jiterator_key),
    )
    for variable, default_name, key in caches:
        if key and not (is_inherited and os.environ.get(variable)):
            parent_directory = _get_value_without_key(variable) or os.path.join(cache_root, default_name)
            # The jiterator does not create a directory that its variable names.
            os.environ[variable] = _create_keyed_directory(parent_directory, key)
    # The tag is part of the key of each compiled graph, which depends on decompositions and derivatives in C++.
    os.environ[_TAG_VARIABLE] = f"{_get_value_without_key(_TAG_VARIABLE)}forge-{code_key}"
    sys.meta_path.insert(0, _ExtensionModuleFinder(os.path.join(cache_root, "include"), header_key))


def _get_value_without_key(variable: str) -> str:
    return _KEY_SUFFIX.sub("", os.environ.get(variable, ""))


def _create_keyed_directory(parent_directory: str, key: str) -> str:
    directory = os.path.join(parent_directory, f"forge-{key}")
    try:  # noqa: SIM105
        os.makedirs(directory, exist_ok=True)
    except OSError:
        # An unwritable cache must not fail the import. torch reports it when it uses that cache.
        pass
    return directory


class _ExtensionModuleFinder:
    """Appends an empty directory that is named after the header key to `cpp_extension.include_paths()`.

    The key is then in each compiler command, which Inductor hashes and ninja compares. That covers the directories
    that no variable names at import time: precompiled headers, `load(build_directory=...)` and a later assignment.
    """

    def __init__(self, parent_directory: str, header_key: str) -> None:
        self._parent_directory = parent_directory
        self._header_key = header_key

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != _EXTENSION_MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            include_directory = _create_keyed_directory(self._parent_directory, self._header_key)
            spec.loader = _ExtensionModuleLoader(spec.origin, include_directory)
        return spec


class _ExtensionModuleLoader(SourceFileLoader):
    def __init__(self, path: str, include_directory: str) -> None:
        super().__init__(_EXTENSION_MODULE, path)
        self._include_directory = include_directory

    def exec_module(self, module: ModuleType) -> None:
        import functools

        super().exec_module(module)
        get_original_paths = module.include_paths

        @functools.wraps(get_original_paths)
        def get_include_paths(*arguments: object, **options: object) -> list[str]:
            return [*get_original_paths(*arguments, **options), self._include_directory]

        vars(module)["include_paths"] = get_include_paths

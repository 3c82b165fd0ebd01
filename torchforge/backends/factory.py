"""Selects the back end for a project directory and a preset. No other module tests the kind of build."""

from pathlib import Path

from torchforge.backends.cmake_backend import OVERLAY_PRESET_BASE, CMakeBackend
from torchforge.backends.interface import Backend
from torchforge.backends.state import load_state
from torchforge.checkout.location import find_root, is_checkout
from torchforge.common.errors import ForgeError
from torchforge.reporter import Reporter
lazy from torchforge.backends.extension.backend import ExtensionBackend
lazy from torchforge.backends.extension.project import find_extension_root
lazy from torchforge.backends.overlay.backend import OverlayBackend
lazy from torchforge.backends.source.backend import SourceBackend


def find_project_root(start_directory: Path) -> Path:
    """Return the PyTorch checkout that contains `start_directory`, or else the extension project that does."""
    try:
        return find_root(start_directory)
    except ForgeError:
        if not start_directory.is_dir():
            raise
        extension_root = find_extension_root(start_directory)
        if extension_root is None:
            raise
        return extension_root


def get_backend_class(root: Path, preset_name: str = "") -> type[Backend]:
    """Return the back end that builds the project at `root` with the preset `preset_name`."""
    if not is_checkout(root):
        return ExtensionBackend
    return _get_class_for_preset(preset_name)


def get_cmake_backend_class(root: Path, preset_name: str) -> type[CMakeBackend]:
    """Return the back end that configures `preset_name`. Raise ForgeError if the project at `root` has no presets."""
    if not is_checkout(root):
        raise ForgeError(
            "not-a-checkout",
            f"{root} is a project that is built on torch and not a PyTorch checkout, so it has no presets.",
            fix="Run `forge build`, with any settings in forge.toml.",
        )
    return _get_class_for_preset(preset_name)


def get_cmake_backend_classes() -> list[type[CMakeBackend]]:
    return [SourceBackend, OverlayBackend]


def load_backend(root: Path, reporter: Reporter, *, ignore_corrupt: bool = False) -> Backend | None:
    """Return the build at `root` as last configured, even if it is outdated, or None if it never was configured.

    An extension project stores no configuration, so it is planned from the current environment.
    """
    if not is_checkout(root):
        return ExtensionBackend.from_environment(root, reporter)
    state = load_state(root, ignore_corrupt=ignore_corrupt)
    if state is None:
        return None
    return _get_class_for_preset(state.configuration.preset)(root, state, reporter)


def require_cmake_backend(backend: Backend, error: ForgeError) -> CMakeBackend:
    """Return `backend` to a command that needs a CMake build. Raise `error` if it is another kind of build."""
    if not isinstance(backend, CMakeBackend):
        raise error
    return backend


def _get_class_for_preset(preset_name: str) -> type[CMakeBackend]:
    # `parse_preset` reads TOML files, which a no-op build cannot afford.
    if preset_name.partition("-")[0] == OVERLAY_PRESET_BASE:
        return OverlayBackend
    return SourceBackend

"""Applies what a tree's PEP 517 build backend declares to the settings and requirements of a source build."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchforge.checkout.packaging import parse_requirement_name
from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding, ForgeError
from torchforge.discovery.python import TargetPython
from torchforge.discovery.tools import find_tools
from torchforge.presets.upstream import read_inherited_variables
from torchforge.resolve.environment import find_unmet_requirements
from torchforge.settings.dependencies import DependencySetting
from torchforge.settings.layer import SettingsLayer
from torchforge.settings.merging import merge_layers
from torchforge.settings.model import Settings
from torchforge.settings.variables import RESERVED_VARIABLES, VARIANT_VARIABLE, is_setting

_INTERPRETER_VARIABLE = re.compile(r"Py|PY|SKBUILD_SOABI")


class DeclaredBuild(NamedTuple):
    checkout: Checkout
    settings: Settings
    findings: Sequence[Finding] = ()
    """The errors from querying the build backend. If there are any, `checkout` and `settings` are unchanged."""


def apply_declarations(
    checkout: Checkout,
    settings: Settings,
    layers: Sequence[SettingsLayer],
    python: TargetPython,
    environ: Mapping[str, str],
) -> DeclaredBuild:
    """Query the build backend of `checkout`, and add its requirements to `checkout` and its settings to `settings`.

    The tree's settings have lower precedence than all of the user's `layers` and than the preset.
    A failed query is returned and not raised, because `forge setup` may be about to install the missing package.
    """
    user_variables = dict(settings.preset.variables)
    for layer in reversed(layers):
        user_variables |= layer.variables
    query_environment = {name: value for name, value in environ.items() if not is_setting(name)} | user_variables
    # The backend rejects a variant that the tree does not list, such as cu130.
    query_environment[VARIANT_VARIABLE] = settings.preset.base if settings.preset.parent else ""
    try:
        query_python = _find_python_with_backend(checkout, python)
        cmake_version = find_tools(environ).cmake.version
        declarations = checkout.build_system.read_declarations(query_python, query_environment, cmake_version)
    except ForgeError as error:
        return DeclaredBuild(checkout, settings, error.findings)

    backend_variables = declarations.backend_variables
    if query_python != python.executable:
        # These variables describe the queried interpreter, which is forge's and not the target Python.
        backend_variables = {
            name: value for name, value in backend_variables.items() if not _INTERPRETER_VARIABLE.match(name)
        }
    packaging = replace(
        checkout.packaging,
        build_requirements=(*checkout.packaging.build_requirements, *declarations.build_requirements),
        run_requirements=tuple(declarations.run_requirements) or checkout.packaging.run_requirements,
        backend_variables=backend_variables,
    )

    declared_settings = {name: value for name, value in declarations.environment.items() if is_setting(name)}
    variables_by_file = {
        "pyproject.toml": {**declared_settings, **declarations.variables},
        "CMakePresets.json": read_inherited_variables(checkout.root, settings.preset),
    }
    overridden_names = {*user_variables, *settings.options, *RESERVED_VARIABLES}
    tree_layers = []
    for file_name, variables in variables_by_file.items():
        effective_variables = {name: value for name, value in variables.items() if name not in overridden_names}
        tree_layers.append(SettingsLayer(file_name, variables=effective_variables))
    if any(layer.variables for layer in tree_layers):
        settings = _merge_tree_layers(settings, layers, tree_layers)
    declared_environment = {name: value for name, value in declarations.environment.items() if not is_setting(name)}
    settings = replace(settings, environment={**declared_environment, **settings.environment})
    return DeclaredBuild(replace(checkout, packaging=packaging), settings)


def _merge_tree_layers(
    settings: Settings, user_layers: Sequence[SettingsLayer], tree_layers: Sequence[SettingsLayer]
) -> Settings:
    """Return `settings` with `tree_layers` merged below `user_layers`. A dependency that is already set is kept."""
    merged_settings = merge_layers([*user_layers, *tree_layers], settings.preset.name)
    dependencies = dict(settings.dependencies)
    for name, setting in settings.dependencies.items():
        if setting == DependencySetting():
            dependencies[name] = merged_settings.dependencies[name]
    return replace(
        settings,
        dependencies=dependencies,
        architectures=merged_settings.architectures,
        compilers=merged_settings.compilers,
        options=merged_settings.options,
        environment=merged_settings.environment,
        prefix_path=merged_settings.prefix_path,
    )


def _find_python_with_backend(checkout: Checkout, target_python: TargetPython) -> Path:
    """Return the target Python if it has a suitable scikit-build-core, or else the interpreter that runs forge."""
    requirements = ["scikit-build-core>=1.0"]
    requirements += [
        requirement
        for requirement in checkout.packaging.build_requirements
        if parse_requirement_name(requirement) == "scikit-build-core"
    ]
    if any(find_unmet_requirements(target_python, requirements)):
        return Path(sys.executable)
    return target_python.executable

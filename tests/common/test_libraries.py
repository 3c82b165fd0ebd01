import pytest

from torchforge.common.libraries import CUDA_LIBRARY_NAMES, LIBRARY_SPECS
from torchforge.discovery.search_paths import is_search_variable
from torchforge.settings.layer import ENVIRONMENT_SOURCE, SettingsLayer
from torchforge.settings.merging import merge_layers
from torchforge.settings.variables import is_setting


@pytest.fixture(params=LIBRARY_SPECS)
def spec(request):
    return LIBRARY_SPECS[request.param]


def test_spec_describes_an_installation(spec):
    assert spec.name.isidentifier()
    assert spec.name == spec.title.lower()
    assert spec.header.endswith(".h")
    assert spec.components
    assert spec.version_headers


def test_spec_has_either_a_cmake_switch_or_a_blas_name(spec):
    assert bool(spec.cmake_switch) != bool(spec.blas_name)
    # The value of BLAS is compared with the name.
    assert spec.blas_name.lower() in ("", spec.name)


@pytest.mark.parametrize("name", CUDA_LIBRARY_NAMES)
def test_cuda_library_states_the_consequence_of_its_absence(name):
    assert LIBRARY_SPECS[name].missing_consequence


# FindMKL derives the variable names from the files.
@pytest.mark.parametrize("name", [name for name in LIBRARY_SPECS if name != "mkl"])
def test_spec_has_a_cache_variable_for_each_component(name):
    assert len(LIBRARY_SPECS[name].cmake_library_variables) == len(LIBRARY_SPECS[name].components)


@pytest.mark.parametrize("name", [name for name, spec in LIBRARY_SPECS.items() if not spec.is_part_of_toolkit])
def test_separately_installed_library_can_be_located_and_installed(name):
    spec = LIBRARY_SPECS[name]
    assert spec.root_variables
    assert spec.cmake_include_variable
    assert spec.conda_alternatives
    assert all(spec.conda_alternatives)


def test_spec_has_no_string_in_place_of_a_tuple(spec):
    tuple_fields = ["components", "version_headers"]
    tuple_fields += [name for name, default in spec._field_defaults.items() if default == ()]
    assert [name for name in tuple_fields if not isinstance(getattr(spec, name), tuple)] == []
    assert all(isinstance(packages, tuple) for packages in spec.conda_alternatives)


def test_path_variables_of_spec_configure_only_that_library(spec):
    variables_by_field = {
        "root": spec.root_variables,
        "include_dir": spec.include_variables,
        "library_dir": spec.library_variables,
    }
    for field, variables in variables_by_field.items():
        for variable in variables:
            assert is_setting(variable)
            dependencies = merge_layers([SettingsLayer(ENVIRONMENT_SOURCE, variables={variable: "/x"})]).dependencies
            assert [name for name, setting in dependencies.items() if getattr(setting, field)] == [spec.name]


def test_module_variables_of_spec_affect_the_search(spec):
    assert all(is_search_variable(variable) for variable in spec.module_variables)

from support import write_file

from torchforge.backends.overlay.engine.configured_headers import render_configured_headers

ONEDNN = "checkout/third_party/oneDNN"
CONFIG_HEADER = "oneapi/dnnl/dnnl_config.h"
VERSION_HEADER = "oneapi/dnnl/dnnl_version.h"
OPTIONS = {"RUNTIME": "OMP", "SPARSE": "OFF", "GRAPH": "ON"}


def get_header_lines(directory, name):
    include_directories = [directory / "checkout", directory / ONEDNN / "include"]
    text = render_configured_headers(include_directories, directory / "torch", OPTIONS).get(name, "")
    return [line for line in text.splitlines() if line]


def write_version_template(directory):
    write_file(directory / ONEDNN / "CMakeLists.txt", 'set(PROJECT_VERSION "3.5.3")\n')
    template = '#define MINOR @DNNL_VERSION_MINOR@\n#define HASH "@UNKNOWN@"\n'
    write_file(directory / ONEDNN / f"include/{VERSION_HEADER}.in", template)


def test_disabled_options_are_removed_from_configured_header(tmp_path):
    write_file(tmp_path / ONEDNN / "include" / CONFIG_HEADER, "#define GUARD\n#define SPARSE\n#define GRAPH\n")
    assert get_header_lines(tmp_path, CONFIG_HEADER) == ["#define GUARD", "#define GRAPH"]


def test_template_takes_precedence_over_configured_header(tmp_path):
    write_file(tmp_path / ONEDNN / "include" / CONFIG_HEADER, "#define GUARD\n")
    template = "#cmakedefine RUNTIME USES_${RUNTIME}\n#cmakedefine SPARSE\n#cmakedefine01 GRAPH\n#cmakedefine01 OTHER\n"
    write_file(tmp_path / ONEDNN / f"include/{CONFIG_HEADER}.in", template)
    expected_lines = ["#define RUNTIME USES_OMP", "#define GRAPH 1", "#define OTHER 0"]
    assert get_header_lines(tmp_path, CONFIG_HEADER) == expected_lines


def test_version_header_uses_project_version(tmp_path):
    write_version_template(tmp_path)
    assert get_header_lines(tmp_path, VERSION_HEADER) == ["#define MINOR 5"]


def test_header_that_wheel_ships_is_not_configured(tmp_path):
    write_version_template(tmp_path)
    write_file(tmp_path / "torch/include" / VERSION_HEADER, "")
    assert get_header_lines(tmp_path, VERSION_HEADER) == []

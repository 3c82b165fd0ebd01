import pytest
from doctor_fixture import create_torch_package, extract_fix_command
from support import run_command

from torchforge.diagnose.foreign_torch import remove_foreign_torch_paths

SEARCH_PATH_ENTRIES = [("LD_LIBRARY_PATH", "torch/lib"), ("LD_PRELOAD", "torch/lib/libc10.so"), ("PYTHONPATH", "")]


@pytest.mark.parametrize(("variable", "relative_path"), SEARCH_PATH_ENTRIES)
def test_printed_command_removes_only_foreign_entry(doctor, variable, relative_path):
    foreign_entry = create_torch_package(doctor.root / "venv/site-packages") / relative_path
    checkout_entry = create_torch_package(doctor.root) / relative_path
    variables = {variable: f"{foreign_entry}:{checkout_entry}"}
    finding = doctor.expect_single_finding("foreign-libtorch-on-path", "warning", **variables)
    assert finding["evidence"] == str(foreign_entry)
    fixed_value = run_command("sh", "-c", f'{extract_fix_command(finding)}; printf %s "${variable}"').stdout
    assert fixed_value == str(checkout_entry)
    assert doctor.has_no_findings(**{variable: fixed_value})


@pytest.mark.parametrize(("variable", "relative_path"), SEARCH_PATH_ENTRIES)
def test_unsets_variable_with_only_foreign_entries(tmp_path, variable, relative_path):
    foreign_entry = create_torch_package(tmp_path / "site-packages") / relative_path
    environ, _ = remove_foreign_torch_paths({variable: str(foreign_entry), "A": "b"}, tmp_path, "torch")
    assert environ == {"A": "b"}

import pytest
from support import ExampleProject, write_file

CONFLICTED_FILE = "torch/csrc/Module.cpp"


@pytest.fixture
def conflicted_checkout(doctor):
    """A checkout in a merge that has a conflict in `CONFLICTED_FILE`."""
    checkout = ExampleProject(doctor.root, None)
    file = write_file(doctor.root / CONFLICTED_FILE)
    # A marker outside a complete conflict block must not be reported.
    write_file(doctor.root / "tools/merging.py", f"START_MARKER = '{'<' * 7} '\n")
    checkout.run_git("init", "-q", "-b", "main")
    checkout.commit_all()
    for branch in ("one", "two"):
        checkout.run_git("checkout", "-q", "-b", branch, "main")
        write_file(file, f"// shared\nint {branch};\n")
        checkout.commit_all()
    with pytest.raises(AssertionError, match="CONFLICT"):
        checkout.run_git("merge", "one")
    return checkout


def test_conflict_markers_are_error_and_unmerged_index_entry_is_warning(doctor, conflicted_checkout):
    assert doctor.expect_single_finding("merge-unfinished", "error")["evidence"] == f"{CONFLICTED_FILE}:2"
    write_file(doctor.root / CONFLICTED_FILE, "int both;\n")
    assert "unmerged" in doctor.expect_single_finding("merge-unfinished", "warning")["cause"]


def test_committed_markers_are_error_only_in_compiled_file(doctor, conflicted_checkout):
    file = doctor.root / CONFLICTED_FILE
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    conflicted_checkout.commit_all()
    doctor.expect_single_finding("merge-unfinished", "error")
    conflicted_checkout.run_git("mv", file, "torch/csrc/kernel.cu")
    doctor.expect_single_finding("merge-unfinished", "warning", USE_CUDA=0)

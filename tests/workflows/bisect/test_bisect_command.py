"""`forge bisect` on a source build of the example."""

import json
import re
import signal
from types import SimpleNamespace

import pytest
from example_kernel import ADD_CHECK_SCRIPT, ADD_KERNEL, SUM_EXPRESSION, capture_user_state
from json_contract import assert_documented_fields
from support import wait_until, write_file

pytestmark = pytest.mark.slow


@pytest.fixture
def commits(dev_project):
    """Four commits after the tag `first`, of which the first does not build and the third breaks the add kernel."""
    edits = [(SUM_EXPRESSION, f"{SUM_EXPRESSION} oops"), (" oops", ""), (SUM_EXPRESSION, f"1 + {SUM_EXPRESSION}")]
    for old_text, new_text in edits:
        dev_project.replace_text(ADD_KERNEL, old_text, new_text)
        dev_project.commit_all()
    dev_project.commit_all()
    unbuildable, last_good, first_bad, head = dev_project.run_git("rev-list", "--reverse", "first..").split()
    return SimpleNamespace(unbuildable=unbuildable, last_good=last_good, first_bad=first_bad, head=head)


def test_bisect_resumes_after_interrupt(dev_project, commits, tmp_path):
    waiting_marker = tmp_path / "waiting"
    resume_marker = tmp_path / "resume"
    # The first run blocks on the first good commit, which is its second step.
    script = (
        f"import os, time\n{ADD_CHECK_SCRIPT}"
        f"if not os.path.exists({str(resume_marker)!r}):\n"
        f"    open({str(waiting_marker)!r}, 'w')\n"
        "    time.sleep(600)\n"
    )
    write_file(dev_project.root / "repro.py", script)
    dev_project.run_forge("build")
    initial_state = capture_user_state(dev_project)
    arguments = ("bisect", "--json", "first", "HEAD", "--", "python", "repro.py")
    with dev_project.start_forge(*arguments) as forge:
        wait_until(lambda: waiting_marker.exists() or forge.poll() is not None, timeout_seconds=600)
        forge.send_signal(signal.SIGINT)
        assert forge.wait() == 130, forge.stdout.read()

    resume_marker.touch()
    result = dev_project.run_forge(*arguments)
    assert "Resuming after 1 step" in result.stderr
    document = json.loads(result.stdout)
    assert_documented_fields(["bisect"], document, is_success=True)
    assert document["first_bad"] == commits.first_bad
    bad_commits = [step["commit"] for step in document["steps"] if step["verdict"] == "bad"]
    assert bad_commits == [commits.head, commits.first_bad]
    assert capture_user_state(dev_project) == initial_state


def test_bisect_lists_suspects_around_unbuildable_commit(dev_project, commits):
    stderr = dev_project.expect_failure("bisect", "--trust-ends", "first", commits.last_good, "--", "false")
    assert re.search(
        rf"inconclusive.*one of 2.*{commits.unbuildable[:10]}.*{commits.last_good[:10]}", stderr, re.DOTALL
    )


def test_bisect_rejects_command_that_passes_on_bad_commit(dev_project, commits):
    assert "passes on the bad end" in dev_project.expect_failure("bisect", "first", commits.last_good, "--", "true")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["HEAD", "HEAD", "--", "true"], "older, good commit first"),
        (["first", "HEAD", "--", "forge", "test"], "builds each commit itself"),
    ],
)
def test_bisect_rejects_invalid_arguments(dev_project, arguments, expected_message):
    result = dev_project.run_forge("bisect", *arguments, check=False)
    assert result.returncode == 2, result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize(("options", "expected_status"), [(["--skip-unbuildable"], 125), ([], 1)])
def test_run_reports_failed_build_to_git_bisect_on_request(dev_project, options, expected_status):
    dev_project.replace_text(ADD_KERNEL, SUM_EXPRESSION, f"{SUM_EXPRESSION} oops")
    assert dev_project.run_forge("run", *options, "true", check=False).returncode == expected_status

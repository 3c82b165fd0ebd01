from types import SimpleNamespace

import pytest
from support import write_file

from torchforge.common.errors import ForgeError
from torchforge.workflows.testing import branch
from torchforge.workflows.testing.by_change import DEFAULT_TOP_COUNT, SelectionLimits, plan_tests_for_changes
from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.durations import DurationTable
from torchforge.workflows.testing.plan import SelectedTest
from torchforge.workflows.testing.pytest_process import EventKind, PluginEvent, RunResult

TWO_OPERATOR_KERNEL = "aten/src/ATen/native/cpu/BothKernel.cpp"
LOWERING_MODULE = "torch/_inductor/lowering.py"


def plan_changed_files(root, since=None):
    return plan_tests_for_changes(
        root, ChangeSet.from_working_tree(root, since), None, SelectionLimits(budget_seconds=None)
    )


def plan_paths(root, *paths, top_count=DEFAULT_TOP_COUNT):
    return plan_tests_for_changes(
        root, ChangeSet.from_arguments(root, root, paths), None, SelectionLimits(top_count, None)
    )


def get_keywords_by_paths(plan):
    return {tuple(sorted(run.paths)): run.keyword for run in plan.runs}


def test_paths_map_to_their_tests(checkout_root):
    paths = ("aten/src/ATen/native/cuda/Mix.cu", "torch/csrc/autograd/engine.cpp", "test/test_jit.py")
    plan = plan_paths(checkout_root, *paths)
    keywords = get_keywords_by_paths(plan)
    assert keywords["test/test_binary.py", "test/test_ops.py"] == "_blend"
    assert keywords["test/test_autograd.py",] is None
    assert keywords["test/test_jit.py",] is None
    assert plan.excluded_files["test/test_mps.py"] == "for Apple GPUs"
    assert [finding.kind for finding in plan.findings] == ["path-not-found"]


def test_reports_changed_files_without_tests(checkout_root):
    write_file(checkout_root / "c10/x.h")
    write_file(checkout_root / "c10/test/x_test.cpp")
    plan = plan_paths(checkout_root, "c10/x.h", "c10/test/x_test.cpp", "test/test_jit.py")
    header_finding, cpp_test_finding = plan.findings
    assert "c10/x.h" in header_finding.cause
    assert "C++ tests" in cpp_test_finding.cause


@pytest.mark.parametrize("path", ["c10/x.h", "README.md"])
def test_path_without_any_test_is_error(checkout_root, path):
    write_file(checkout_root / "c10/x.h")
    with pytest.raises(ForgeError, match="No test is known"):
        plan_paths(checkout_root, path)


def test_path_outside_checkout_is_error(checkout_root, tmp_path_factory):
    external_file = write_file(tmp_path_factory.mktemp("external") / "module.py")
    with pytest.raises(ForgeError, match="outside the checkout"):
        plan_paths(checkout_root, str(external_file))


def test_whole_kernel_file_selects_all_its_operators(repository):
    assert plan_paths(repository.root, TWO_OPERATOR_KERNEL).runs[0].keyword == "_blend or _fade"


def test_changed_lines_select_only_their_operator(repository):
    repository.replace_text(TWO_OPERATOR_KERNEL, "two()", "three()")
    plan = plan_changed_files(repository.root)
    assert len(plan.runs) == 1
    assert get_keywords_by_paths(plan) == {("test/test_ops.py", "test/test_unary_ufuncs.py"): "_fade"}


def test_file_that_uses_changed_symbol_ranks_first(repository):
    repository.replace_text(LOWERING_MODULE, "return 1", "return 3")
    path, reason = next(iter(plan_changed_files(repository.root).files.items()))
    assert path == "test/test_planner.py"
    assert reason.startswith("uses make_fallback, which you edited")


def test_history_relates_files_with_unrelated_names(repository):
    for number in range(3):
        repository.commit_files({"torch/hub.py": f"x = {number}", "test/test_jit.py": f"y = {number}"})
    plan = plan_paths(repository.root, "torch/hub.py", top_count=1)
    (run,) = plan.runs
    assert plan.files[run.paths[0]].startswith("edited together with hub.py in 4 commits")
    assert any("--top" in reason for reason in plan.excluded_files.values())


@pytest.mark.parametrize("since", [None, "main"])
def test_clean_working_tree_uses_branch_commits(repository, since):
    repository.run_git("switch", "-q", "-c", "work")
    repository.commit_files({"test/test_jit.py": "edited = True"})
    assert plan_changed_files(repository.root, since).files == {"test/test_jit.py": "you edited it"}


def test_tests_changed_on_branch_run_first(repository):
    repository.run_git("switch", "-q", "-c", "work")
    repository.commit_files({"test/test_jit.py": "def test_new(): ..."})
    repository.replace_text(LOWERING_MODULE, "return 1", "return 3")
    plan = plan_changed_files(repository.root)
    assert plan.runs[0].tests == [SelectedTest("test/test_jit.py", "test_new")]
    assert ["test/test_planner.py"] in [run.paths for run in plan.runs[1:]]


def test_budget_selects_likeliest_functions_by_measured_duration(repository):
    functions = "".join(f"def test_unrelated_{number}(): ...\n" for number in range(50))
    related_functions = "def test_body(): make_fallback(1)\ndef test_make_fallback(): ...\n"
    repository.commit_files(
        {"test/test_planner.py": f"import torch._inductor.lowering\n{functions}{related_functions}"}
    )
    repository.replace_text(LOWERING_MODULE, "return 1", "return 3")

    def plan_within_budget():
        change_set = ChangeSet.from_working_tree(repository.root, None)
        return plan_tests_for_changes(repository.root, change_set, None, SelectionLimits(budget_seconds=14))

    plan = plan_within_budget()
    (run,) = plan.runs
    assert [test.name for test in run.tests[:3]] == ["test_make_fallback", "test_body", "test_unrelated_0"]
    assert plan.omitted_counts == {"test/test_planner.py": 52 - len(run.tests)}
    assert run.estimated_seconds <= 14
    assert any("--budget" in reason for reason in plan.excluded_files.values())

    events = [
        PluginEvent(EventKind.COLLECTED, "node", run.tests[0].test_id, 0),
        PluginEvent(EventKind.COMPLETED, "node", "passed", 100),
    ]
    durations = DurationTable(repository.root)
    durations.record_result(RunResult(run, 0, 101, events))
    durations.save()
    assert plan_within_budget().runs[0].tests[0].name == "test_body"


def test_budget_restricts_table_tests_to_changed_operator(repository):
    repository.replace_text(TWO_OPERATOR_KERNEL, "two()", "three()")
    change_set = ChangeSet.from_working_tree(repository.root, None)
    plan = plan_tests_for_changes(repository.root, change_set, None, SelectionLimits())
    assert [test for run in plan.runs for test in run.tests] == [
        SelectedTest("test/test_unary_ufuncs.py", "test_reference", ("_fade",))
    ]


@pytest.mark.parametrize("release_source", ["tag", "wheel"])
def test_release_commits_are_not_changes_of_user(repository, monkeypatch, release_source):
    repository.run_git("update-ref", "refs/remotes/origin/main", "HEAD")
    repository.run_git("remote", "add", "origin", repository.root)
    repository.run_git("switch", "-q", "--detach")
    release_commit = repository.commit_files({TWO_OPERATOR_KERNEL: "release fix"})
    if release_source == "tag":
        repository.run_git("tag", "v2.16.0")
    else:
        state = SimpleNamespace(configuration=SimpleNamespace(wheel=SimpleNamespace(base=release_commit)))
        monkeypatch.setattr(branch, "load_state", lambda *_, **__: state)
    with pytest.raises(ForgeError, match="Nothing has changed"):
        ChangeSet.from_working_tree(repository.root, None)
    repository.commit_files({LOWERING_MODULE: "user edit"})
    assert ChangeSet.from_working_tree(repository.root, None) == ChangeSet([LOWERING_MODULE], release_commit)

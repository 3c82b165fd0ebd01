import shlex
import sys

import pytest

from torchforge.workflows.testing.change_set import ChangeSet
from torchforge.workflows.testing.edited import plan_edited_tests

SAMPLE_FILE = "test/test_sample.py"
OPINFO_FILE = "torch/testing/_internal/common_methods_invocations.py"
HELPER_FILE = "torch/testing/_internal/common_cuda.py"
FILES = {
    SAMPLE_FILE: """
from torch.testing._internal.common_cuda import with_tf32
from first import imported
SIZE = 1
failures = {
    "test_plain": None,
}
operator_failures = [
    xfail("blend"),
]
def make_input(): return SIZE
def make_pair(): return make_input(), 0
class Model:
    def forward(self): return "model"
class TestBase(TestCase):
    def setUp(self): "set up"
    def check(self): "check"
class TestFirst(TestBase):
    @dtypes(float)
    def test_plain(self):
        first_statement()  # make_pair is only mentioned here
        second_statement()
    def test_pair(self): self.check(make_pair())
class TestSecond(TestCase):
    precision = 3
    def check(self): "other"
    if HAS_GPU:
        @with_tf32
        def test_plain(self): self.check(Model(), imported)
    @ops(op_db)
    @skipOps(operator_failures)
    def test_table(self, op): ...
instantiate(TestSecond, "cpu")
""",
    HELPER_FILE: "def _enable(): return 32\ndef with_tf32(test): return _enable()\ndef unused(): return 0\n",
    OPINFO_FILE: """
def sample_blend(): return 1
op_db = [
    OpInfo(
        "blend",
        sample_inputs_func=sample_blend,
    ),
    UnaryUfuncInfo(
        "nn.functional.fade",
        skips=(
            DecorateInfo(skip, "TestCommon", "test_out"),
        ),
    ),
]
""",
    "test/test_ops.py": "class TestCommon:\n  @ops(a)\n  def test_out(): ...\n  @ops(a)\n  def test_view(): ...\n",
}
FIRST_TESTS = ["TestFirst::test_plain", "TestFirst::test_pair"]
SECOND_TESTS = ["TestSecond::test_plain", "TestSecond::test_table"]
BLEND_TESTS = ["TestCommon::test_out _blend_", "TestCommon::test_view _blend_"]
EDITS = [
    (SAMPLE_FILE, "(float)", "(half)", ["TestFirst::test_plain"]),
    (SAMPLE_FILE, "        second_statement()\n", "", ["TestFirst::test_plain"]),
    (SAMPLE_FILE, "    def test_pair", "    def test_new(self): ...\n    def test_pair", ["TestFirst::test_new"]),
    (SAMPLE_FILE, "    def test_pair(self): self.check(make_pair())\n", "", []),
    (SAMPLE_FILE, "SIZE = 1", "SIZE = 2", ["TestFirst::test_pair"]),
    (SAMPLE_FILE, '"check"', '"changed"', ["TestFirst::test_pair"]),
    (SAMPLE_FILE, '"set up"', '"changed"', FIRST_TESTS),
    (SAMPLE_FILE, '"model"', '"changed"', ["TestSecond::test_plain"]),
    (SAMPLE_FILE, "from first", "from second", ["TestSecond::test_plain"]),
    (SAMPLE_FILE, "precision = 3", "precision = 4", SECOND_TESTS),
    (SAMPLE_FILE, "class TestFirst", "@patch(1)\nclass TestFirst", FIRST_TESTS),
    (SAMPLE_FILE, '"cpu"', '"cuda"', SECOND_TESTS),
    (SAMPLE_FILE, '    "test_plain": None,\n', "", ["TestFirst::test_plain", "TestSecond::test_plain"]),
    (SAMPLE_FILE, '    xfail("blend"),\n', "", ["TestSecond::test_table _blend_"]),
    (HELPER_FILE, "return 32", "return 16", ["TestSecond::test_plain"]),
    (OPINFO_FILE, "return 1", "return 2", BLEND_TESTS),
    (OPINFO_FILE, '"blend",', '"blend", dtypes=all_types(),', BLEND_TESTS),
    (OPINFO_FILE, 'DecorateInfo(skip, "TestCommon", "test_out"),', "", ["TestCommon::test_out _nn_functional_fade_"]),
]


def plan_branch(root):
    return plan_edited_tests(root, ChangeSet.from_branch(root, None), None)


def test_each_kind_of_edit_selects_the_tests_that_depend_on_it(repository, subtests):
    repository.commit_files(FILES)
    for path, old_text, new_text, expected_tests in EDITS:
        with subtests.test(old_text):
            repository.write_files(FILES)
            repository.replace_text(path, old_text, new_text)
            plan = plan_edited_tests(repository.root, ChangeSet([path], "HEAD"), None)
            assert [" ".join([test.name, *test.variants]) for run in plan.runs for test in run.tests] == expected_tests
            assert not plan.findings


def test_branch_includes_commits_uncommitted_edits_and_new_files(repository):
    repository.run_git("switch", "-q", "-c", "work")
    repository.commit_files({"test/test_jit.py": "def test_committed(): ..."})
    repository.replace_text("test/autograd/test_complex.py", "...", "pass")
    repository.write_files({"test/test_new.py": "def test_untracked(): ..."})
    plan = plan_branch(repository.root)
    assert plan.test_ids == [
        "test/autograd/test_complex.py::TestComplex::test_conjugate",
        "test/test_jit.py::test_committed",
        "test/test_new.py::test_untracked",
    ]
    assert plan.runs[0].paths == ["test/test_autograd.py"]


def test_edit_without_known_tests_is_reported(repository):
    repository.commit_files(FILES)
    repository.replace_text(HELPER_FILE, "return 0", "return 1")
    (finding,) = plan_branch(repository.root).findings
    assert f"unused of {HELPER_FILE}" in finding.cause


def test_file_with_syntax_error_runs_entirely(repository):
    repository.write_files({"test/test_jit.py": "def test_broken(:"})
    (run,) = plan_branch(repository.root).runs
    assert (run.paths, run.tests) == (["test/test_jit.py"], ())


@pytest.fixture
def stack_repository(repository):
    """`repository` on a branch with two commits, each of which adds one test."""
    repository.run_git("switch", "-q", "-c", "work")
    repository.commit_files({"test/test_jit.py": "def test_first(): ...\n"})
    repository.commit_files({"test/test_jit.py": "def test_first(): ...\ndef test_second(): ...\n"})
    return repository


def test_rebase_exec_selects_the_tests_of_each_commit(stack_repository):
    command = shlex.join([sys.executable, "-m", "torchforge", "test", "--edited", "--dry-run"])
    output = stack_repository.run_git("rebase", "--exec", command, "main")
    assert [line.strip() for line in output.splitlines() if "::" in line] == [
        "test/test_jit.py::test_first",
        "test/test_jit.py::test_second",
    ]
    assert len(plan_branch(stack_repository.root).test_ids) == 2


def test_rebase_stopped_for_edit_selects_the_tests_of_that_commit(stack_repository):
    stack_repository.run_git("-c", "sequence.editor=sed -i 2s/pick/edit/", "rebase", "-i", "main")
    assert plan_branch(stack_repository.root).test_ids == ["test/test_jit.py::test_second"]

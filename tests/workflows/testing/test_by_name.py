from pathlib import Path

import pytest

from torchforge.common.errors import ForgeError
from torchforge.workflows.testing.by_name import plan_tests_by_name


def create_plan(root, keyword, *paths, all_matches=False):
    return plan_tests_by_name(root, keyword, paths, root, all_matches=all_matches)


def get_stems(paths):
    return [Path(path).stem for path in paths]


@pytest.mark.parametrize(
    ("keyword", "expected_stems"),
    [
        ("autograd", ["test_autograd"]),
        ("conjugate", ["test_autograd"]),
        ("blend", ["test_binary", "test_ops"]),
        ("BLEND and cuda and not float32", ["test_binary", "test_ops"]),
        ("fade", ["test_ops", "test_unary_ufuncs"]),
        ("test_blend_cpu_float32", ["test_binary", "test_jit"]),
        ("test_streams[cpu]", ["test_cuda"]),
        ("TestBinaryCPU", ["test_binary"]),
        ("tiling", ["test_fusion"]),
        ("cuda", ["test_cuda"]),
        ("streams or (autograd and checkpoint)", ["test_autograd", "test_cuda"]),
        ("mps", ["test_mps"]),
    ],
)
def test_keyword_selects_files(checkout_root, keyword, expected_stems):
    assert get_stems(create_plan(checkout_root, keyword).files) == expected_stems


@pytest.mark.parametrize(
    ("keyword", "expected_evidence"), [("nothing", ""), ("shaders", "test/test_mps.py: for Apple GPUs")]
)
def test_keyword_without_runnable_match_is_error(checkout_root, keyword, expected_evidence):
    with pytest.raises(ForgeError) as error:
        create_plan(checkout_root, keyword)
    finding = error.value.findings[0]
    assert finding.kind == "no-test-matches"
    assert finding.evidence == expected_evidence


@pytest.mark.parametrize(
    ("keyword", "expected_stems"),
    [("autograd", ["test_autograd_fallback"]), ("blend", ["test_mps", "test_fusion", "test_jit"])],
)
def test_weaker_matches_are_listed_as_excluded(checkout_root, keyword, expected_stems):
    assert get_stems(create_plan(checkout_root, keyword).excluded_files) == expected_stems


def test_all_matches_selects_weaker_matches(checkout_root):
    plan = create_plan(checkout_root, "autograd", all_matches=True)
    assert get_stems(plan.files) == ["test_autograd", "test_autograd_fallback"]


def test_all_matches_still_excludes_other_platforms(checkout_root):
    plan = create_plan(checkout_root, "blend", all_matches=True)
    assert plan.excluded_files == {"test/test_mps.py": "for Apple GPUs"}


@pytest.mark.parametrize(
    ("keyword", "expected_filters"),
    [("blend and not cuda", ["blend"]), ("blend or fade", ["blend", "fade"]), ("blend or out", []), ("not blend", [])],
)
def test_generation_is_filtered_only_if_no_match_is_lost(checkout_root, keyword, expected_filters):
    (run,) = create_plan(checkout_root, keyword, "test/test_ops.py").runs
    assert run.name_filters == expected_filters


def test_distributed_files_get_separate_runs(checkout_root):
    paths = ["test/distributed/test_store.py::TestStore::test_set_get", "test/distributed/test_mesh.py", "test_ops.py"]
    runs = create_plan(checkout_root, "a or b", *paths).runs
    assert [(get_stems(run.paths), run.keyword, run.runner_name) for run in runs] == [
        (["test_ops"], "a or b", None),
        (["test_store"], "TestStore and test_set_get and (a or b)", "distributed/test_store"),
        (["test_mesh"], "a or b", None),
    ]

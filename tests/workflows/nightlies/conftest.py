import pytest
from upstream import GitRepository

BUILD_MATRIX = {".github/scripts/generate_binary_build_matrix.py": 'CUDA_ARCHES = ["11.8", "12.6"]\n'}


@pytest.fixture
def upstream(tmp_path):
    """A repository with two commits on main, each of which has a nightly: of 2025-01-01 and of 2025-01-02."""
    repository = GitRepository.from_files(tmp_path / "upstream", {"a.cpp": "1", "b.cpp": "1", **BUILD_MATRIX})
    repository.create_nightly_commit("2025-01-01")
    repository.commit_files({"a.cpp": "2", "b.cpp": "2"})
    repository.create_nightly_commit("2025-01-02")
    return repository


@pytest.fixture
def clone(upstream, tmp_path):
    """A clone of `upstream` that has not fetched the nightly branch."""
    return GitRepository.from_clone(upstream, tmp_path / "clone", "--single-branch")

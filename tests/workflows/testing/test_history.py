from torchforge.workflows.testing.history import read_history


def count_hub_commits(repository):
    return len(read_history(repository.root).commits_by_file["torch/hub.py"])


def test_cached_history_follows_head(repository):
    for expected_count in (2, 3, 4):
        text = f"x = {expected_count}"
        repository.commit_files({"torch/hub.py": text, "test/test_jit.py": text})
        assert count_hub_commits(repository) == expected_count
    repository.run_git("reset", "-q", "--hard", "HEAD~2")
    assert count_hub_commits(repository) == 2

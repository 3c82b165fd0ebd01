from torchforge.runtime.incremental.source_scanner import SourceScanner


def read_revision(checkout):
    return SourceScanner("", "").read_revision(str(checkout))


def test_reads_revision_from_loose_ref(example):
    assert read_revision(example.root) == example.run_git("rev-parse", "HEAD").strip()


def test_reads_revision_from_packed_refs_in_every_worktree(example, tmp_path):
    commit = example.run_git("rev-parse", "HEAD").strip()
    example.run_git("worktree", "add", "-q", tmp_path / "second")
    example.run_git("pack-refs", "--all")
    assert read_revision(example.root) == commit
    assert read_revision(tmp_path / "second") == commit


def test_revision_is_empty_outside_repository(tmp_path):
    assert read_revision(tmp_path) == ""

import os

from support import write_script

from torchforge.distributed.worker_requirements import check_worker_requirements


def test_reports_missing_root_and_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    findings = check_worker_requirements(None, tmp_path)
    assert [finding.kind for finding in findings] == ["worker-needs-root", "worker-needs-bubblewrap"]


def test_reports_sandbox_failure_with_bubblewrap_output(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    bubblewrap = write_script(tmp_path / "bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (finding,) = check_worker_requirements(bubblewrap, tmp_path)
    assert finding.kind == "worker-cannot-sandbox"
    assert "No permissions" in finding.evidence

"""What `forge configure` prepares for all checkouts, and the lifetime of its background process."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from mini_torch import FORMULAS
from support import wait_until

from torchforge.backends.overlay.preparation.supervisor import stop_preparation
from torchforge.runtime.work_locks import INTERRUPT_FILE_VARIABLE, lock_work, try_lock_work, wait_for_background_holder


def list_processes(directory):
    """Return the running processes that have a path below `directory` in their command line."""
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if f"{directory}/" in " ".join(process.info["cmdline"] or ())]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def find_worker(directory):
    """Return the worker process below `directory` once it has lowered its priority, otherwise None."""
    for process in psutil.process_iter(["cmdline", "nice"]):
        command = " ".join(process.info["cmdline"] or ())
        if f"preparation.worker {directory}/" in command and process.info["nice"] == 19:
            return process
    return None


@pytest.fixture
def blocked_project(clone, cache_directory, tmp_path):
    """A checkout whose background preparation cannot finish, because this process holds a generator's lock."""
    clone.run_forge("configure", "--preset", "wheel", "--prepare", "off")
    assert not list_processes(tmp_path)
    (shared_directory,) = (cache_directory / "torchforge/overlay").iterdir()
    (shared_directory / "generated").mkdir()
    descriptor = try_lock_work(str(shared_directory / "generated/aten.lock"))
    try:
        clone.run_forge("configure", "--preset", "wheel", "--prepare", "background")
        yield clone
    finally:
        stop_preparation(clone.root / "build/wheel")
        os.close(descriptor)
    assert not list(shared_directory.glob("scratch-*"))


def test_second_checkout_copies_prepared_code(clone, cache_directory, mini_wheel, tmp_path):
    clone.run_forge("configure", "--preset", "wheel", "--prepare", "wait")
    assert not list_processes(tmp_path)
    second = type(clone)(shutil.copytree(mini_wheel.checkout, tmp_path / "second"), mini_wheel.python)
    shutil.rmtree(clone.root)
    second.run_forge("configure", "--preset", "wheel")
    second.replace_text(FORMULAS, "2 * x", "5 * x")
    assert "Copying the prepared autograd code" in second.run_forge("build").stdout
    shutil.rmtree(cache_directory)
    assert second.evaluate_with_torch("torch._C.d_square(3)") == 15


def test_worker_restarts_after_interrupt_and_ends_with_clean(blocked_project, tmp_path):
    first_worker = wait_until(lambda: find_worker(tmp_path))
    Path(first_worker.environ()[INTERRUPT_FILE_VARIABLE]).touch()
    wait_until(lambda: not first_worker.is_running())
    second_worker = wait_until(lambda: find_worker(tmp_path))
    blocked_project.run_forge("clean")
    assert not second_worker.is_running()
    wait_until(lambda: not list_processes(tmp_path))


def test_deleting_checkout_stops_preparation(blocked_project, tmp_path):
    wait_until(lambda: find_worker(tmp_path))
    shutil.rmtree(blocked_project.root)
    wait_until(lambda: not list_processes(tmp_path))
    assert not blocked_project.root.exists()


def test_build_interrupts_background_holder_of_lock_after_timeout(tmp_path, monkeypatch):
    lock_path = str(tmp_path / "lock")
    with monkeypatch.context() as patch:
        patch.setenv(INTERRUPT_FILE_VARIABLE, str(tmp_path / "interrupt"))
        background_descriptor = try_lock_work(lock_path)
    with ThreadPoolExecutor() as executor:
        descriptor = executor.submit(lock_work, lock_path, timeout_seconds=0.1)
        try:
            wait_until((tmp_path / "interrupt").exists)
            assert not descriptor.done()
        finally:
            os.close(background_descriptor)
    assert not wait_for_background_holder(lock_path, timeout_seconds=0)
    os.close(descriptor.result())


def test_unknown_mode_is_refused(clone):
    assert "background, wait, off" in clone.run_forge("configure", FORGE_PREPARE="later", check=False).stderr

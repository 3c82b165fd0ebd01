from dataclasses import replace

from support import write_file

from torchforge.discovery.host import read_host

GIB = 2**30


def test_ancestor_cgroup_limits_cores_and_memory(tmp_path):
    write_file(tmp_path / "proc/self/cgroup", "0::/job/step\n")
    write_file(tmp_path / "sys/fs/cgroup/job/memory.max", f"{3 * GIB}\n")
    write_file(tmp_path / "sys/fs/cgroup/job/step/memory.max", "max\n")
    write_file(tmp_path / "sys/fs/cgroup/job/cpu.max", "50000 100000\n")
    host = read_host(tmp_path)
    assert host.cores == 1
    assert host.memory == 3 * GIB


def test_memory_high_limits_memory(tmp_path):
    write_file(tmp_path / "proc/self/cgroup", "0::/user\n")
    write_file(tmp_path / "sys/fs/cgroup/user/memory.max", "max\n")
    write_file(tmp_path / "sys/fs/cgroup/user/memory.high", f"{GIB}\n")
    assert read_host(tmp_path).memory == GIB


def test_memory_limits_default_job_count():
    assert replace(read_host(), cores=64, memory=16 * GIB).default_jobs == 8

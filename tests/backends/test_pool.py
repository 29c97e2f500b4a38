"""The threads: how many there are, that they rest, and that they survive a fork."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from backends.harness import run_case
from backends.op_cases import case

from visum.backends.cpu import CpuBackend
from visum.backends.cpu.threads import usable_cpus


def test_an_idle_pool_uses_no_cpu():
    native = CpuBackend("fast", 4)
    run_case(native, case("linear-F16-wide"))

    def share_of_a_core():
        before = time.process_time()
        time.sleep(0.2)
        return (time.process_time() - before) / 0.2

    assert any(share_of_a_core() < 0.02 for _ in range(25))  # NumPy's own threads spin for a while too


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc")
def test_threads_start_with_a_back_end_and_end_with_it():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before = threads()
    native = CpuBackend("fast", 4)
    workers = threads() - before
    assert len(workers) == 3
    del native
    gc.collect()
    assert any(time.sleep(0.02) or not workers & threads() for _ in range(500))


def in_a_child(check):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        passed = False
        try:
            passed = check()
        finally:
            os._exit(0 if passed else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rest", [0, 0.001, 0.05], ids=["spinning", "falling-asleep", "asleep"])
def test_a_forked_child_can_use_and_drop_the_back_end_and_open_its_own(rest):
    backends, work = [CpuBackend("fast", 6)], case("linear-F16-wide")
    expected = run_case(backends[0], work)

    def check():
        results = [run_case(backends[0], work), run_case(backends.pop(), work), run_case(CpuBackend("fast", 2), work)]
        return all(np.array_equal(result, expected) for result in results)

    for _ in range(5):
        np.testing.assert_array_equal(run_case(backends[0], work), expected)
        time.sleep(rest)
        assert in_a_child(check) == 0


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


HYBRID = "5:cpuset:/box\n4:cpu,cpuacct:/docker/box\n1:name=systemd:/box\n0::/box\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "125000 50000\n"}, 2),
        ("0::/\n", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        ("0::/a/b:c\n", {"a/b:c/cpu.max": "200000 100000\n", "a/cpu.max": "300000 100000\n"}, 2),
        ("0::/a\n", {"other/cpu.max": "100000 100000\n"}, 16),
        (HYBRID, version_1("cpu,cpuacct/docker/box", 500000), 5),
        (HYBRID, version_1("cpu,cpuacct/docker/box", -1), 16),
        (HYBRID, version_1("cpu,cpuacct", 300000), 3),  # a container sees its own group at the root
        (HYBRID, version_1("cpuset/box", 100000), 16),
        ("3:cpu:/a\n", version_1("cpu/a", 700000), 7),
        ("4:cpuacct,cpu:/a\n", version_1("cpu,cpuacct/a", 600000), 6),
    ],
)
def test_usable_cpus_follow_the_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(0, 32, 2)), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if (mount := tmp_path / "sys/fs/cgroup/cpu,cpuacct").exists():
        mount.with_name("cpu").symlink_to(mount.name)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(10), 5), ([0, 1], 1), ([0, 2], 2), ([0, 4, 7], 2), ([7, 8, 9], 3)], ids=str
)
def test_usable_cpus_are_whole_cores_that_are_not_very_slow(allowed, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for cpu in range(10):  # two large cores with two threads each, three middling ones, and three small ones
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu & 2}-{cpu | 1}\n" if cpu < 4 else f"{cpu}\n")
        folder.with_name("cpu_capacity").write_text(f"{1024 if cpu < 4 else 600 if cpu < 7 else 300}\n")
    assert usable_cpus(tmp_path) == expected


def test_usable_cpus_without_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 11)
    assert usable_cpus(tmp_path) == 11

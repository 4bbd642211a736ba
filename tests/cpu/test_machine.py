import os

import pytest

from engines.cpu.machine import Caches, read_caches, usable_threads


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/cpu.max": "400000 100000",
                "sys/fs/cgroup/pod/box/cpu.max": "800000 100000",
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "1:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            64,
        ),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    write_tree(tmp_path, files)
    assert usable_threads(tmp_path) == threads


def test_cache_sizes_are_read_and_l2_is_shared_out(tmp_path):
    assert read_caches(tmp_path) == Caches()
    rows = [
        ("1", "Data", "48K", "11"), ("1", "Instruction", "32K", "11"),
        ("2", "Unified", "2048K", "00000001,00000001"), ("3", "Unified", "30720K", "ff"),
    ]  # fmt: skip
    for index, row in enumerate(rows):
        names = ("level", "type", "size", "shared_cpu_map")
        write_tree(tmp_path / f"cache/index{index}", dict(zip(names, row, strict=True)))
    assert read_caches(tmp_path) == Caches(48 << 10, 1 << 20, 30 << 20)

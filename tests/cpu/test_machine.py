import os
from types import SimpleNamespace

import pytest

from engines.cpu.machine import arm_flags, usable_threads
from engines.cpu.system import Linux, MacOS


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
    system = linux(tmp_path, monkeypatch, "x86_64", range(64))
    monkeypatch.setattr("engines.cpu.machine.this_system", lambda: system)
    write_tree(tmp_path, files)
    assert usable_threads(tmp_path) == threads


def linux(root, monkeypatch, machine, mask):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=machine))
    return Linux(root)


def write_core(root, core, caches, capacity=None):
    folder = root / f"sys/devices/system/cpu/cpu{core}"
    write_tree(folder, {"cpu_capacity": str(capacity)} if capacity else {})
    for index, row in enumerate(caches):
        files = zip(("level", "type", "size", "shared_cpu_map"), row, strict=True)
        write_tree(folder / f"cache/index{index}", {name: text for name, text in files if text})


def test_cache_sizes_are_read_and_l2_is_shared_out(tmp_path, monkeypatch):
    system = linux(tmp_path, monkeypatch, "x86_64", [0, 1])
    assert system.cache_bytes() == {}
    rows = [
        ("1", "Data", "48K", "11"), ("1", "Instruction", "32K", "11"),
        ("2", "Unified", "2048K", "00000001,00000001"), ("3", "Unified", "30720K", "ff"),
    ]  # fmt: skip
    write_core(tmp_path, 0, rows)
    assert system.cache_bytes() == {"l1": 48 << 10, "l2": 1 << 20, "l3": 30 << 20}


# The capacities are those that Linux shows on an M1, a Pinebook Pro and a Juno board.
@pytest.mark.parametrize(
    ("machine", "capacities", "mask", "cores", "are_big"),
    [
        ("aarch64", [459] * 4 + [1024] * 4, range(8), 4, True),
        ("aarch64", [381] * 4 + [1024] * 2, range(6), 2, True),
        ("aarch64", [446, 1024, 1024, 446, 446, 446], range(6), 2, True),
        ("aarch64", [459] * 4 + [1024] * 4, range(3), 3, False),
        ("aarch64", [700] * 4 + [1024] * 4, range(8), 8, True),
        ("aarch64", [1024] * 64, range(64), 64, True),
        ("x86_64", [1024] * 2 + [400] * 8, range(10), 10, True),
    ],
)
def test_linux_counts_big_cores_and_takes_their_caches(
    tmp_path, monkeypatch, machine, capacities, mask, cores, are_big
):
    for core, capacity in enumerate(capacities):
        size = "128K" if capacity == 1024 else "64K"
        write_core(tmp_path, core, [("1", "Data", size, "1")], capacity)
    system = linux(tmp_path, monkeypatch, machine, mask)
    assert system.cores() == cores
    assert system.cache_bytes() == {"l1": (128 if are_big else 64) << 10}


def test_arm_firmware_may_give_neither_sizes_nor_capacities_nor_a_name(tmp_path, monkeypatch):
    write_core(tmp_path, 0, [("1", "Data", None, "1"), ("2", "Unified", None, "f")])
    write_tree(tmp_path, {"proc/cpuinfo": "processor\t: 0\nCPU part\t: 0xd05"})
    system = linux(tmp_path, monkeypatch, "aarch64", range(4))
    assert (system.name(), system.cores(), system.cache_bytes()) == (None, 4, {})


# Lines of what `sysctl` prints on those machines.
M1 = """
hw.perflevel0.logicalcpu: 4
hw.perflevel0.l1dcachesize: 131072
hw.perflevel0.l2cachesize: 12582912
hw.perflevel0.cpusperl2: 4
hw.perflevel1.logicalcpu: 4
hw.perflevel1.l1dcachesize: 65536
hw.optional.arm.FEAT_DotProd: 1
hw.optional.arm.FEAT_BF16: 0
hw.optional.arm.FEAT_I8MM: 0
"""
M4_MAX = """
hw.perflevel0.logicalcpu: 12
hw.perflevel0.l1dcachesize: 131072
hw.perflevel0.l2cachesize: 16777216
hw.perflevel0.cpusperl2: 6
hw.perflevel0.name: Performance
hw.perflevel1.logicalcpu: 4
hw.perflevel1.name: Efficiency
hw.optional.arm.FEAT_DotProd: 1
hw.optional.arm.FEAT_BF16: 1
hw.optional.arm.FEAT_I8MM: 1
hw.cachesize: 3369320448 65536 4194304 0 0 0 0 0 0 0
hw.l1dcachesize: 65536
hw.l2cachesize: 4194304
hw.osenvironment:
machdep.cpu.brand_string: Apple M4 Max
"""
M5_MAX = """
hw.perflevel0.logicalcpu: 6
hw.perflevel0.name: Super
hw.perflevel1.logicalcpu: 12
hw.perflevel1.name: Performance
"""


@pytest.mark.parametrize(("listing", "cores"), [(M1, 4), (M4_MAX, 12), (M5_MAX, 18)])
def test_macos_counts_all_but_the_efficiency_cores(listing, cores):
    assert MacOS(listing).cores() == cores


def test_macos_gives_the_caches_of_the_biggest_cores():
    assert MacOS(M1).cache_bytes() == {"l1": 128 << 10, "l2": 3 << 20, "l3": 12 << 20}
    assert MacOS(M4_MAX).cache_bytes() == {"l1": 128 << 10, "l2": (16 << 20) // 6, "l3": 16 << 20}


def test_macos_gives_features_and_a_name():
    assert arm_flags(MacOS(M1)) == "+dotprod,-i8mm,-bf16,-sve"
    assert arm_flags(MacOS(M4_MAX)) == "+dotprod,+i8mm,+bf16,-sve"
    assert MacOS(M4_MAX).name() == "Apple M4 Max"


def test_macos_may_say_nothing():
    silent = MacOS("")
    assert (silent.name(), silent.cores(), silent.cache_bytes()) == (None, os.cpu_count(), {})
    assert arm_flags(silent) == "-dotprod,-i8mm,-bf16,-sve"

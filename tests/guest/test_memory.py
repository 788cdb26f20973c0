"""Cgroups' limits, and huge pages."""

import re
from pathlib import Path

import pytest
from guest import attempt, client, sh, show

MIB = 2**20


def kibibytes(file, field):
    return int(re.search(rf"^{field}: +(\d+) kB", Path(file).read_text(), re.M)[1])


@pytest.mark.parametrize("setting", ["MemoryMax", "MemoryHigh"])
def test_a_full_store_stays_under_its_cgroups_limit(package, setting):
    sh(f"systemctl set-property --runtime tensord {setting}=400M && systemctl start tensord")
    assert "300.0 MiB" in sh("tensorctl status")
    create = f"tensorctl create --dtype uint8 --shape {90 * MIB}"
    sh(f"{create} a && {create} b && {create} c")
    assert "raise --memory-limit" in attempt(f"{create} d").stderr
    assert int(show("tensord", "MemoryCurrent")) > 270 * MIB
    events = Path("/sys/fs/cgroup/system.slice/tensord.service/memory.events").read_text()
    assert {"high 0", "max 0"} <= set(events.splitlines())


def test_a_cold_put_has_huge_pages_throughout(service):
    assert "[never]" in sh("cat /sys/kernel/mm/transparent_hugepage/shmem_enabled")
    with client("today") as writer:
        writer.do("put large 256")
        assert kibibytes("/proc/meminfo", "ShmemHugePages") == 256 * 1024
        assert kibibytes(f"/proc/{writer.process.pid}/smaps_rollup", "ShmemPmdMapped") == 256 * 1024

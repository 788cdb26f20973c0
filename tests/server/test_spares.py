"""The spare that a name keeps once it has been published again, and when that goes back."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from harness import MIB, PATIENCE, each_remaining, eventually
from test_own_files import small_tmpfs  # noqa: F401


def publish(store, name, value, mebibytes=8):
    store.publish(name, {"w": np.full(mebibytes * MIB, value, "uint8")})


def pooled(store):
    return store.status().pooled_bytes // MIB


def settle(store, spares):
    """Returns once only spares are in the pool, which must have that many MiB."""
    store.status()
    store.create(None, 2 * MIB, "uint8")  # It is the last to be freed, and so the last to expire.
    eventually(lambda: pooled(store) <= spares)
    assert pooled(store) == spares


def with_spares(store, **mebibytes):
    for name, size in mebibytes.items():
        publish(store, name, 1, size)
        publish(store, name, 2, size)
    settle(store, sum(mebibytes.values()))


def inodes(daemon):
    files = daemon.state.parent.glob(daemon.state.name + "-*")
    return {status.st_ino for status in each_remaining(os.stat, files)}


def test_a_spare_is_reused_but_never_under_a_view_and_goes_with_its_name(daemon):
    store = daemon.store
    with_spares(store, model=16)
    files, held = inodes(daemon), store.bundle("model").numpy()["w"]
    with store.stage("model", {"w": (17 * MIB, "uint8")}) as staged:  # The file has to grow.
        assert not staged["w"].numpy().any()
    del staged
    assert (inodes(daemon), pooled(store), store.status().used_bytes // MIB) == (files, 0, 33)
    for value in (3, 4, 5):
        publish(store, "model", value, 16)
        assert (store.bundle("model").numpy()["w"] == value).all()
    assert (held == 2).all()
    del held
    store.delete("model")
    eventually(lambda: not inodes(daemon))


def test_spares_give_way_one_by_one_to_the_budget_and_end_with_the_daemon(launch):
    daemon = launch("--memory-limit", "64MiB")
    store = daemon.store
    with_spares(store, idle=8, busy=12)
    store.create("next", 29 * MIB, "uint8")
    assert pooled(store) == 12
    store.create("last", 7 * MIB, "uint8")
    assert pooled(store) == 0
    store.delete("next")
    publish(store, "busy", 3, 12)
    assert pooled(store) >= 12
    state = daemon.state
    store.shutdown()
    daemon.process.wait(PATIENCE)
    assert len(list(state.parent.glob(state.name + "-*"))) == 3


@pytest.mark.parametrize("commits", [False, True])
def test_a_spare_gives_way_when_another_program_fills_the_tmpfs(small_tmpfs, launch, commits):  # noqa: F811
    prefix, folder = small_tmpfs
    store = launch(prefix=prefix).store
    with_spares(store, model=8)
    with store.stage("notes", {}, metadata={"text": "x" * MIB}):
        if commits:  # The catalog needs the room before the daemon has looked again.
            (folder / "hog").write_bytes(bytes(free_in(folder)))
        else:
            (folder / "hog").write_bytes(bytes(free_in(folder) - MIB))
            eventually(lambda: free_in(folder) > 8 * MIB)
    assert pooled(store) == 0
    assert (store.bundle("model").numpy()["w"] == 2).all()


def free_in(folder):
    return shutil.disk_usage(folder).free


def test_a_spare_gives_way_before_an_allocation_would_bring_a_cgroup_near_its_limit(
    launch, tmp_path
):
    """The cgroup is files that we write, not one that the kernel enforces."""
    script = f'mount --bind {tmp_path} /sys/fs/cgroup && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs the right to unshare and mount")
    (tmp_path / "memory").mkdir()
    for limit, usage in [
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ]:
        (tmp_path / limit).write_text(str(200 * MIB))
        (tmp_path / usage).write_text(str(160 * MIB))
    store = launch(prefix=prefix).store
    with_spares(store, model=8)
    store.create("fits", 16 * MIB, "uint8")
    assert pooled(store) == 8
    store.create("near", 24 * MIB, "uint8")
    assert pooled(store) == 0

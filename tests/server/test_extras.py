"""A busy client gets small storages ahead, and keeps slabs mapped. Neither may keep memory."""

import multiprocessing
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensord
from harness import MIB, PATIENCE, eventually

fork = multiprocessing.get_context("fork")
PAGE_OF_ONES = np.ones(4096, "u1")


def warm_up(store, name=None):
    """Leaves it with extras."""
    _held = [store.put(name, PAGE_OF_ONES, overwrite=True) for _ in range(40)]


def mapped_bytes():
    """What the stores' files that this process maps take, even if they have been removed."""
    files = {}
    for link in Path("/proc/self/map_files").iterdir():
        if link.is_symlink() and re.match(r"/dev/shm/tensord-\w+-", os.readlink(link)):
            try:
                files[os.readlink(link)] = link.stat().st_blocks * 512
            except PermissionError:
                pytest.skip("needs the right to follow /proc/self/map_files")
    return sum(files.values())


@pytest.mark.parametrize("name", [None, "x"])
def test_few_small_tensors_need_an_allocation(launch, name):
    daemon = launch("--metrics", "127.0.0.1:0")
    sources = [np.ones(4000 + i % 90, "u1") for i in range(1000)]
    _held = [daemon.store.put(name, source, overwrite=True) for source in sources]
    assert daemon.metrics()["rpc_duration_seconds_count Allocate"] < 250


def test_no_storage_is_handed_out_twice_among_threads_and_children(daemon):
    store = daemon.store

    def make(seed):
        rng, made = random.Random(seed), []
        for i in range(300):
            size = rng.choice([0, 1, 100, 4000, 4096, 4097])
            tensor = (
                store.create(None, size, "uint8") if i % 2 else store.put(f"{seed}/{i}", [0] * 9)
            )
            assert not tensor.numpy().any()
            made.append(tensor.fill_(seed))
            if i % 70 == 0:
                store.status()  # Takes all extras back.
        return made

    def make_and_check(seed):
        made = make(seed)
        all_made.wait(PATIENCE)
        assert all((tensor.numpy() == seed).all() for tensor in made)

    all_made = fork.Barrier(5)
    children = [fork.Process(target=make_and_check, args=(seed,)) for seed in (1, 2)]
    for child in children:
        warm_up(store)
        warm_up(store, "x")
        child.start()
    with ThreadPoolExecutor() as threads:
        [*threads.map(make_and_check, (3, 4, 5))]
    for child in children:
        child.join(PATIENCE)
        assert child.exitcode == 0


@pytest.mark.parametrize("name", [None, "x"])
def test_an_idle_client_keeps_nothing(daemon, name):
    before = mapped_bytes()
    warm_up(daemon.store, name)
    if name:
        daemon.store.delete(name)
    # No status() here, which would take the extras back at once.
    eventually(lambda: not [*Path("/dev/shm").glob(f"{daemon.state.name}-*")])
    assert mapped_bytes() - before <= 32 << 10
    assert daemon.store.put(name, [7]).tolist() == [7]


def test_extras_give_way_in_a_full_store(launch):
    def room(store):
        held = []
        with pytest.raises(tensord.OutOfMemory):  # noqa: PT012
            while True:
                held.append(store.create(None, 300_000, "uint8"))
        return len(held)

    daemon = launch("--memory-limit", "32MiB")
    other = tensord.connect(daemon.socket)
    when_empty = room(other)
    for _ in range(600):
        daemon.store.create(None, 4096, "uint8")
    assert room(other) == when_empty
    assert daemon.store.tensor(PAGE_OF_ONES).numpy().all()


def test_small_tensors_fill_a_store_to_its_limit(launch):
    store, held = launch("--memory-limit", "4MiB").store, []
    with pytest.raises(tensord.OutOfMemory):  # noqa: PT012
        while True:
            held.append(store.tensor(PAGE_OF_ONES))
    assert 4 * MIB - (16 << 10) < store.status().used_bytes <= 4 * MIB
    assert len(held) > 950


def test_what_was_held_at_a_fork_goes_with_its_last_holder(daemon):
    tensor = daemon.store.tensor(PAGE_OF_ONES)
    child = fork.Process(target=lambda: None)
    child.start()
    child.join()
    del tensor
    eventually(lambda: daemon.store.status().used_bytes == 0)
    assert daemon.store.tensor([7]).tolist() == [7]


def test_extras_outlast_a_restart_or_are_refused(daemon):
    warm_up(daemon.store, "x")
    daemon.kill()
    store = daemon.store
    daemon.start()
    for i in range(40):
        store.put(str(i), np.full(4090, i, "u1"))
    daemon.kill()
    daemon.start()
    store.status()
    assert all((store.open(str(i)).numpy() == i).all() for i in range(40))


def test_a_removed_slab_is_put_back_under_an_idle_client(daemon):
    before, store = mapped_bytes(), daemon.store
    store.put_many({str(i): PAGE_OF_ONES for i in range(100)})
    warm_up(store, "x")
    (file,) = Path("/dev/shm").glob(f"{daemon.state.name}-*")
    file.unlink()
    eventually(lambda: file.exists() and mapped_bytes() - before <= 32 << 10)
    store.put("x", 2 * PAGE_OF_ONES, overwrite=True)
    store.open("7").add_(1)
    daemon.kill()
    daemon.start()
    assert [set(daemon.read(name, "uint8")) for name in ("6", "7", "x")] == [{1}, {2}, {2}]


def test_an_idle_client_takes_up_a_new_liveness_file(daemon):
    store, state = daemon.store, daemon.state
    store.create("x", 1).add_(1)
    daemon.kill()
    for path in (state / "liveness", Path(f"{state}.liveness")):
        path.unlink()
    daemon.start()
    with daemon.holder("store.open('x').write()"), pytest.raises(tensord.Timeout):
        store.open("x").write(timeout=0.2).__enter__()


def test_a_purge_frees_what_an_idle_client_has_mapped(daemon):
    before, store = mapped_bytes(), daemon.store
    store.put_many({str(i): PAGE_OF_ONES for i in range(1000)})
    warm_up(store, "x")
    assert mapped_bytes() - before > 4_000_000
    daemon.ctl("shutdown", "--purge")
    assert mapped_bytes() - before <= 32 << 10
    daemon.process.wait(PATIENCE)
    daemon.start()
    assert store.put("x", PAGE_OF_ONES).numpy().all()


def test_a_purge_leaves_a_held_tensor_its_values(daemon):
    held = daemon.store.put_many({str(i): PAGE_OF_ONES for i in range(10)})["5"]
    daemon.ctl("shutdown", "--purge")
    daemon.process.wait(PATIENCE)
    assert held.numpy().all()

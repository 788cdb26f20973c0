"""Small tensors share slabs: their memory returns one by one, and never from under a holder."""

import array
import contextlib
import mmap
import os
import pickle
import random
import socket
import sqlite3
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import each_remaining, open_files

PAGE = mmap.PAGESIZE
SIZE = 50_000  # Of float32: one of the largest that go into a slab.


def churn(store, name="churn"):
    """Makes the daemon free all that it believes it can."""
    for _ in range(4):
        store.put(name, np.ones(SIZE, "f"), overwrite=True)
    if name:
        store.delete(name)
    return store.status()


def really_used(daemon):
    files = Path("/dev/shm").glob(f"tensord-*-{daemon.store.status().store_id:016x}-*")
    return sum(status.st_blocks * 512 for status in each_remaining(Path.stat, files))


@pytest.mark.parametrize("named", [0, 0.5, 1])
@pytest.mark.parametrize("largest", [64, 8 << 10, 256 << 10])
def test_a_random_mix_stays_within_twice_what_is_alive(launch, largest, named):
    daemon = launch("--memory-limit", "64MiB")
    store, rng = daemon.store, random.Random(largest)
    alive = {}  # A key's size and value, and its tensor if it has no name.

    def check():
        used = store.status().used_bytes
        assert used == really_used(daemon)
        assert used <= sum(2 * size + PAGE for size, _, _ in alive.values())

    for step in range(1, 2001):
        # One in fifty is never touched again.
        key = f"kept/{step}" if rng.random() < 0.02 else f"busy/{rng.randrange(100)}"
        old = alive.pop(key, None)
        size, value = int(largest ** rng.random()), step % 255 + 1
        is_named = rng.random() < named
        is_deleted = rng.random() < 0.3
        if old and old[2] is None and (is_deleted or not is_named):
            store.delete(key)
        if not is_deleted:
            made = store.put(key if is_named else None, np.full(size, value, "u1"), overwrite=True)
            alive[key] = size, value, None if is_named else made
        old = made = None
        if step % 500 == 0:
            check()
    for key, (size, value, tensor) in alive.items():
        values = (store.open(key) if tensor is None else tensor).numpy()
        assert values.tobytes() == bytes([value]) * size


def test_survivors_among_much_that_is_overwritten(launch):
    daemon = launch("--memory-limit", "8MiB")
    store = daemon.store
    for epoch in range(150):
        for _ in range(10):
            store.put("latest", np.ones(SIZE, "f"), overwrite=True)
        store.put(f"loss/{epoch}", np.float32(epoch))
        if epoch == 75:
            daemon.kill()
            daemon.start()
    assert store.status().used_bytes <= 2 * 4 * SIZE + 151 * PAGE
    assert [store.open(f"loss/{epoch}").item() for epoch in range(150)] == list(range(150))


def test_survivors_of_a_client_that_may_map_by_name(launch):
    daemon = launch("--memory-limit", "8MiB")
    for epoch in range(100):
        for _ in range(10):
            daemon.rpc.Create(pb.CreateRequest(name="latest", shape=[SIZE]))
            daemon.rpc.Delete(pb.DeleteRequest(name="latest"))
        daemon.rpc.Create(pb.CreateRequest(name=f"loss/{epoch}"))
    assert daemon.store.status().used_bytes <= 100 * PAGE


def fetch(daemon, segment):
    """The fd socket's error code and descriptors, as the release's library asks for them."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(f"{daemon.socket}.fd")
        link.send(struct.pack("IIQ", 1, 0, segment.id) + segment.ticket)
        reply, fds, _, _ = socket.recv_fds(link, 256, 1)
    return struct.unpack_from("I", reply)[0], fds


def values_in(memory, member):
    start = struct.unpack_from("Q", memory, 24)[0] + member.storage.byte_offset
    return array.array("f", memory[start : start + 4 * SIZE])


# Each of these holds "x", and yields a function that reads it.


@contextlib.contextmanager
def by_a_view(daemon):
    yield daemon.store.open("x", readonly=True)[5:].numpy().copy


@contextlib.contextmanager
def by_the_second_of_two_handles(daemon):
    handles = [daemon.store.open("x"), daemon.store.open("x")]
    del handles[0]
    yield handles[0].tolist


@contextlib.contextmanager
def by_a_reference(daemon):
    pickled = pickle.dumps(daemon.store.open("x").reference())
    yield lambda: pickle.loads(pickled).tolist()


@contextlib.contextmanager
def by_a_forked_child(daemon):
    held = [daemon.store.open("x")]
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            theirs.recv(1)
            theirs.send(struct.pack("f", held[0].numpy().min()))
        finally:
            os._exit(0)
    held.clear()
    theirs.close()
    with ours:
        yield lambda: ours.send(b".") and struct.unpack("f", ours.recv(4))
    os.waitpid(child, 0)


@contextlib.contextmanager
def by_a_parent_whose_child_lets_go(daemon):
    held = [daemon.store.open("x")]
    if (child := os.fork()) == 0:
        try:
            held.clear()
            daemon.store.open("keeper")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    yield held[0].tolist


@contextlib.contextmanager
def by_a_mapping_that_says_nothing(daemon):
    request = pb.OpenRequest(name="x", omit_shm_name=True, tracks_holds=True)
    entry = daemon.rpc.Open(request).entry
    _, (fd,) = fetch(daemon, entry.segment)
    with mmap.mmap(fd, 0) as memory:
        os.close(fd)
        yield lambda: values_in(memory, entry.contents.members[0])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "hold",
    [
        by_a_view,
        by_the_second_of_two_handles,
        by_a_reference,
        by_a_forked_child,
        by_a_parent_whose_child_lets_go,
        by_a_mapping_that_says_nothing,
    ],
)
def test_a_deleted_tensor_keeps_its_values_for_its_holder_and_no_longer(daemon, hold, restarts):
    store = daemon.store
    keeper = store.create("keeper", 1)
    store.create("x", SIZE, fill=7)
    with hold(daemon) as read:
        store.delete("x")
        churn(store)
        if restarts:
            daemon.kill()
            daemon.start()
        assert churn(store).used_bytes > 4 * SIZE
        assert set(read()) == {7}
    del read
    assert churn(store).used_bytes < 4 * SIZE
    assert keeper.add_(1).item() == 1


@pytest.mark.parametrize("omit_shm_name", [False, True])
def test_a_client_that_sets_no_bits_may_map_it_much_later(daemon, omit_shm_name):
    store = daemon.store
    store.create("keeper", 1)
    store.create("x", SIZE, fill=7)
    entry = daemon.rpc.Open(pb.OpenRequest(name="x", omit_shm_name=omit_shm_name)).entry
    store.delete("x")
    status = churn(store)
    assert 4 * SIZE <= status.stranded_bytes < 4 * SIZE + 3 * PAGE
    daemon.kill()
    daemon.start()
    churn(store)
    _, (fd,) = fetch(daemon, entry.segment)
    with mmap.mmap(fd, 0) as memory:
        os.close(fd)
        assert set(values_in(memory, entry.contents.members[0])) == {7}


def test_an_allocation_waits_for_its_client(daemon):
    daemon.store.create("keeper", 1)
    request = pb.AllocateRequest(kind=pb.KIND_TENSOR, byte_sizes=[4 * SIZE], tracks_holds=True)
    daemon.rpc.Allocate(request)
    assert churn(daemon.store).unnamed_bytes == 4 * SIZE


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_reference_to_what_has_been_freed_is_refused(daemon, is_mapped):
    store = daemon.store
    keeper = store.create("keeper", 1)
    pickled = pickle.dumps(store.create("x", SIZE, fill=7).reference())
    store.delete("x")
    assert pickle.loads(pickled)[0].item() == 7
    if not is_mapped:
        del keeper
    churn(store)
    with pytest.raises(tensord.NotFound, match="has been freed"):
        pickle.loads(pickled)


def test_a_reference_keeps_only_its_own_tensor(daemon):
    tensors = [daemon.store.create(None, SIZE, fill=7) for _ in range(10)]
    pickled = pickle.dumps(tensors[5].reference())
    del tensors
    status = daemon.store.status()
    assert status.pinned_bytes == 4 * SIZE
    assert status.used_bytes < 2 * 4 * SIZE
    assert set(pickle.loads(pickled).tolist()) == {7}


def test_a_killed_holder_holds_nothing(daemon):
    daemon.store.create("keeper", 1)
    daemon.store.create("x", SIZE)
    with daemon.holder("store.open('x').read()"):
        daemon.store.delete("x")
        assert churn(daemon.store).deleted_bytes == 4 * SIZE
    assert churn(daemon.store).used_bytes < 4 * SIZE


def edit_catalog(daemon, sql, *values):
    """Kills the daemon first."""
    links = [Path(file) for file in open_files(daemon.process.pid)]
    daemon.kill()
    path = next(link for link in links if link.name == "catalog.db")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as catalog:
        return catalog.execute(sql, values).fetchall()


def test_a_name_whose_deletion_the_catalog_lost_shows_no_zeros(daemon):
    daemon.store.create("keeper", 1)
    daemon.store.create("x", SIZE, fill=7)
    (row,) = edit_catalog(daemon, "SELECT * FROM entries WHERE name = ?", b"x")
    daemon.start()
    daemon.store.delete("x")
    assert daemon.store.status().used_bytes < 4 * SIZE
    edit_catalog(daemon, "INSERT INTO entries VALUES (?, ?, ?, ?, ?)", *row)
    daemon.start()
    assert [entry.name for entry in daemon.store.list()] == ["keeper"]
    assert 'cannot serve "x": its record is out of date' in daemon.log


def test_a_tensor_whose_name_the_catalog_lost_is_not_punched(daemon):
    daemon.store.create("keeper", 1)
    daemon.store.create("x", SIZE, fill=7)
    edit_catalog(daemon, "DELETE FROM entries WHERE name = ?", b"x")
    daemon.start()
    assert [entry.name for entry in daemon.store.list()] == ["keeper"]
    assert daemon.store.status().used_bytes > 4 * SIZE


def test_locking_scattered_tensors_fills_no_holes(daemon):
    kept = [daemon.store.create(None, 1) for _ in range(400)][::2]
    before = daemon.store.status().used_bytes
    with tensord.lock(read=kept):
        assert really_used(daemon) == before


def test_an_open_that_races_with_freeing_never_sees_zeros(daemon):
    store = daemon.store
    keeper = store.put("x", np.ones(SIZE, "f"))
    done, least = threading.Event(), []

    def read():
        while not done.is_set():
            least.append(store.open("x").numpy().min())

    def sweep():
        while not done.is_set():
            store.status()

    threads = [threading.Thread(target=target) for target in (read, read, read, sweep)]
    for thread in threads:
        thread.start()
    try:
        while len(least) < 3000:
            store.put("x", np.ones(SIZE, "f"), overwrite=True)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(least) == set(keeper.tolist()) == {1}

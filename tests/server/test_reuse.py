"""A client puts an op's result where it has just dropped one, if nobody else can see that."""

import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import MIB, PATIENCE, eventually
from test_extras import mapped_bytes

fork = multiprocessing.get_context("fork")
SMALL, LARGE = 200_000, 4 * MIB
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


def filled(store, size, value):
    return store.tensor(np.full(size, value, "u1"))


def holds_only(tensor, value):
    return (np.asarray(tensor) == value).all()


def segment_files(daemon):
    return [*Path("/dev/shm").glob(f"{daemon.state.name}-*")]


def is_mapped(file):
    return str(file) in Path("/proc/self/maps").read_text()


@both_sizes
def test_a_loop_of_ops_seldom_calls_the_daemon(launch, size):
    daemon = launch("--metrics", "127.0.0.1:0")
    x = filled(daemon.store, size, 0)
    for _ in range(250):
        x = (x + 1).clone()
    assert holds_only(x, 250)
    assert daemon.metrics()["rpc_duration_seconds_count Allocate"] < 25


@both_sizes
def test_a_reused_storage_is_as_new(daemon, size):
    def tear_and_reuse():
        old = filled(daemon.store, size, 1).add_(1)
        with pytest.raises(KeyboardInterrupt), old.write():
            raise KeyboardInterrupt
        assert (old.torn, old.version > 0) == (True, True)
        address = old.data_ptr()
        del old
        new = filled(daemon.store, size - 5000, 3)
        assert (new.torn, new.version) == (False, 0)
        with pytest.raises(tensord.InvalidArgument):
            new.resize_(size)
        assert holds_only(new.add_(1), 4)
        return new.data_ptr() == address

    eventually(tear_and_reuse)
    assert holds_only(daemon.store.create(None, size, "uint8"), 0)


@both_sizes
@pytest.mark.parametrize(
    "view", [lambda t: t[5:], lambda t: t.numpy(), lambda t: t.torch(), np.from_dlpack, memoryview]
)
def test_nothing_is_reused_under_a_view(daemon, size, view):
    held = view(filled(daemon.store, size, 1))
    filled(daemon.store, size, 2)
    daemon.store.status()
    assert holds_only(held, 1)


@both_sizes
def test_nothing_is_reused_under_a_guard(daemon, size):
    with filled(daemon.store, size, 1).write():
        other = filled(daemon.store, size, 2)
        other.add_(1)
    assert other.version == 1


@both_sizes
@pytest.mark.parametrize("is_claimed_at_once", [False, True])
def test_what_a_reference_was_made_of_is_never_reused(daemon, size, is_claimed_at_once):
    filled(daemon.store, size, 0)
    pickled = pickle.dumps(filled(daemon.store, size, 1)[1:].reference())
    claimed = pickle.loads(pickled) if is_claimed_at_once else None
    filled(daemon.store, size, 2)
    daemon.store.status()
    assert holds_only(claimed if is_claimed_at_once else pickle.loads(pickled), 1)


@both_sizes
def test_a_fork_ends_the_reuse_of_what_is_held_and_of_what_was_dropped(daemon, size):
    def child():
        own = filled(store, size, 2)
        meeting.wait(PATIENCE)
        meeting.wait(PATIENCE)
        assert holds_only(inherited[0], 1)
        assert holds_only(own, 2)

    store, meeting = daemon.store, fork.Barrier(2)
    inherited = [filled(store, size, 1)]
    filled(store, size, 0)
    process = fork.Process(target=child)
    process.start()
    meeting.wait(PATIENCE)
    inherited.clear()
    made = [filled(store, size, 3) for _ in range(2)]
    store.status()
    meeting.wait(PATIENCE)
    process.join(PATIENCE)
    assert process.exitcode == 0
    assert all(holds_only(tensor, 3) for tensor in made)


def test_a_child_does_not_keep_what_was_dropped_before_the_fork(daemon):
    done = fork.Event()
    filled(daemon.store, LARGE, 1)
    child = fork.Process(target=done.wait, args=(PATIENCE,))
    child.start()
    assert daemon.store.status().used_bytes == 0
    done.set()
    child.join(PATIENCE)


def test_threads_keep_their_values_while_the_daemon_takes_memory_back(daemon):
    def work(seed):
        rng, held = random.Random(seed), []
        for value in range(250):
            held.append((filled(store, rng.choice([900, 1000, 280_000, 300_000]), value), value))
            if len(held) > 2:
                assert holds_only(*held.pop(rng.randrange(3)))

    store = daemon.store
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(work, seed) for seed in range(3)]
        while not all(result.done() for result in results):
            daemon.rpc.Status(pb.StatusRequest())
    for result in results:
        result.result()
    assert store.status().used_bytes == 0


@both_sizes
@pytest.mark.parametrize("restarts", [False, True])
def test_an_idle_client_keeps_nothing(daemon, size, restarts):
    before, store = mapped_bytes(), daemon.store
    filled(store, size, 1)
    if restarts:
        daemon.kill()
        daemon.start()
    assert all(holder.state == "slabs" for holder in store.holders())
    # No status() here, which would take it back at once.
    eventually(lambda: not segment_files(daemon))
    assert mapped_bytes() - before <= 32 << 10
    assert holds_only(pickle.loads(pickle.dumps(filled(store, size, 2).reference())), 2)


def test_what_has_expired_is_unmapped_at_the_next_call(daemon):
    filled(daemon.store, LARGE, 1)
    (file,) = segment_files(daemon)
    eventually(lambda: daemon.store.list() == [] and not is_mapped(file))


def test_dropped_storages_give_way_in_a_full_store(launch):
    daemon = launch("--memory-limit", "32MiB")
    dropped = [filled(daemon.store, 7 * MIB, 1) for _ in range(4)]
    dropped.clear()
    taken = tensord.connect(daemon.socket).create(None, 31 * MIB, "uint8")
    with pytest.raises(tensord.OutOfMemory):
        filled(daemon.store, 7 * MIB, 2)
    assert holds_only(taken, 0)


@both_sizes
def test_a_purge_frees_what_was_dropped_and_ends_the_reuse_of_what_is_held(daemon, size):
    before, store = mapped_bytes(), daemon.store
    held = filled(store, size, 1)
    filled(store, LARGE, 2)
    tensord.connect(daemon.socket).shutdown(purge=True)
    daemon.process.wait(PATIENCE)
    assert holds_only(held, 1)
    del held
    assert mapped_bytes() - before < MIB
    daemon.start()
    assert holds_only(pickle.loads(pickle.dumps(filled(store, size, 3).reference())), 3)


def test_an_idle_client_does_not_stand_in_the_way_of_a_new_liveness_file(daemon):
    store, state = daemon.store, daemon.state
    filled(store, LARGE, 1)
    daemon.kill()
    for path in (state / "liveness", Path(f"{state}.liveness")):
        path.unlink()
    daemon.start()
    assert holds_only(filled(store, LARGE, 2), 2)

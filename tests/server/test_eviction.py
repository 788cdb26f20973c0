"""evictable: the store as a cache."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from checkpoints import files, in_memory, load, names, save, value_of
from harness import MIB, PATIENCE, eventually, hooked

SIZE = 4 * MIB  # The store has room for three.


@pytest.fixture
def daemon(launch, tmp_path):
    return launch("--memory-limit", "14MiB", "--data-dir", tmp_path, "--metrics", "127.0.0.1:0")


def cache(store, names, **options):
    return [save(store, name, ord(name), SIZE, evictable=True, **options) for name in names]


def test_the_least_recently_opened_goes_and_only_as_many_as_are_needed(daemon):
    store = daemon.store
    cache(store, "abc")
    load(store, "a")
    watch = daemon.rpc.Watch(pb.WatchRequest(), timeout=PATIENCE)
    next(watch)
    cache(store, "d")
    assert names(store) == ["a", "c", "d"]
    event = next(watch).events[0]
    assert (event.type, event.name) == (pb.EVENT_TYPE_DELETED, "b")
    with pytest.raises(tensord.OutOfMemory):
        store.create("huge", 15 * MIB, "uint8")
    assert names(store) == ["a", "c", "d"]
    assert not store.create("plain", 2 * SIZE, "uint8").numpy().any()
    assert (names(store), daemon.metrics()["evictions_total"]) == (["d", "plain"], 3)


@pytest.mark.parametrize("how", ["mapped", "pinned", "by name", "locked", "earlier", "plain"])
def test_nothing_that_is_in_use_or_not_evictable_goes(daemon, how):
    store = daemon.store
    [first] = cache(store, "a", keep=2 if how == "earlier" else 1)
    _holder = {
        "mapped": lambda: store.bundle("a")["w"].numpy(),
        "pinned": lambda: pickle.dumps(store.bundle("a").reference()),
        "by name": lambda: daemon.rpc.Open(pb.OpenRequest(name="a")),
        "locked": lambda: daemon.lock(read=["a"]),
        "earlier": lambda: (save(store, "a", 97, 1), store.bundle("a", version=first)),
        "plain": lambda: save(store, "a", 97, SIZE, evictable=False, persist=True),
    }[how]()
    cache(store, "bcde")
    assert in_memory(store) == ["a", "d", "e"]
    with pytest.raises(tensord.OutOfMemory):
        store.create(None, 3 * SIZE, "uint8")
    if how == "locked":
        daemon.unlock(_holder[1])


def test_a_name_goes_with_all_its_versions_also_after_a_restart(daemon):
    store = daemon.store
    cache(store, "aa", keep=3)
    store.rollback("a")
    daemon.kill()
    daemon.start()
    store.create("x", 3 * SIZE, "uint8")
    assert names(store) == ["x"]


def test_one_that_is_on_disk_comes_back_as_it_was_and_no_watcher_hears(daemon):
    store = daemon.store
    versions = cache(store, "abcde", persist=True)
    watch = daemon.rpc.Watch(pb.WatchRequest(), timeout=PATIENCE)
    next(watch)
    for _ in range(2):
        for name, version in zip("abcde", versions, strict=True):
            bundle = store.bundle(name)
            assert (value_of(bundle), bundle.version, bundle.stale) == (ord(name), version, False)
            store.flush(name)
    assert (names(store), in_memory(store)) == (list("abcde"), list("cde"))
    store.delete("a")
    assert next(event for each in watch for event in each.events).name == "a"
    daemon.kill()
    daemon.start()
    assert [load(store, name) for name in names(store)] == [*b"bcde"]
    assert "error" not in daemon.log
    held = [store.bundle(name) for name in "cde"]
    with pytest.raises(
        tensord.OutOfMemory, match=r'cannot read it back.* is evictable .* of "c" held by pid'
    ):
        store.bundle("b")
    del held, bundle
    assert load(store, "b") == ord("b")


def test_the_only_copy_is_never_evicted(launch, tmp_path):
    hold, data = tmp_path / "hold", tmp_path / "data"
    hold.touch()
    hook = hooked(wait_at="a bundle's file is synced", wait_file=hold)
    store = launch("--memory-limit", "14MiB", "--data-dir", data, env=hook).store
    cache(store, "abc", persist=True)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(store.create, "x", SIZE, "uint8")
        try:
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        finally:
            hold.unlink()
    waiting.result()
    store.flush("c")
    for path in files(data)[1:]:
        path.unlink()
    store.create("y", 2 * SIZE, "uint8")
    assert in_memory(store) == ["x", "y"]
    store.delete("y")
    assert [load(store, name) for name in "abc"] == [*b"abc"]


def test_a_follower_neither_keeps_a_name_in_memory_nor_brings_it_back(daemon):
    store = daemon.store
    [version] = cache(store, "a", persist=True)
    store.flush("a")
    stamp = pb.Stamp(store_id=store.status().store_id, revision=version)
    export = daemon.rpc.Export(pb.ExportRequest(name="a", unless=stamp), timeout=PATIENCE)
    store.create(None, 3 * SIZE, "uint8")
    assert in_memory(store) == []
    newer = save(store, "a", 1, 1)
    assert pb.Manifest.FromString(next(export).manifest).stamp.revision == newer


def test_threads_that_share_a_small_cache_get_what_they_ask_for(launch, tmp_path):
    store = launch("--memory-limit", "26MiB", "--data-dir", tmp_path).store
    cache(store, "abcdefghij", persist=True)

    def work(seed):
        for code in np.random.default_rng(seed).integers(97, 107, 40):
            assert load(store, chr(code)) == code

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, range(3)))
    eventually(lambda: store.status().unnamed_bytes == 0)


def test_load_takes_the_three_options(daemon, tmp_path):
    store = daemon.store
    np.savez(tmp_path / "model.npz", w=np.arange(3))
    store.load("model", tmp_path / "model.npz", keep=2, persist=True, evictable=True)
    entry = store.list()[0]
    assert (entry.keep, entry.persist, entry.evictable) == (2, True, True)

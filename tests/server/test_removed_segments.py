"""Segments whose files are removed under a running daemon, as logind does at a logout."""

import mmap
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import MIB, PATIENCE, eventually, hooked, open_files, refused


def segment_files(daemon):
    return set(Path("/dev/shm").glob(f"{daemon.state.name}-*"))


def remove_segments(daemon):
    for file in segment_files(daemon):
        file.unlink()


def stop(daemon, purge=False):
    daemon.store.shutdown(purge=purge)
    daemon.process.wait(PATIENCE)


def test_they_are_served_and_put_back_whole_with_their_pages_and_modes(launch):
    daemon = launch("--memory-limit", "1GiB", "--group", str(os.getegid()))
    store = daemon.store
    values = np.random.default_rng(0).random(MIB + 5)
    store.put("adopted", values)
    daemon.kill()
    daemon.start()
    store.create("warm", values.shape, "float64")
    store.delete("warm")
    store.publish("model", {"w": values})
    store.put("small", values[:999])
    store.create("untouched", 50_000)
    store.status()

    def describe(file):
        status = file.stat()
        return status.st_size, status.st_blocks, status.st_mode, status.st_gid

    named = [daemon.rpc.Open(pb.OpenRequest(name=name)) for name in ("adopted", "model", "small")]
    files = [Path("/dev/shm" + each.entry.segment.shm_name) for each in named]
    before = [describe(file) for file in files]
    remove_segments(daemon)
    for name in ("adopted", "model:w", "small"):
        store.open(name).add_(1)
    eventually(lambda: store.status() and all(file.exists() for file in files))
    eventually(lambda: [describe(file) for file in files] == before)
    daemon.kill()
    daemon.start()
    for name, size in [("adopted", None), ("model:w", None), ("small", 999)]:
        np.testing.assert_array_equal(store.open(name).numpy(), values[:size] + 1)


def test_one_that_is_mapped_is_not_copied_even_if_it_was_mapped_by_name(daemon):
    store = daemon.store
    held = store.create("held", MIB, "uint8")
    entry = daemon.rpc.Create(pb.CreateRequest(name="by name", shape=[MIB])).entry
    store.create("idle", MIB)
    with open("/dev/shm" + entry.segment.shm_name, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    remove_segments(daemon)
    eventually(lambda: "serves 2 segments whose files were removed" in daemon.log)
    assert not daemon.rpc.Open(pb.OpenRequest(name="held")).entry.segment.shm_name
    held.fill_(3)
    np.frombuffer(mapping, "float32", 1, entry.contents.members[0].shm_offset)[0] = 4
    assert (daemon.read("held", "uint8")[0], daemon.read("by name")[0]) == (3, 4)
    mapping.close()
    stop(daemon)
    assert daemon.log.count("could not put back") == daemon.log.count('which held "held"') == 1
    daemon.start()
    assert daemon.read("by name")[0] == 4
    with refused("UNAVAILABLE", "was removed"):
        daemon.read("held")


def test_a_write_during_the_copy_is_not_lost(launch, token_file):
    daemon = launch(env=hooked(wait_at="a removed segment is copied", wait_file=token_file))
    daemon.store.create("x", MIB)
    remove_segments(daemon)
    eventually(lambda: "waiting where" in daemon.log)
    daemon.store.open("x").fill_(5)
    token_file.unlink()
    stop(daemon)
    daemon.start()
    assert daemon.read("x")[-1] == 5


def test_their_memory_stays_while_it_is_held_and_a_purge_reaches_their_holders(daemon):
    store = daemon.store
    deleted, purged = store.create("deleted", MIB // 4), store.create("purged", MIB)
    remove_segments(daemon)
    store.delete("deleted")
    assert (deleted.stale, store.status().segment_count) == (True, 2)
    del deleted
    eventually(lambda: store.status().segment_count == 1)
    assert sum(f"{daemon.state}-" in file for file in open_files(daemon.process.pid)) == 1
    stop(daemon, purge=True)
    assert purged.stale


def test_a_client_from_before_and_after_a_restart_uses_the_new_liveness_file(daemon):
    old = daemon.store.create("old", MIB)
    state = daemon.state
    daemon.kill()
    for path in [*state.parent.glob(f"{state.name}[-.]*"), state / "liveness"]:
        path.unlink()
    daemon.start()
    new = daemon.store.create("new", MIB)
    with daemon.holder("store.open('new').write()"), pytest.raises(tensord.Timeout):
        new.write(timeout=0.2).__enter__()
    assert old[0].item() == 0


def test_new_tensors_avoid_a_slab_that_was_removed(daemon):
    store = daemon.store
    held = store.create("first", 4, fill=1), store.create(None, 4, fill=1)
    daemon.rpc.Create(pb.CreateRequest(name="plain"))
    remove_segments(daemon)
    store.create("created", 4, fill=2)
    store.put("put", [2])
    daemon.rpc.Create(pb.CreateRequest(name="other", fill=pb.Scalar(int_value=2)))
    pickled = pickle.dumps(store.create(None, 4, fill=2).reference())
    daemon.kill()
    daemon.start()
    values = [daemon.read("created")[0], daemon.read("put", "int64")[0], daemon.read("other")]
    assert [*values, pickle.loads(pickled)[0].item()] == [2] * 4
    assert [tensor[0].item() for tensor in held] == [1, 1]


def test_a_removed_warm_file_is_not_recycled(daemon):
    daemon.store.create("a", MIB, fill=1)
    daemon.store.delete("a")
    remove_segments(daemon)
    assert not daemon.store.create("b", MIB).numpy().any()


def test_past_its_descriptors_the_daemon_names_what_is_lost_and_commits_none_of_it(launch):
    daemon = launch(prefix=["prlimit", "--nofile=64"])
    store = daemon.store
    kept = [store.create(f"kept{i}", MIB // 4) for i in range(8)]
    small = store.create("small", 4, fill=1)
    store.create("large", MIB)
    assert "has descriptors for only 8 segments" in daemon.log
    version = store.publish("model", {})
    with pytest.raises(tensord.Unavailable, match="was removed"):  # noqa: SIM117
        with store.stage("model", {"w": (4, "float32")}):
            remove_segments(daemon)
    assert daemon.rpc.List(pb.ListRequest(prefix="model")).listings[0].revision == version
    store.status()
    assert [daemon.log.count(f'"{name}"') for name in ("small", "large", "kept0")] == [1, 1, 0]
    assert (small[0].item(), daemon.read("kept7").size) == (1, kept[7].numel())
    with pytest.raises(tensord.Unavailable, match="was removed"):
        small.reference().__reduce__()
    store.delete("small")

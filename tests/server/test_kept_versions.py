"""keep, versions and rollback, and that a sealed bundle cannot be changed."""

import contextlib
import itertools
import pickle
import random

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from checkpoints import files, load, names, save, value_of
from harness import MIB, PATIENCE, eventually, refused


def test_keep_stays_with_the_name_until_it_is_given_again_or_deleted(daemon):
    store = daemon.store
    made = [save(store, "run", 1), save(store, "run", 2, keep=3)]
    made += [save(store, "run", value) for value in (3, 4)]
    assert store.versions("run") == made[1:]
    assert [load(store, "run", version=version) for version in made[1:]] == [2, 3, 4]
    assert store.status().earlier_bytes // MIB == 2
    with pytest.raises(tensord.NotFound, match=f"{made[0]} is not kept; 3 are, from {made[1]}"):
        store.bundle("run", version=made[0])
    last = save(store, "run", 5, keep=2)
    assert (store.versions("run"), store.list()[0].keep) == ([made[3], last], 2)
    store.delete("run")
    assert store.status().used_bytes == 0
    save(store, "run", 6)
    assert [save(store, "run", 7)] == store.versions("run")


def test_a_rollback_copies_nothing_and_tells_holders_waiters_and_watchers(daemon):
    store = daemon.store
    first = save(store, "run", 1, keep=3)
    old = store.bundle("run")
    second = save(store, "run", 2)
    bad = store.bundle("run")
    watch = daemon.rpc.Watch(pb.WatchRequest(), timeout=PATIENCE)
    next(watch)
    third = store.rollback("run")
    back = store.bundle("run", newer_than=second, timeout=PATIENCE)
    assert (back.version, value_of(back), value_of(bad)) == (third, 1, 2)
    assert back["w"].numpy().ctypes.data == old["w"].numpy().ctypes.data
    assert (old.stale, bad.stale, back.stale) == (True, True, False)
    assert [(e.type, e.revision) for e in next(watch).events] == [(pb.EVENT_TYPE_PUBLISHED, third)]
    assert store.versions("run") == [first, second, third]
    assert store.status().earlier_bytes // MIB == 1
    again = store.rollback("run", third)
    assert (back.stale, store.bundle("run").stale, again) == (True, False, third + 1)
    with pytest.raises(tensord.Conflict):
        save(store, "run", 3, if_version=first)


def test_a_rollback_works_in_a_full_store(launch):
    store = launch("--memory-limit", "8MiB").store
    for value in (1, 2):
        save(store, "run", value, 3 * MIB, keep=2)
    with pytest.raises(tensord.OutOfMemory, match="is earlier versions"):
        save(store, "run", 3, 3 * MIB)
    store.create("filler", 3 * MIB // 2, "uint8")
    with contextlib.suppress(tensord.OutOfMemory):
        for i in itertools.count():
            store.create(str(i), 0)
    store.rollback("run")
    assert load(store, "run") == 1


@pytest.mark.parametrize("option", [{"keep": 2}, {"persist": True}, {"evictable": True}], ids=str)
def test_no_way_leads_to_a_write(launch, tmp_path, option):
    daemon = launch("--data-dir", tmp_path)
    store = daemon.store
    with store.stage("run", {"w": (4, "uint8")}, **option) as staged:
        view, reference = staged["w"].numpy(), pickle.dumps(staged["w"].reference())
        view[:] = 2
    view += 1
    for write in [
        lambda: store.bundle("run", readonly=False),
        lambda: store.open("run:w"),
        lambda: store.open_many(["run:w"]),
        lambda: staged["w"].add_(1),
        lambda: staged.write().__enter__(),
    ]:
        with pytest.raises(tensord.PermissionDenied, match="keep, persist or evictable"):
            write()
    assert not pickle.loads(reference).numpy().flags.writeable
    for call in [
        lambda: daemon.add("run:w"),
        lambda: daemon.write("run:w", np.zeros(4, "uint8")),
        lambda: daemon.lock(write=["run"]),
    ]:
        with refused("PERMISSION_DENIED"):
            call()
    assert store.open("run:w", readonly=True).tolist() == [2] * 4
    assert daemon.rpc.Open(pb.OpenRequest(name="run")).entry.sealed
    save(store, "run", 3, keep=1, persist=False, evictable=False)
    store.open("run:w").add_(1)


def test_a_holder_from_before_keep_cannot_write_after_a_rollback(daemon):
    store = daemon.store
    save(store, "run", 1, atomic=True)
    member = store.open("run:w")
    with member.write():  # So that this thread has a guard to use again.
        pass
    save(store, "run", 2, keep=2)
    store.rollback("run")
    with pytest.raises(tensord.PermissionDenied), member.write():
        pass
    assert load(store, "run") == 1


def test_bad_calls_say_why_and_change_nothing(daemon, tmp_path):
    store = daemon.store
    store.create("tensor", 1)
    plain, kept = save(store, "plain", 1), save(store, "kept", 1, keep=2)
    np.save(tmp_path / "one.npy", np.ones(2))
    invalid, missing = tensord.InvalidArgument, tensord.NotFound
    for error, text, call in [
        (invalid, "from 1 to 10000", lambda: save(store, "kept", 2, keep=0)),
        (invalid, "from 1 to 10000", lambda: save(store, "kept", 2, keep=2**32 + 2)),
        (TypeError, "keep", lambda: save(store, "kept", 2, keep=True)),
        (TypeError, "keep", lambda: save(store, "kept", 2, keep="2")),
        (invalid, "cannot be atomic", lambda: save(store, "kept", 2, atomic=True)),
        (tensord.Unsupported, "--data-dir", lambda: save(store, "kept", 2, persist=True)),
        (invalid, "only for bundles", lambda: store.load("new", tmp_path / "one.npy", keep=2)),
        (invalid, "not a bundle", lambda: store.versions("tensor")),
        (invalid, "not a bundle", lambda: store.rollback("tensor")),
        (invalid, "with persist", lambda: store.flush("kept")),
        (invalid, "newer_than", lambda: store.bundle("kept", 1, version=kept)),
        (missing, "nothing has this name", lambda: store.versions("none")),
        (missing, "nothing has this name", lambda: store.flush("none")),
        (missing, "keep of 2 or more", lambda: store.rollback("plain")),
        (missing, "is kept yet", lambda: store.rollback("kept")),
        (missing, f"only version {kept} is", lambda: store.rollback("kept", 0)),
        (missing, f"only version {kept} is", lambda: store.bundle("kept", version=plain)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert names(store) == ["kept", "plain", "tensor"]
    assert (store.versions("kept"), store.versions("plain")) == ([kept], [plain])


def test_a_stock_client_has_the_same_words(launch, tmp_path):
    daemon = launch("--data-dir", tmp_path)
    rpc = daemon.rpc

    def publish(value, **fields):
        members = [pb.Member(key="w", dtype=pb.D_TYPE_UINT8, shape=[1])]
        request = pb.PublishRequest(name="run", members=members, data=bytes([value]), **fields)
        return rpc.Publish(iter([request])).version

    first, second = publish(1, keep=2, persist=True), publish(2)
    assert rpc.Versions(pb.VersionsRequest(name="run")).versions == [first, second]
    assert rpc.Open(pb.OpenRequest(name="run", version=first, paged=True)).entry.revision == first
    assert daemon.read("run:w", "uint8", bundle_version=first) == [1]
    seen = next(rpc.Read(pb.ReadRequest(name="run:w"))).version
    request = pb.RollbackRequest(name="run", request_id=7)
    assert rpc.Rollback(request).version == rpc.Rollback(request).version == second + 1
    assert next(rpc.Read(pb.ReadRequest(name="run:w"))).version > seen
    with refused("NOT_FOUND", "is not kept"):
        daemon.read("run:w", "uint8", bundle_version=first)
    assert rpc.Flush(pb.FlushRequest(name="run")).version == second + 1
    daemon.lose_memory()
    daemon.start()
    assert daemon.read("run:w", "uint8") == [1]


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_restarts_and_reboots_agree_with_a_model(launch, tmp_path, seed):
    daemon = launch("--data-dir", tmp_path)
    store, chance = daemon.store, random.Random(seed)
    kept, options = {}, {}  # By name: its values by version, and its keep and persist.
    highest = {}  # By name, while it has had persist throughout.

    def add(name, version, value):
        assert version > max([highest.get(name, 0), *kept.get(name, ())])
        kept[name] = dict([*kept.get(name, {}).items(), (version, value)][-options[name]["keep"] :])
        highest[name] = version if options[name]["persist"] else 0

    for step in range(150):
        name, action = chance.choice("abc"), chance.random()
        if action < 0.6 or name not in kept:
            given = {"keep": chance.randint(1, 4), "persist": chance.random() < 0.7}
            given = {key: value for key, value in given.items() if chance.random() < 0.3}
            options[name] = options.get(name, {"keep": 1, "persist": False}) | given
            add(name, save(store, name, step, 100, **given), step)
        elif action < 0.8 and len(kept[name]) > 1:
            version = chance.choice([None, *kept[name]])
            add(name, store.rollback(name, version), kept[name][version or [*kept[name]][-2]])
        elif action > 0.96:
            store.delete(name)
            del kept[name], options[name], highest[name]
        elif action > 0.92:
            daemon.kill()
            daemon.start()
        elif action > 0.88:
            options = {name: each for name, each in options.items() if each["persist"]}
            kept = {name: dict([kept[name].popitem()]) for name in options}
            assert [store.flush(name) for name in kept] == [max(each) for each in kept.values()]
            daemon.lose_memory()
            daemon.start()
            assert len(files(tmp_path)) == len(kept)
        assert names(store) == sorted(kept)
        for name, values in kept.items():
            assert store.versions(name) == [*values]
            for version, value in values.items():
                bundle = store.bundle(name, version=version)
                assert (value_of(bundle), bundle.stale) == (value, version != max(values))
    del bundle
    for name in kept:
        store.delete(name)
    eventually(lambda: store.status().used_bytes == 0)
    assert (store.status().description_bytes, files(tmp_path)) == (0, [])
    assert "error" not in daemon.log

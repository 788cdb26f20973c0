"""Atomic tensors through gRPC and tensorctl, across restarts, and at each crash point."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import BUILD, PATIENCE, eventually, refused

HOOK = BUILD / "lib" / "libcrash_hook.so"


@pytest.fixture
def bank(daemon):
    members = [pb.Member(key=key, dtype=pb.D_TYPE_FLOAT32, shape=[2]) for key in "ab"]
    data = np.float32([1, 2, 3, 4]).tobytes()
    daemon.rpc.Publish(
        iter([pb.PublishRequest(name="bank", members=members, data=data, atomic=True)])
    )
    return daemon.store.bundle("bank", readonly=False)


def values(bundle):
    return [(member.tolist(), member.version) for member in bundle.values()]


def transfer(daemon):
    stream, granted = daemon.lock(write=["bank:a"])
    daemon.add("bank:a", -1, lock_token=granted.lock_token)
    daemon.write("bank:b", np.float32([4, 5]), lock_token=granted.lock_token)
    return stream, granted


def test_it_is_described_but_not_named_for_mapping(daemon):
    request = pb.CreateRequest(name="t", shape=[1000], atomic=True, undo_bytes=128)
    for entry in (
        daemon.rpc.Create(request).entry,
        daemon.rpc.Open(pb.OpenRequest(name="t")).entry,
    ):
        assert (entry.atomic, entry.segment.shm_name) == (True, "")
    [listing] = daemon.rpc.List(pb.ListRequest()).listings
    assert (listing.atomic, listing.undo_bytes) == (True, 128)
    with refused("RESOURCE_EXHAUSTED", "undo_bytes"):
        daemon.write("t", np.ones(1000, np.float32))
    assert daemon.add("t", slice=[pb.Slice(stop=32)]) == 1
    assert daemon.read("t").sum() == 32
    with refused("INVALID_ARGUMENT", "only for an atomic"):
        daemon.rpc.Create(pb.CreateRequest(name="u", undo_bytes=64))
    with refused("UNIMPLEMENTED", "host memory"):
        daemon.rpc.Create(pb.CreateRequest(name="u", atomic=True, device="cuda:0"))


def test_a_lock_is_a_transaction(daemon, bank):
    stream, _granted = transfer(daemon)
    stream.cancel()
    assert values(bank) == [([1, 2], 0), ([3, 4], 0)]
    _stream, granted = transfer(daemon)
    assert daemon.unlock(granted) == {"bank:a": 1}
    assert values(bank) == [([0, 1], 1), ([4, 5], 1)]


def test_the_daemons_death_undoes_its_transaction(daemon, bank):
    _held = transfer(daemon)
    daemon.kill()
    assert values(bank) == [([1, 2], 0), ([3, 4], 0)]


def test_a_broken_write_changes_nothing(daemon, bank):
    def broken():
        yield pb.WriteRequest(name="bank:a", data=bytes(4))
        raise ConnectionError

    with refused("UNKNOWN"):
        daemon.rpc.Write(broken())
    assert values(bank) == [([1, 2], 0), ([3, 4], 0)]


def test_a_restarted_daemon_undoes_a_dead_writer(daemon, bank):
    used = daemon.store.status().used_bytes
    with daemon.holder("store.open('bank:b').write() as b, b.zero_().read()") as holder:
        [lock] = daemon.rpc.ListLocks(pb.ListLocksRequest(prefix="bank:b")).locks
        assert f"pid {holder.pid}" in lock.holder
        daemon.kill()
    daemon.start()
    assert daemon.rpc.ListLocks(pb.ListLocksRequest()) == pb.ListLocksResponse()
    assert daemon.read("bank:b").tolist() == [3, 4]
    assert daemon.rpc.Open(pb.OpenRequest(name="bank")).entry.segment.shm_name == ""
    assert daemon.store.status().used_bytes == used


def test_a_death_at_each_step_of_a_commit_or_of_a_rollback(daemon):
    t = daemon.store.create("t", 3000, atomic=True)  # That is three records.
    kept = t.numpy()

    def crash(code, step):
        """Returns where, or nothing if it has run to its end."""
        code = f"import tensord\nt = tensord.connect({str(daemon.socket)!r}).open('t', {code}"
        env = os.environ | {"LD_PRELOAD": str(HOOK), "TENSORD_TEST_CRASH_AT": str(step)}
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == (-9 if result.stderr else 0), result.stderr
        return result.stderr.removeprefix("crashed where ").strip()

    assert crash("False).add_(1)", 1) == "a commit is prepared"
    assert (kept.min(), t.version) == (1, 0)
    for step in itertools.count(1):
        if not (where := crash("True).tolist()", step)):
            break
        assert where == "a record is undone"
        assert (kept[0], kept[-1]) == (0, step < 3)
    assert (step, kept.max(), t.version, t.torn) == (4, 0, 0, False)

    assert crash("False).add_(1)", 2) == "a transaction is committed"
    assert t.wait(0, timeout=0) == 1
    assert (t.torn, kept.min(), t.version) == (False, 1, 1)


def test_a_damaged_log_makes_it_torn(daemon, bank):
    [file] = daemon.state.parent.glob(daemon.state.name + "-*")
    with daemon.holder("store.open('bank:b').write() as b, b.zero_().read()"):
        log_bytes = 3 * os.sysconf("SC_PAGESIZE") // 2
        with open(file, "r+b") as segment:
            segment.seek(-log_bytes, os.SEEK_END)
            segment.write(b"\xff" * log_bytes)
    with refused("DATA_LOSS"):
        daemon.read("bank:a")
    assert daemon.rpc.ListLocks(pb.ListLocksRequest()).torn == ["bank:a", "bank:b"]
    # Overwriting one member does not mend the other.
    with refused("DATA_LOSS"):
        daemon.write("bank:a", np.float32([1, 2]))
    with pytest.raises(tensord.Torn):
        bank["a"].zero_()
    with pytest.raises(KeyError), bank.write(repair=True):
        raise KeyError
    assert bank.torn
    with bank.write(repair=True):
        bank["b"].fill_(8)
    assert values(bank) == [([1, 2], 1), ([8, 8], 1)]


def test_a_truncated_log_does_not_crash_the_daemon(daemon):
    daemon.store.create("t", 4096, fill=5, atomic=True)
    [file] = daemon.state.parent.glob(daemon.state.name + "-*")
    stream, granted = daemon.lock(write=["t"])
    daemon.add("t", lock_token=granted.lock_token)
    os.truncate(file, file.stat().st_size - 16384)
    stream.cancel()
    eventually(lambda: daemon.rpc.ListLocks(pb.ListLocksRequest()).torn == ["t"])


def test_tensorctl(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORD_PYTHON", sys.executable)
    daemon.ctl("create", "plain", "--shape", "4")
    assert "ATOMIC" not in daemon.ctl("ls").stdout
    daemon.ctl("create", "t", "--shape", "4096", "--atomic", "--undo-bytes", "1KiB")
    assert "undo_bytes" in daemon.ctl("op", "t", "zero_", status=1).stderr
    daemon.ctl("create", "u", "--shape", "4", "--undo-bytes", "1KiB", status=2)
    daemon.ctl("create", "u", "--shape", "4", "--atomic", "--undo-bytes", "much", status=2)
    for name in ("t.safetensors", "t.pt"):
        daemon.store.save("t", tmp_path / name)
        daemon.ctl("load", name, tmp_path / name, "--atomic", "--undo-bytes", "64")
    listed = json.loads(daemon.ctl("ls", "--json").stdout)
    assert [(e["atomic"], e["undo_bytes"]) for e in listed] == [
        (False, None),
        (True, 1024),
        (True, 64),
        (True, 64),
    ]
    assert daemon.ctl("ls").stdout.splitlines()[2].split()[-3:] == ["yes", "1.0", "KiB"]
    for name, expected in [("plain", False), ("t", True), ("t.pt", True), ("t.pt:t", True)]:
        assert json.loads(daemon.ctl("info", name, "--json").stdout)["atomic"] == expected

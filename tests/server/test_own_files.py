"""The daemon's own files when they are removed, cut short, too large, or on a full tmpfs."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import grpc
import pytest
import tensord
import tensord_pb2 as pb
from harness import (
    DIRECT,
    MIB,
    PATIENCE,
    TOKEN,
    Daemon,
    each_remaining,
    eventually,
    hooked,
    running,
)
from tensord_pb2_grpc import TensorServiceStub


def names(daemon):
    return [entry.name for entry in daemon.store.list()]


@contextlib.contextmanager
def paused(daemon):
    """So that it does not put back one file while another is being removed."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_the_sockets_folder_is_put_back(token_file):
    daemon = Daemon(
        "--listen", "127.0.0.1:0", "--token-file", token_file, "--group", str(os.getegid())
    )
    daemon.socket = daemon.folder / "run/s"
    daemon.start()
    try:
        daemon.store.create("x", 1, fill=3)
        run = daemon.socket.parent
        modes = {path: path.stat().st_mode for path in (run, *run.iterdir())}
        with paused(daemon):
            shutil.rmtree(run)
        assert tensord.connect(daemon.socket, timeout=PATIENCE).open("x").item() == 3
        assert {path: path.stat().st_mode for path in modes} == modes
        eventually(lambda: "put back the socket" in daemon.log)
        assert daemon.store.create("y", MIB).numel() == MIB
        remote = TensorServiceStub(grpc.insecure_channel(daemon.address, DIRECT))
        remote.Ping(pb.PingRequest(), metadata=TOKEN, timeout=PATIENCE)
    finally:
        daemon.close()


@pytest.mark.parametrize("victim", [".", "catalog.db", "catalog.db-wal"])
def test_a_change_after_the_catalog_was_removed_is_kept_with_the_rest(daemon, victim):
    daemon.store.create("before", 1, fill=3)
    daemon.store.create("deleted", 1)
    path = daemon.state / victim
    with daemon.holder("store.open('before').read()"):
        with paused(daemon):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        daemon.store.delete("deleted")
        daemon.store.create("after", 1)
        assert "put back the catalog" in daemon.log
        daemon.kill()
        daemon.start()
        assert names(daemon) == ["after", "before"]
        assert "error" not in daemon.log
        with pytest.raises(tensord.Timeout):  # The reader is still seen to live.
            daemon.store.open("before").write(timeout=0).__enter__()


def test_an_idle_daemon_puts_back_its_files_and_names_what_it_cannot(daemon):
    daemon.store.create("x", 1)
    state = daemon.state
    with paused(daemon):
        shutil.rmtree(state)
        Path(f"{state}.liveness").unlink()
    for text in ("put back the catalog", "liveness was removed, and cannot be put back"):
        eventually(lambda text=text: text in daemon.log)
    daemon.kill()
    daemon.start()
    assert names(daemon) == ["x"]


def test_a_change_that_cannot_be_kept_is_refused(daemon):
    daemon.store.create("x", 1)
    catalog = daemon.state / "catalog.db"
    stranger = catalog.with_name("stranger")
    stranger.write_text("not ours")
    stranger.replace(catalog)
    for change in (lambda: daemon.store.create("y", 1), lambda: daemon.store.delete("x")):
        with pytest.raises(tensord.Unavailable, match="another file has taken the place"):
            change()
    assert (names(daemon), catalog.read_text()) == (["x"], "not ours")
    catalog.unlink()
    daemon.store.create("y", 1)
    daemon.kill()
    daemon.start()
    assert names(daemon) == ["x", "y"]


def test_a_daemon_whose_place_was_taken_stops_and_harms_nothing(daemon):
    first, state = daemon.process, daemon.state
    first.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(first.pid, os.WUNTRACED)
        shutil.rmtree(state)
        for path in daemon.folder.iterdir():
            path.unlink()
        daemon.start()
        daemon.store.create("x", 1)
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait(PATIENCE) == 1
    daemon.kill()
    daemon.start()
    assert names(daemon) == ["x"]


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_log_that_was_cut_short_loses_no_data_and_repeats_no_version(daemon, share):
    store = daemon.store
    store.create("replaced", 1, fill=1)
    store.create("neighbour", 1)
    for i in range(20):
        store.publish(f"m{i}", {}, metadata={"i": str(i)})
    store.put("replaced", [2], overwrite=True)
    latest = store.publish("last", {})
    state = daemon.state
    daemon.kill()
    segments = set(state.parent.glob(f"{state.name}-*"))
    log = state / "catalog.db-wal"
    os.truncate(log, int(share * log.stat().st_size))
    for start in range(2):
        daemon.start()
        assert start > 0 or "error: the catalog" in daemon.log
        served = names(daemon)
        assert ("m0" in served, "last" in served) == (share > 0, False)
        assert "replaced" not in served or store.open("replaced").item() == 2
        assert store.publish("new", {}) > latest
        store.status()  # Frees what it can.
        assert segments <= set(state.parent.glob(f"{state.name}-*"))
        daemon.kill()


def test_a_small_tensor_whose_name_was_lost_keeps_its_values(daemon):
    store = daemon.store
    store.create("early", 1)
    for i in range(20):
        store.publish(f"m{i}", {})
    store.create("late", 50_000, "uint8", fill=ord("L"))
    state = daemon.state
    daemon.kill()
    log = state / "catalog.db-wal"
    os.truncate(log, log.stat().st_size // 2)
    for _ in range(2):
        daemon.start()
        assert ("early" in names(daemon), "late" in names(daemon)) == (True, False)
        store.status()  # Frees what it can.
        files = state.parent.glob(f"{state.name}-*")
        assert any(b"L" * 50_000 in data for data in each_remaining(Path.read_bytes, files))
        daemon.kill()


def catalog_bytes(state):
    return sum(status.st_blocks * 512 for status in each_remaining(os.stat, state.glob("catalog*")))


def swell_and_empty(daemon):
    daemon.store.publish("kept", {}, metadata={"text": "k" * 5000})
    daemon.store.publish("large", {}, metadata={"text": "x" * 8 * MIB})
    assert catalog_bytes(daemon.state) > 8 * MIB
    daemon.store.delete("large")


def test_the_catalog_shrinks_after_a_deletion(daemon):
    swell_and_empty(daemon)
    eventually(lambda: catalog_bytes(daemon.state) < 2 * MIB)
    daemon.store.create("after", 1)
    daemon.kill()
    daemon.start()
    assert names(daemon) == ["after", "kept"]


@pytest.mark.parametrize(
    "point", ["a catalog is copied", "a catalog's copy is whole", "a catalog's log is removed"]
)
def test_a_daemon_may_die_while_the_catalog_shrinks(launch, token_file, point):
    daemon = launch(env=hooked(wait_at=point, wait_file=token_file))
    swell_and_empty(daemon)
    eventually(lambda: "waiting where" in daemon.log)
    daemon.kill()
    daemon.env = {}
    daemon.start()
    assert names(daemon) == ["kept"]
    assert daemon.store.bundle("kept").metadata["text"] == "k" * 5000
    assert "error" not in daemon.log
    assert catalog_bytes(daemon.state) < 2 * MIB


@pytest.fixture
def small_tmpfs():
    """The prefix of a command that has 32 MiB as its /dev/shm, and where we see that folder."""
    script = "mount -t tmpfs -o size=32m tmpfs /dev/shm && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running("unshare", "--mount", "sh", "-c", script, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to unshare and mount")
        yield (
            ["nsenter", "--mount", f"--target={holder.pid}"],
            Path(f"/proc/{holder.pid}/root/dev/shm"),
        )


def fill(folder):
    with open(folder / "hog", "ab", buffering=0) as hog, contextlib.suppress(OSError):
        while True:
            hog.write(bytes(MIB))
    assert shutil.disk_usage(folder).free == 0


def test_on_a_full_tmpfs_every_name_can_be_deleted_across_restarts(small_tmpfs, launch):
    prefix, folder = small_tmpfs
    daemon = launch(prefix=prefix)
    store = daemon.store
    for i in range(3000):
        store.create(f"t{i}", 1)
    store.publish("large", {}, metadata={"text": "x" * 3 * MIB})
    for stop, doomed in [
        (store.shutdown, ["t0"]),
        (daemon.kill, [f"t{i}" for i in range(1, 2999)] + ["large"]),
    ]:
        stop()
        daemon.process.wait(PATIENCE)
        fill(folder)
        daemon.start()
        with pytest.raises(tensord.OutOfMemory):
            store.create("new", MIB)
        for name in doomed:
            store.delete(name)
    daemon.kill()
    fill(folder)
    daemon.start()
    assert names(daemon) == ["t2999"]
    store.shutdown(purge=True)
    daemon.process.wait(PATIENCE)
    assert os.listdir(folder) == ["hog"]
    (folder / "hog").unlink()

"""Clients while daemons start, die, stop and are purged."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensord
import tensord_pb2 as pb
from harness import BUILD, MIB, PATIENCE, TENSORCTL, eventually, refused, run, running, state_folder


def has_ended(pid):
    """All its threads, and with them its locks."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    return "State:\tZ" in status and "Threads:\t1\n" in status


def end(pid, how=signal.SIGKILL):
    os.kill(pid, how)
    eventually(lambda: has_ended(pid))


def files_of(state):
    return list(state.parent.glob(f"{state.name}*"))


def test_a_client_that_starts_during_a_restart_waits_but_a_health_check_does_not(daemon):
    daemon.store.create("x", 1, fill=3)
    daemon.kill()
    with running(TENSORCTL, "--socket", daemon.socket, "cat", "x", stdout=subprocess.PIPE) as cat:
        eventually(lambda: "sleep" in Path(f"/proc/{cat.pid}/wchan").read_text())
        for command in ("status", "shutdown"):
            assert "no daemon answers" in daemon.ctl(command, status=1).stderr
        with pytest.raises(tensord.Unavailable):
            tensord.connect(daemon.socket, timeout=0)
        daemon.start()  # Had those waited, cat would have given up by now.
        assert cat.communicate()[0] == "[3.0]\n"
    daemon.store.shutdown(purge=True)
    daemon.process.wait(PATIENCE)
    with pytest.raises(tensord.Unavailable):
        tensord.connect(daemon.socket, timeout=None)


def test_a_temporary_store_outlasts_the_signals_of_its_job():
    with tensord.temporary("8MiB") as store:
        store.create("x", 1, fill=3)
        pid = store.status().pid
        for number in ("TERM", "INT", "HUP", "USR1", "USR2"):
            os.kill(pid, getattr(signal, f"SIG{number}"))
            for _ in range(20):
                assert store.open("x").item() == 3
        assert store.status().pid == pid
    eventually(lambda: has_ended(pid))


def test_any_client_restarts_a_temporary_daemon_as_it_was():
    with tensord.temporary("8MiB") as store:
        store.create("x", 1, fill=3)
        state = state_folder(store.status().pid)
        end(store.status().pid)
        run(TENSORCTL, "--socket", store.socket, "status", status=1)
        assert run(TENSORCTL, "--socket", store.socket, "cat", "x").stdout == "[3.0]\n"
        end(store.status().pid)
        with ThreadPoolExecutor(4) as pool:
            statuses = list(pool.map(lambda _: store.status(), range(4)))
        assert {(each.pid, each.limit_bytes) for each in statuses} == {(statuses[0].pid, 8 * MIB)}
        assert Path(store.socket + ".log").read_text().count(" serves ") == 3
        end(store.status().pid)
    assert files_of(state) == []


OWNER = """
import os, sys, tensord
store = tensord.temporary("8MiB")
store.create("x", 1, fill=3)
print(store.status().pid, store.socket, flush=True)
if os.fork() == 0:  # A worker, which must not keep the store alive.
    os.close(1)
sys.stdin.read()
os._exit(0)
"""


def test_a_start_sweeps_a_temporary_store_only_once_its_owner_is_dead(launch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    stopped = launch()
    stopped.store.create("kept", 1)
    stopped.kill()
    with running(sys.executable, "-c", OWNER, **pipes) as owner:
        pid, socket = owner.stdout.readline().split()
        state = state_folder(pid)
        end(int(pid))
        owner.send_signal(signal.SIGSTOP)
        before = files_of(state)
        elsewhere = ["unshare", "--pid", "--fork", "--kill-child"]  # Where no pid of ours exists.
        can_unshare = subprocess.run([*elsewhere, "true"], capture_output=True).returncode == 0
        launch(prefix=elsewhere if can_unshare else ())
        assert len(before) == 3
        assert files_of(state) == before
        owner.kill()
        owner.wait()
        with pytest.raises(tensord.Unavailable):
            tensord.connect(socket, timeout=0)
        launch()
        eventually(lambda: files_of(state) == [])  # Another test's daemon may be doing it.
        assert not Path(socket).parent.exists()
    stopped.start()
    assert [entry.name for entry in stopped.store.list()] == ["kept"]


def purge_and_start(daemon):
    daemon.store.shutdown(purge=True)
    daemon.process.wait(PATIENCE)
    daemon.start()


def test_after_a_purge_what_had_a_name_is_stale_and_channels_are_closed(daemon):
    store = daemon.store
    store.publish("model", {})
    named = [store.create("small", 1), store.create("large", MIB), store.bundle("model")]
    unnamed = [store.create(None, 1), store.create(None, MIB)]
    channel, private = store.channel("c", 1, "int8"), store.channel(None, 1, "int8")
    with channel.send():
        pass
    purge_and_start(daemon)
    assert [each.stale for each in named + unnamed] == [True, True, True, False, False]
    assert named[0].add_(1).item() == 1
    with channel.receive():
        pass
    for call in (channel.send, channel.receive):
        with pytest.raises(tensord.Closed):
            call(timeout=PATIENCE)
    with private.send():
        pass


def test_no_version_comes_again_after_a_purge(daemon):
    old = daemon.store
    for _ in range(5):
        version = old.publish("model", {})
    seen = {}
    for name in ("kept", "deleted"):
        old.create(name, 1)
        seen[name] = daemon.add(name)
    old.delete("deleted")
    old.create("unseen", 1).add_(1)
    revision = next(daemon.rpc.Watch(pb.WatchRequest())).revision
    for _ in range(2):  # The store in between has no change of its own.
        purge_and_start(daemon)
    new = daemon.store
    assert not list(daemon.folder.glob("*.purged"))
    for _ in range(10):
        latest = new.publish("model", {})
        assert old.bundle("model", newer_than=version, timeout=0).version == latest
        with pytest.raises(tensord.Conflict):
            old.publish("model", {}, if_version=version)
    with refused("ABORTED", "watch again"):
        for response in daemon.rpc.Watch(pb.WatchRequest(after_revision=revision)):
            assert not response.events
    for name, known in seen.items():
        assert new.create(name, 1).version > known
    assert new.create("unseen", 1).version == 0


def test_a_purge_ends_waits_with_an_error_unless_the_stream_was_whole(daemon):
    store = daemon.store
    small, large = store.create("small", 1), store.create("large", MIB)
    cut, whole = store.channel("cut", 1, "int8"), store.channel("whole", 1, "int8")
    whole.close_send()
    mine = store.channel("broadcast", 1, "int8", broadcast=True).subscribe()

    async def drain():
        return [item async for item in mine]

    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(tensor.wait, 0, timeout=PATIENCE) for tensor in (small, large)]
        waits += pool.submit(list, cut), pool.submit(asyncio.run, drain())
        purge_and_start(daemon)
        for wait, error in zip(waits, [tensord.Conflict] * 2 + [tensord.Closed] * 2, strict=True):
            with pytest.raises(error, match="was purged"):
                wait.result()
    assert list(whole) == []


@pytest.mark.skipif(not (BUILD / "simulated").exists(), reason="needs the CUDA Toolkit")
@pytest.mark.parametrize("visible", ["1", ""])
def test_a_daemon_sees_the_gpus_that_its_first_client_does_not(monkeypatch, visible):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "simulated"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with tensord.temporary("8MiB") as store:
        for gpu in "01":
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)
            run(TENSORCTL, "--socket", store.socket, "create", gpu, "--shape=1", "--device=cuda")
        assert len({entry.device for entry in store.list()}) == 2

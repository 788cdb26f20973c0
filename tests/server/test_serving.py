"""store.latest goes on serving, and then following, whatever becomes of the daemon or the name."""

import numpy as np
import pytest
import tensord
from harness import MIB, PATIENCE, eventually


def publish(store, value, **options):
    return store.publish("m", {"w": np.full(MIB, value, "int32")}, **options)


def purge(daemon):
    daemon.store.shutdown(purge=True)
    daemon.process.wait(PATIENCE)


@pytest.mark.parametrize(
    "stop",
    [lambda daemon: daemon.kill(), purge, lambda daemon: daemon.lose_memory()],
    ids=["kill", "purge", "reboot"],
)
def test_it_outlives_the_daemon(daemon, caplog, stop):
    publish(daemon.store, 1)  # A store that has lost its memory gives the next one this number.
    impatient = tensord.connect(daemon.socket, timeout=0)
    with impatient.latest("m", lambda bundle: bundle["w"].numpy()) as live:
        live.get()
        stop(daemon)
        eventually(lambda: "keeps trying" in caplog.text)
        assert (live.get() == 1).all()
        daemon.start()
        publish(daemon.store, 2)
        eventually(lambda: (live.get() == 2).all())
    assert len(caplog.records) == 1


def test_a_restart_alone_builds_nothing(daemon):
    made, first = [], publish(daemon.store, 1)
    with daemon.store.latest("m", lambda bundle: made.append(bundle.version)) as live:
        live.get()
        before = live._socket
        daemon.kill()
        daemon.start()
        eventually(lambda: live._socket != before)
        second = publish(daemon.store, 2)
        eventually(lambda: live.version == second)
    assert made == [first, second]


def test_a_wait_for_the_first_version_fails_with_the_daemon(daemon):
    with tensord.connect(daemon.socket, timeout=0).latest("m", len) as live:
        daemon.kill()
        with pytest.raises(tensord.Unavailable, match="no daemon answers"):
            live.get()


@pytest.mark.parametrize("persist", [False, True])
def test_it_outlives_an_eviction_and_a_full_store(launch, tmp_path, persist):
    store = launch("--memory-limit", "16MiB", "--data-dir", tmp_path / "data").store
    publish(store, 1, evictable=True, persist=persist)
    with store.latest("m", lambda bundle: bundle["w"].numpy().copy()) as live:
        live.get()
        eventually(lambda: not store.holders())  # Only the object can keep a version.
        store.create("large", 14 * MIB, "uint8")
        assert [entry.only_on_disk for entry in store.list("m")] == [True] * persist
        assert (live.get() == 1).all()
        store.delete("large")
        version = publish(store, 2)
        eventually(lambda: live.version == version)

"""Store.pull() and Store.follow() from Python."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest
import tensord
from harness import MIB, PATIENCE, eventually


def followers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tensord follow")]


@pytest.fixture
def source(launch, token_file, monkeypatch):
    monkeypatch.setenv("TENSORD_TOKEN", token_file.read_text())
    yield launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    eventually(lambda: not followers())


def test_pull_takes_the_options_of_the_library(launch, daemon, token_file, certify, monkeypatch):
    monkeypatch.delenv("TENSORD_TOKEN", raising=False)
    certificate, key = certify()
    tls = "--tls-cert", certificate, "--tls-key", key
    secure = launch("--listen", "127.0.0.1:0", "--token-file", token_file, *tls)
    values, store, progress = np.arange(MIB), daemon.store, []
    secure.store.publish("m", {"w": values, "step": 3})
    options = {"token_file": token_file, "tls_ca_file": str(certificate)}
    version = store.pull("m", secure.address, on_progress=lambda *a: progress.append(a), **options)
    assert (version, progress[-1]) == (store.bundle("m").version, (8 * MIB, 8 * MIB))
    assert store.bundle("m").state()["step"] == 3
    np.testing.assert_array_equal(store["m:w"], values)
    for error, change in [
        (tensord.PermissionDenied, {"tls_ca_file": certify("DNS:localhost")[0]}),
        (tensord.Unsupported, {"device": "cuda"}),
        (tensord.InvalidArgument, {"cuda_sharing": "fast"}),
        (TypeError, {"on_progress": 3}),
        (TypeError, {"token_file": 3}),
    ]:
        with pytest.raises(error):
            store.pull("m", secure.address, **options | change)
    with pytest.raises(tensord.NotFound):
        store.pull("other", secure.address, **options)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_pull_that_is_stopped_changes_nothing(source, daemon, error):
    def stop(done, total):
        os.kill(os.getpid(), signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    source.store.put("x", np.ones(MIB))
    daemon.store.put("x", [7])
    with pytest.raises(error):
        daemon.store.pull("x", source.address, on_progress=stop)
    assert daemon.store["x"].tolist() == [7]


def test_follow_gives_each_version_and_ends_with_its_loop(source, daemon):
    source.store.publish("m", {"step": 0, "w": [0]})
    steps = []
    for version in daemon.store.follow("m", source.address):
        bundle = daemon.store.bundle("m")
        assert bundle.version == version
        steps.append(bundle.state()["step"])
        if len(steps) == 3:
            break
        source.store.publish("m", {"step": len(steps), "w": [0]})
    assert steps == [0, 1, 2]


def test_follow_needs_no_reader_and_keeps_only_the_newest(source, daemon):
    def publish(step):
        source.store.publish("m", {"w": [step]})
        eventually(lambda: "m" in daemon.store and daemon.store["m:w"].item() == step)
        return daemon.store.bundle("m").version

    async def main():
        async with daemon.store.follow("m", source.address) as versions:
            published = [publish(step) for step in range(4)]
            assert await anext(versions) in published[-2:]  # The last may be yet to be told.
        assert not followers()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_follow_warns_and_goes_on_through_a_restart(source, daemon, token_file):
    address, warnings = source.address, []
    source.store.put("x", [1])
    with daemon.store.follow("x", address, on_warning=warnings.append) as versions:
        next(versions)
        source.kill()
        eventually(lambda: warnings)
        source.start("--listen", address, "--token-file", token_file)
        source.store["x"].add_(1)
        assert any(daemon.store["x"].item() == 2 for _ in versions)
    assert warnings[0].startswith('pull "x" from')


def test_what_ends_following_is_never_silent(source, daemon, monkeypatch, caplog):
    with pytest.warns(RuntimeWarning, match="use it in for or with"):
        daemon.store.follow("x", source.address)
    monkeypatch.setenv("TENSORD_TOKEN", "wrong")
    with pytest.raises(tensord.PermissionDenied):
        next(daemon.store.follow("x", source.address))
    with pytest.raises(tensord.PermissionDenied), daemon.store.follow("x", source.address):
        eventually(lambda: not followers())
    assert caplog.text.count("following has ended") == 2


def test_bad_arguments_are_refused_by_the_call(source, daemon, tmp_path):
    for name, address in (None, source.address), ("a:b", source.address), ("x", "nowhere"):
        with pytest.raises(tensord.InvalidArgument):
            daemon.store.follow(name, address)
    with pytest.raises(tensord.Error, match="missing"):
        daemon.store.follow("x", source.address, token_file=tmp_path / "missing")
    assert not followers()


def test_closing_stops_a_pull_that_is_under_way(source, daemon):
    source.store.put("x", np.ones(MIB))
    made = threading.Event()

    def close(done, total):
        made.wait()
        versions.close()

    versions = daemon.store.follow("x", source.address, on_progress=close)
    made.set()
    assert [*versions] == []
    versions.close()
    assert "x" not in daemon.store

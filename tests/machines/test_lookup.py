"""`in`, brackets, their completion and locks(), from Python."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensord
from harness import MIB


@pytest.fixture
def store(daemon):
    daemon.store.put("weights", [1, 2])
    daemon.store.publish("model", {"a.w": [3], "a:b": [4], "z": [5]})
    daemon.store.channel("queue", 2)
    return daemon.store


@pytest.fixture
def complete(monkeypatch):
    """Asks as IPython does, with the cursor at the end of the line."""

    def complete(target, line):
        shell = SimpleNamespace(Completer=SimpleNamespace(text_until_cursor=line))
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
        return target._ipython_key_completions_()

    return complete


def test_in_knows_names_and_keys(store):
    for name in ("weights", "model", "queue", "model:a.w", "model:a:b"):
        assert name in store
    absent = ["weight", "weightsx", "model:a", "model:", "weights:x", "queue:", "none:x"]
    for name in (*absent, "", ":", "a\n", "x" * 300, "\ud800", b"weights", 0, None):
        assert name not in store


def test_in_maps_nothing_and_leaves_a_name_on_disk(launch, tmp_path, complete):
    daemon = launch("--data-dir", tmp_path)
    daemon.store.publish("run", {"w": np.ones(MIB)}, persist=True)
    daemon.store.flush("run")
    daemon.lose_memory()
    daemon.start()
    store = daemon.store
    assert "run" in store
    assert (complete(store, "s['r"), complete(store, "s['run:")) == (["run"], [])
    assert store.list()[0].only_on_disk
    assert ("run:w" in store, "run:x" in store) == (True, False)
    assert str(daemon.state) not in Path("/proc/self/maps").read_text()


def test_brackets_open_any_kind(store):
    assert (store["weights"].tolist(), store["weights"].readonly) == ([1, 2], False)
    assert (type(store["model"]), store["model"]["z"].readonly) == (tensord.Bundle, True)
    assert (store["model:a:b"].item(), store["model:a:b"].readonly) == (4, False)
    assert store["queue"].slots == 8
    store.publish("run", {"w": [6]}, keep=2)
    assert (store["run"]["w"].item(), store["run:w"].item(), store["run:w"].readonly) == (
        6,
        6,
        True,
    )
    for name in ("weight", "model:none", "none:z"):
        with pytest.raises(tensord.NotFound, match=name) as missing:
            store[name]
        assert isinstance(missing.value, KeyError)
    with pytest.raises(tensord.InvalidArgument):
        store[""]
    with pytest.raises(TypeError, match="by a name"):
        store[0]


def test_brackets_follow_a_name_to_another_kind(store, monkeypatch):
    def replace_first(name):
        store.delete(name)
        store.publish(name, {"w": [1]})
        return tensord.Store.open(store, name)

    monkeypatch.setattr(store, "open", replace_first)
    assert [*store["weights"]] == ["w"]


def test_brackets_update_but_do_not_assign(store):
    store["weights"] += 1
    store["model:z"] *= 2
    assert (store["weights"].tolist(), store["model:z"].item()) == ([2, 3], 10)
    for name, value in [("new", 1), ("new", store["weights"]), ("weights", store["weights"][:1])]:
        with pytest.raises(TypeError, match=r"use store\.put"):
            store[name] = value


def test_a_store_is_no_sequence(daemon):
    assert daemon.store
    with pytest.raises(TypeError, match="not iterable"):
        iter(daemon.store)


def test_completion_goes_by_what_is_typed(store, complete):
    assert store._ipython_key_completions_() == ["model", "queue", "weights"]
    assert store["model"]._ipython_key_completions_() == ["a.w", "a:b", "z"]
    store.put_many({f"n{i}": 0 for i in range(3000)})
    assert len(complete(store, "store[")) == 2000
    assert complete(store, "f(x['a'], store['we") == ["weights"]
    assert complete(store, 'store["model:a') == ["model:a.w", "model:a:b"]
    assert complete(store["model"], 'b["z') == ["z"]
    assert complete(store, 'store["weights:') == complete(store, 'store["none:') == []


def test_locks_names_holders_and_what_is_torn(daemon, store):
    assert (store.locks().held, store.locks().torn, store.locks().truncated) == ((), (), False)
    with daemon.holder("store['weights'].write()") as writer, store["model"].read():
        reader, held = store.locks().held
        assert (held.name, held.write, held.storage_count) == ("weights", True, 1)
        assert f"pid {writer.pid}" in held.holder
        assert (reader.name, reader.write, reader.storage_count) == ("model", False, 3)
        assert [lock.key for lock in store.locks("model:z").held] == ["z"]
    with pytest.raises(tensord.Torn):
        store["weights"].read().__enter__()
    assert store.locks("w").torn == ("weights",)

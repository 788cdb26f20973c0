"""What the release is made to store, and the checks that all of it is still there.

The release's package runs `write`, and today's runs the checks. A change to `write` or to the
values needs a new recording, so add to them rather than change them.
"""

import os
import signal

import numpy as np
import pytest
import tensord

NUMPY_DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
DTYPES = [*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]
SMALL = [[0, 1, 2], [3, 4, 6]]  # Every dtype but bool holds these.
LARGE = (np.arange(100_000, dtype="int32") % 251).reshape(400, 250)  # Too large for a slab.
WEIGHT = np.arange(12, dtype="float32").reshape(3, 4)
MODEL = {
    "weight": WEIGHT,
    "tied": WEIGHT,
    "columns": WEIGHT[:, 1:3].T,
    "count": np.array(7),
    "empty": np.zeros((0, 2), "float16"),
    "größe": np.array([True, False]),
}
METADATA = {"step": "1000", "note": "naïve\n"}
# For each ending: whether it keeps the metadata, and the ties of identical views.
BUNDLE_FILES = {
    "safetensors": (True, True),
    "npz": (True, False),
    "h5": (True, True),
    "pt": (False, True),
}


def die_inside(block):
    """Has a child enter `block()`, and be killed there."""
    if (child := os.fork()) == 0:
        try:
            with block():
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def write_tensors(store):
    for dtype in DTYPES:
        store.put(f"small/{dtype}", store.tensor(SMALL, dtype))
    store.put("large", LARGE - 3).add_(1).add_(2)
    store.put("replaced", [1])
    store.put("replaced", [2, 3], overwrite=True)
    store.put("deleted", [1])
    store.delete("deleted")


def write_the_rest(store, folder):
    import torch

    store.publish("model", {"old": WEIGHT})
    (folder / "version").write_text(str(store.publish("model", MODEL, METADATA)))
    store.publish("sparse", {"eye": torch.eye(3).to_sparse()})

    fields = {"x": ((4, 2), "float32"), "id": ((4,), "int64")}
    channel = store.channel("channel", fields=fields, slots=5, overflow="drop_oldest")
    for number in range(4):
        with channel.send(rows=number + 1) as slot:
            slot["x"].fill_(number + 0.5)
            slot["id"].fill_(number)
    with channel.receive():
        pass
    die_inside(channel.receive)

    die_inside(store.put("torn", [1, 2]).write)
    die_inside(store.put("read", [3, 4]).read)

    store.save("small/complex64", folder / "small.npy")
    for ending in BUNDLE_FILES:
        store.save("model", folder / f"model.{ending}")


def assert_same(tensor, array):
    with tensor.read(timeout=60):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def assert_model(bundle):
    assert sorted(bundle) == sorted(MODEL)
    for key, array in MODEL.items():
        assert_same(bundle[key], array)


def are_tied(bundle, first, second):
    return np.shares_memory(bundle[first].numpy(), bundle[second].numpy())


def check_store(store, folder):
    names = ["channel", "large", "model", "read", "replaced", "sparse", "torn"]
    assert [entry.name for entry in store.list()] == sorted(names + [f"small/{d}" for d in DTYPES])
    for dtype in DTYPES:
        tensor = store.open(f"small/{dtype}")
        assert tensor.dtype == dtype
        assert tensor.tolist() == np.array(SMALL, "bool" if dtype == "bool" else "int8").tolist()
    assert_same(store.open("large"), LARGE)
    assert store.open("large").version == 2
    assert_same(store.open("replaced"), np.int64([2, 3]))

    model = store.bundle("model")
    assert_model(model)
    assert list(model) == list(MODEL)
    assert are_tied(model, "weight", "tied")
    assert are_tied(model, "weight", "columns")
    assert model.metadata == METADATA
    assert model.version == int((folder / "version").read_text())
    assert not model.stale
    assert store.bundle("sparse").torch()["eye"].to_dense().tolist() == np.eye(3).tolist()

    channel = store.channel("channel")
    assert (channel.slots, channel.overflow) == (5, "drop_oldest")
    messages = []
    for _ in range(3):
        with channel.receive(timeout=60) as item:
            number = item.sequence
            assert item["x"].tolist() == [[number + 0.5] * 2] * (number + 1)
            assert item["id"].tolist() == [number] * (number + 1)
            messages.append((number, item.redelivered))
    assert sorted(messages) == [(1, True), (2, False), (3, False)]
    assert channel.status().pending == 0

    with pytest.raises(tensord.Torn):
        store.open("torn").add_(1)
    assert store.open("torn").fill_(5).add_(1).tolist() == [6, 6]
    assert store.open("read").add_(1).tolist() == [4, 5]

    # The store goes on from there, and what is new does not land on what is old.
    assert store.publish("model", {"new": WEIGHT}) > model.version
    assert model.stale
    store.create("new", 100, fill=9)
    assert_model(model)
    assert_same(store.open("small/int8"), np.int8(SMALL))


def check_files(store, folder):
    store.load("array", folder / "small.npy")
    assert_same(store.open("array"), np.complex64(SMALL))
    for ending, (has_metadata, has_ties) in BUNDLE_FILES.items():
        store.load(ending, folder / f"model.{ending}")
        bundle = store.bundle(ending)
        assert_model(bundle)
        assert bundle.metadata == (METADATA if has_metadata else {}), ending
        assert are_tied(bundle, "weight", "tied") == has_ties, ending

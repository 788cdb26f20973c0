"""put_many and open_many."""

import os
import threading

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, eventually, finish, fork


def test_each_is_as_put_makes_it(store):
    rng = np.random.default_rng(1)
    arrays = {
        f"random/{i}": rng.integers(0, 100, int(400_000 ** rng.random())).astype(dtype)
        for i, dtype in enumerate(rng.choice([*"?bBhHiIlLqQefdFD", ">i4", ">f8"], 300))
    }
    grid = np.arange(24.0).reshape(2, 3, 4)
    arrays |= {
        "transposed": grid.T,
        "reversed": grid[::-1],
        "empty": grid[:0],
        "one": grid[0, 0, 0],
    }
    arrays |= {"no dimensions": np.array(3), "list": [[1, 2]], "number": 1.5, "é": True}
    arrays |= {"unaligned": np.frombuffer(bytes(range(17)), "i4", offset=1)}
    arrays |= {"torch": torch.arange(6.0).view(2, 3).T, "ours": store.tensor(grid)[1]}
    made = store.put_many(arrays)
    opened = store.open_many(reversed(arrays))
    assert [*made] == [*arrays] == [*reversed(opened)]
    for name, array in arrays.items():
        alone = store.tensor(array)
        assert np.array_equal(alone.numpy(), np.asarray(array))
        for tensor in (made[name], opened[name], store.open(name)):
            assert (tensor.name, tensor.dtype, tensor.shape) == (name, alone.dtype, alone.shape)
            assert tensor.numpy().tobytes() == alone.numpy().tobytes()
            assert tensor.shares_storage(made[name])
        if isinstance(array, np.ndarray):
            assert alone.numpy().dtype == array.dtype.newbyteorder("=")


def test_nothing_is_no_error(store):
    assert store.put_many({}) == store.open_many([]) == {}


def test_they_fill_several_slabs_and_each_has_a_lock_and_a_life_of_its_own(store):
    made = store.put_many({str(i): np.full(3, i) for i in range(10_000)})
    opened = store.open_many(made)
    assert [tensor.tolist() for tensor in opened.values()] == [[i] * 3 for i in range(10_000)]
    made["7"].add_(1)
    assert [opened[name].version for name in "678"] == [0, 1, 0]
    store.delete("7")
    assert [opened[name].stale for name in "678"] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "value", "error", "text"),
    [
        ("taken", [1], tensord.AlreadyExists, 'put_many: "taken": the name is taken'),
        ("a:b", [1], tensord.InvalidArgument, "contains ':'"),
        (3, [1], TypeError, "each name"),
        ("text", np.array(["a"]), tensord.Error, "put_many: 'text'"),
        ("masked", np.ma.array([1], mask=[1]), tensord.InvalidArgument, "'masked'.*mask"),
        ("huge", np.broadcast_to(np.uint8(1), 2**32), tensord.OutOfMemory, "4.0 GiB"),
    ],
)
def test_one_that_is_refused_leaves_no_name_and_no_memory(store, name, value, error, text):
    store.put("taken", [7])
    used = store.status().used_bytes
    with pytest.raises(error, match=text):
        store.put_many({"first": np.ones(100_000), "second": np.ones(9000), name: value})
    assert [entry.name for entry in store.list()] == ["taken"]
    assert store.open("taken").tolist() == [7]
    eventually(lambda: store.status().used_bytes == used)


def test_overwrite_replaces_tensors_only(store):
    old = store.put_many({"a": [1], "b": [1]})
    store.publish("model", {"w": [1]})
    with pytest.raises(tensord.AlreadyExists, match=r'"model".*a bundle'):
        store.put_many({"a": [2], "model": [2]}, overwrite=True)
    assert not old["a"].stale
    store.put_many({"a": old["b"], "b": old["a"].add_(1), "c": [3]}, overwrite=True)
    assert [tensor.item() for tensor in store.open_many(["a", "b", "c"]).values()] == [1, 2, 3]
    for tensor in old.values():
        with pytest.raises(tensord.Conflict):
            tensor.add_(1)


def test_what_open_many_takes_and_refuses(store):
    store.put("x", [1])
    store.publish("model", {"w": np.ones(2)})
    opened = store.open_many(iter(["model:w", "x", "x"]), readonly=True)
    assert {name: tensor.readonly for name, tensor in opened.items()} == {
        "model:w": True,
        "x": True,
    }
    for names, error, text in [
        (["x", "y"], tensord.NotFound, 'open_many: "y"'),
        (["model:v"], tensord.NotFound, '"model:v"'),
        (["x", "model"], tensord.InvalidArgument, '"model": it is a bundle'),
        ("x", TypeError, "a list of names"),
        ([None], TypeError, "each name"),
        (["x"] * 100_001, tensord.InvalidArgument, "the limit for one call is 100000"),
    ]:
        with pytest.raises(error, match=text):
            store.open_many(names)
    with pytest.raises(TypeError, match="a dict"):
        store.put_many([("y", [1])])


def test_open_many_waits_for_all(store):
    store.put("b", [2])
    with pytest.raises(tensord.Timeout, match='"a"'):
        store.open_many(["a", "b"], timeout=0.01)
    later = threading.Timer(0.05, lambda: [store.put(name, [1]) for name in "ca"])
    later.start()
    assert [*store.open_many(["a", "b", "c"], timeout=PATIENCE)] == ["a", "b", "c"]
    later.join()


@pytest.mark.parametrize("size", [10, 1000, 70_000])
def test_open_many_never_sees_part_of_a_put_many(store, size):
    names = [str(i) for i in range(min(500, 1_500_000 // size))]

    def put_all(value):
        store.put_many(dict.fromkeys(names, np.full(size, value, "f")), overwrite=True)

    def keep_putting():
        for value in range(1, 41):
            put_all(value)
            store.status()  # Frees the old ones at once.
        os._exit(0)

    put_all(0)
    writer = fork.Process(target=keep_putting)
    writer.start()
    seen = {0}
    while seen != {40}:
        assert writer.exitcode in (None, 0)
        seen = {float(tensor.numpy()[-1]) for tensor in store.open_many(names).values()}
        assert len(seen) == 1
    finish(writer)

"""What other libraries are lent: never a torn tensor, and what is read-only as copy-on-write."""

import builtins
import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import tensord
import torch
from support import DTYPES, finish, fork, tear

WAYS_OUT = {
    "numpy": lambda t: t.numpy(),
    "torch": lambda t: t.torch(),
    "buffer": memoryview,
    "asarray": np.asarray,
    "array": np.array,
    "dlpack": np.from_dlpack,
    "dlpack to torch": torch.from_dlpack,
    "dlpack copy": lambda t: torch.from_dlpack(t.__dlpack__(copy=True)),
}


@pytest.mark.parametrize("readonly", [False, True])
def test_a_torn_tensor_is_lent_only_inside_a_guard_that_accepts_it(store, readonly):
    writable = store.put("x", [1.0, 2.0])
    tensor = store.open("x", readonly=readonly)[1:]
    earlier = [way(tensor) for way in WAYS_OUT.values()]
    tear(writable)
    for way in WAYS_OUT.values():
        with pytest.raises(tensord.Torn, match="is torn"):
            way(tensor)
        with tensor.read(allow_torn=True) as held, ThreadPoolExecutor() as pool:
            assert way(tensor).tolist() == pool.submit(way, held).result().tolist() == [2]
            assert isinstance(pool.submit(way, tensor).exception(), tensord.Torn)
    with writable.write(repair=True):
        assert all(way(tensor).tolist() == [2] for way in WAYS_OUT.values())
    assert all(view.tolist() == [2] for view in [*earlier, tensor.numpy()])


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_repr_shows_a_torn_tensor(store, dtype):
    tensor = store.tensor([[1, 2], [3, 4]], dtype).t()[1]
    whole = repr(tensor)
    tear(tensor)
    assert repr(tensor) == whole.removesuffix(")") + ", torn=True)"


def test_a_torn_bundle_has_the_remedies_that_its_error_names(store):
    module = torch.nn.Linear(1, 1)
    store.publish("m", {"weight": [[1.0]], "bias": [2.0]})
    writable = store.bundle("m", readonly=False)
    for bundle in (store.bundle("m"), writable):
        tear(writable["bias"])
        for use in (bundle.numpy, bundle.torch, lambda b=bundle: b.load_into(module)):
            with pytest.raises(tensord.Torn, match="m:bias"):
                use()
        assert (bundle.torn, tensord.handle(module.weight)) == (True, None)
        with bundle.read(allow_torn=True):
            assert bundle.torch()["bias"].item() == bundle.numpy()["bias"].item() == 2
        with pytest.raises(ZeroDivisionError), writable.write(repair=True):
            raise ZeroDivisionError
        assert bundle.torn
        writable.clear_torn()
        assert not bundle.torn
    tear(writable)
    with writable.write(repair=True):
        writable.numpy()["bias"][0] = 5
    store.bundle("m").load_into(module)
    assert module.bias.item() == 5


def flags_of(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(start + 24).value


def test_dlpack_says_what_is_read_only_and_what_is_a_copy(store):
    writable, readonly = store.put("x", [1, 2]), store.open("x", readonly=True)
    assert [
        flags_of(tensor.__dlpack__(max_version=(1, 0), copy=copy))
        for tensor in (writable, readonly)
        for copy in (None, False, True)
    ] == [0, 0, 2, 1, 1, 2]
    assert not np.from_dlpack(readonly).flags.writeable
    np.from_dlpack(readonly, copy=True)[0] = 5
    torch.from_dlpack(readonly.__dlpack__())[0] = 5  # This capsule has no flags.
    assert writable.tolist() == [1, 2]
    with pytest.raises(BufferError, match="device"):
        writable.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dlpack_copy_is_private_memory(scratch, dtype):
    table = scratch.tensor(np.arange(12).reshape(3, 4), dtype)
    for tensor in (table.t()[1:, ::2], table[1, 1], table[3:], table[0].expand(2, 4)):
        copied = torch.from_dlpack(tensor.__dlpack__(max_version=(1, 0), copy=True))
        assert (copied.dtype, copied.shape) == (tensor.dtype, tensor.shape)
        assert (copied.tolist(), tensord.handle(copied)) == (tensor.tolist(), None)


def test_each_torch_call_is_copy_on_write_on_its_own(store):
    weight = torch.zeros(4)
    store.publish("m", {"a": weight, "tied": weight, "b": torch.zeros(4)})
    bundle = store.bundle("m")
    edited, other, member = bundle.torch(), bundle.torch(), bundle["a"].torch()
    edited["a"] += 1
    member += 2
    store.open("m:b").fill_(3)
    assert [view[0] for view in edited.values()] == [1, 1, 3]
    assert [view[0] for view in (*other.values(), member, bundle["a"].torch())] == [0, 0, 3, 2, 0]


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.mark.parametrize("has_pagemap", [True, False])
def test_an_edited_view_travels_with_its_edits(store, monkeypatch, has_pagemap):
    def refuse(*_, **__):
        raise PermissionError

    store.publish("m", {"before": [1], "x": torch.zeros(2**20), "after": [1]})
    view = store.bundle("m").torch()["x"]
    assert view.sum() == 0
    if not has_pagemap:
        monkeypatch.setattr(builtins, "open", refuse)
    assert len(ForkingPickler.dumps(view)) < 1000
    view[[0, 5000, -1]] = torch.tensor([1.0, 2, 3])
    whole, part, by_numpy = sent([view, view[5000:], torch.from_numpy(view.numpy()[5000:5002])])
    assert torch.equal(whole, view)
    assert torch.equal(sent(whole), view)
    assert by_numpy.tolist() == [2, 0]
    whole[5001] = 4
    assert (part[1], view[5001], store.open("m:x")[5001].item()) == (4, 0, 0)
    assert not has_pagemap or len(ForkingPickler.dumps(view)) < 2**18


def test_an_edited_view_is_not_the_stores_tensor(store):
    store.create("x", 4)
    view = store.open("x", readonly=True).torch()
    view[2] = 1
    assert tensord.handle(view) is tensord.handle(view.numpy()) is None
    assert store.as_tensor(view).tolist() == [0, 0, 1, 0]
    assert store.as_tensor(view[:2]).shares_storage(store.open("x"))


@pytest.mark.parametrize(
    "share",
    [
        tensord.share_memory_,
        lambda m: tensord.share_memory_(m, "new"),
        torch.nn.Module.share_memory,
    ],
)
def test_sharing_a_copy_on_write_model_shares_it_with_its_edits(store, share):
    model = torch.nn.Linear(1, 1)
    store.publish("m", {"weight": [[1.0]], "bias": [1.0]})
    store.bundle("m").load_into(model)
    model.weight.data += 1
    assert not model.weight.is_shared()
    with pytest.raises(tensord.AlreadyExists):
        tensord.share_memory_(model, "m")
    share(model)
    worker = fork.Process(target=lambda: [p.data.add_(10) for p in model.parameters()])
    worker.start()
    finish(worker)
    assert [(p.item(), p.is_shared()) for p in model.parameters()] == [(12, True), (11, True)]
    assert store.open("m:weight").item() == 1

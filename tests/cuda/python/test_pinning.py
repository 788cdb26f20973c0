"""pin_memory() as other libraries see it."""

import ctypes
import pickle

import numpy as np
import pytest
from libraries import Driver

INVALID_VALUE = 1


@pytest.fixture
def is_pinned(gpus):
    def is_pinned(array):
        flags, address = ctypes.c_uint(), ctypes.c_void_p(array.ctypes.data)
        return not driver.call(
            "cuMemHostGetFlags", ctypes.byref(flags), address, also_good=INVALID_VALUE
        )

    with Driver() as driver:
        yield is_pinned


def test_views_are_pinned_in_place(store, is_pinned):
    store.publish("m", {"w": np.arange(5)})
    tensor, bundle = store.create(None, 5), store.bundle("m", readonly=False)
    views = [tensor.numpy(), bundle["w"].numpy()]
    assert not any(map(is_pinned, views))
    assert tensor.pin_memory() is tensor.pin_memory() is tensor
    assert bundle.pin_memory() is bundle
    del tensor, bundle
    assert all(map(is_pinned, views))


def test_what_pickle_has_loaded_can_be_pinned(store, is_pinned):
    copy = pickle.loads(pickle.dumps(store.create(None, 5))).clone()
    assert is_pinned(copy.pin_memory().numpy())


@pytest.mark.parametrize("size", [3, 1 << 18])
def test_messages_arrive_pinned(store, is_pinned, size):
    channel = store.channel(None, size, "int32", slots=12)
    assert channel.pin_memory() is channel.pin_memory() is channel
    for i in range(12):
        with channel.send() as slot:
            slot.numpy()[:] = i
    channel.close_send()
    for i, message in enumerate(channel):
        values = message.pin_memory().numpy()
        assert (values == i).all()
        assert is_pinned(values) or i >= 4  # A slow GPU may still have every buffer.


def test_torch_copies_without_blocking(store, torch_on_gpu):
    tensor = store.put(None, np.arange(1 << 20)).pin_memory()
    assert tensor.torch().is_pinned()
    assert tensor.torch().cuda(non_blocking=True).sum().item() == tensor.numpy().sum()

    channel, copies = store.channel(None, 1 << 20, "int32", slots=1).pin_memory(), []
    torch_on_gpu.cuda._sleep(1 << 28)  # The copies are still queued when their slot is reused.
    for i in range(10):
        with channel.send() as slot:
            slot.fill_(i)
        with channel.receive() as message:
            assert message.torch().is_pinned() or i >= 4
            copies.append(message.torch().cuda(non_blocking=True))
    assert [copy.unique().item() for copy in copies] == [*range(10)]


def test_the_torch_data_loader_pins_tensors(store, torch_on_gpu):
    rows = [store.put(None, [i]) for i in range(3)]
    loader = torch_on_gpu.utils.data.DataLoader(rows, batch_size=None, pin_memory=True)
    assert [(row.item(), row.torch().is_pinned()) for row in loader] == [
        (i, True) for i in range(3)
    ]

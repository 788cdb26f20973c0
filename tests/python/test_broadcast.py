"""What Python adds to broadcasts. tests/client/broadcast_test.cc has the protocol."""

import copy
import gc
import multiprocessing
import pickle

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, finish, fork

SIZES = [10, 100_000]  # A view of the first is a copy, and of the second the slot.


def send(frames, value):
    with frames.send(timeout=PATIENCE) as slot:
        slot.numpy()[:] = value


def add_up(frames, barrier, results):
    with frames.subscribe() as mine:
        barrier.wait()
        results.put([(item.sequence, item.missed, int(item.numpy()[-1])) for item in mine])


def test_every_process_sees_every_frame(scratch):
    frames = scratch.channel(None, 100_000, "int32", slots=3, broadcast=True)
    barrier, results = fork.Barrier(4), fork.Queue()
    readers = [fork.Process(target=add_up, args=(frames, barrier, results)) for _ in range(3)]
    for reader in readers:
        reader.start()
    barrier.wait()
    for i in range(200):
        send(frames, i)
    frames.close_send()
    for _ in readers:
        assert results.get(timeout=PATIENCE) == [(i, 0, i) for i in range(200)]
    for reader in readers:
        finish(reader)


@pytest.mark.parametrize("size", SIZES)
def test_arrays_are_read_only_and_torch_tensors_are_copy_on_write(scratch, size):
    frames = scratch.channel(None, size, "int32", slots=1, broadcast=True)
    first, second = frames.subscribe(), frames.subscribe()
    for value in (1, 2):
        send(frames, value)
        with first.receive() as item, second.receive() as other:
            assert not item.numpy().flags.writeable
            assert not item.tensor.numpy().flags.writeable
            with pytest.raises(tensord.PermissionDenied, match="other subscribers"):
                item.add_(1)
            assert item.torch().add_(10)[-1] == value + 10
            assert item.torch()[-1] == item.numpy()[-1] == other.torch()[-1] == value


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("keep", [lambda item: item, tensord.Message.numpy, tensord.Message.torch])
def test_what_is_kept_keeps_its_values(scratch, size, keep):
    frames = scratch.channel(None, size, "int32", slots=2, broadcast=True)
    with frames.subscribe() as mine:
        loop, kept = iter(mine), []
        for i in range(8):
            send(frames, i)
            kept.append(keep(next(loop)))
        del loop
    kept = [each.torch() if isinstance(each, tensord.Message) else each for each in kept]
    assert [np.unique(each).tolist() for each in kept] == [[i] for i in range(8)]


@pytest.mark.parametrize("size", SIZES)
def test_a_state_can_be_broadcast(scratch, size):
    news = scratch.channel(None, capacity="2MiB", broadcast=True)
    first, second = news.subscribe(), news.subscribe()
    news.put({"a": np.ones(size), "t": torch.ones(size), "text": "x"})
    with first.receive() as item:
        state = item.state()
        assert not state["a"].flags.writeable
        state["t"].zero_()
    state = second.get()
    state["a"] += 1
    assert (state["a"].sum(), state["t"].sum(), state["text"]) == (2 * size, size, "x")


@pytest.mark.parametrize("size", SIZES)
def test_an_edited_view_goes_to_another_process_with_its_edits(scratch, size):
    frames = scratch.channel(None, size, "int32", broadcast=True)
    mine, (reader, writer) = frames.subscribe(), multiprocessing.Pipe()
    send(frames, 1)
    with mine.receive() as item:
        view = item.torch()
        view[3] = 7
        writer.send(view)
    assert torch.equal(reader.recv(), view)


def test_a_subscription_ends_with_its_last_reference_though_a_message_stays(scratch):
    frames = scratch.channel(None, 2, slots=2, broadcast=True)
    mine = frames.subscribe()
    send(frames, 1)
    item = mine.receive()
    for refused in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match="pass its channel"):
            refused(mine)
    gc.disable()
    try:
        del mine
        assert frames.status().subscribers == 0
    finally:
        gc.enable()
    for i in range(5):
        send(frames, i)
    assert item.numpy()[0] == 1


def test_ctrl_c_in_a_loop_gives_the_frame_back_to_that_subscription(scratch):
    frames = scratch.channel(None, 2, broadcast=True)
    mine = frames.subscribe()
    send(frames, 1)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for _ in mine:
            raise KeyboardInterrupt
    assert mine.receive(0).deliveries == 2


def test_it_is_opened_by_name_or_by_reference_as_what_it_is(store):
    frames = store.channel("frames", 2, broadcast=True, overflow="drop_oldest")
    for opened in (store.channel("frames"), pickle.loads(pickle.dumps(frames))):
        assert (opened.broadcast, opened.capacity, opened.stale) == (True, None, False)
        with pytest.raises(tensord.InvalidArgument, match="subscribe"):
            next(iter(opened))
    assert [entry.kind for entry in store.list()] == ["channel"]
    store.delete("frames")
    assert frames.stale

import multiprocessing
import pickle
import signal
import threading

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, Holder, finish


def produce(channel, count):
    for i in range(count):
        with channel.send() as slot:
            slot.fill_(i)
    channel.close_send()


@pytest.mark.parametrize("how", ["fork", "spawn", "thread"])
def test_iteration_ends_when_the_sender_closes(store, how):
    channel = store.channel(None, 3, "int64", slots=2)
    kind = threading.Thread if how == "thread" else multiprocessing.get_context(how).Process
    sender = kind(target=produce, args=(channel, 500))
    sender.start()
    assert [(item.sequence, item.numpy()[2]) for item in channel] == [(i, i) for i in range(500)]
    sender.join(PATIENCE)
    assert list(channel) == []
    for wait in (channel.send, channel.receive):
        with pytest.raises(tensord.Closed):
            wait()


def test_a_messages_views_are_all_the_same_memory(store):
    channel = store.channel("c", shape=(2, 2), dtype=torch.uint8, slots=1)
    with channel.send() as slot:
        slot.copy_(np.eye(2, dtype=np.uint8))
        slot[0, 1] = 7
        slot.numpy().shape = 4  # Only that array's.
    assert slot.sequence == 0
    with store.channel("c").receive() as item:
        assert (item.shape, item.dtype, item.rows, item.redelivered) == (
            (2, 2),
            "uint8",
            None,
            False,
        )
        address = item.data_ptr()
        for view in (item.numpy(), np.asarray(item), item.torch().numpy(), np.from_dlpack(item)):
            assert (view.tolist(), view.ctypes.data) == ([[1, 7], [0, 1]], address)
        assert item[0].tolist() == [1, 7]
    for late in (item.numpy, slot.numpy, slot.commit, item.__enter__, lambda: item.shape):
        with pytest.raises(tensord.InvalidArgument, match="committed or released"):
            late()
    assert not hasattr(item, "nonsense")


def test_fields_and_rows(store):
    fields = {"images": ((4, 2), "float32"), "labels": (4, "int64")}
    channel = store.channel("c", fields=fields)
    with channel.send(rows=3) as slot:
        slot["images"].fill_(1)
        slot["labels"] = [5, 6, 7]
        with pytest.raises(KeyError, match="no field"):
            slot["label"]
        with pytest.raises(ValueError, match="pick one of"):
            slot.numpy()
    with store.channel("c", fields=dict(reversed(fields.items()))).receive() as item:
        assert (item.rows, item["images"].shape, item["labels"].tolist()) == (3, (3, 2), [5, 6, 7])
    assert channel.fields == {"images": ((4, 2), "float32"), "labels": ((4,), "int64")}
    single = store.channel(None, 4, slots=1)
    for rows in (None, 1, None):
        with single.send(rows=rows) as slot, pytest.raises(ValueError, match="of shape"):
            slot.copy_(np.ones(2, np.float32))
        assert len(single.receive().numpy()) == (rows or 4)


@pytest.mark.parametrize("wrong", [np.ones(3), np.ones(1, np.int16), torch.ones(3), [0.5] * 3, 1])
def test_a_wrong_shape_or_dtype_sends_nothing(store, wrong):
    channel = store.channel("c", 3, "int16", slots=1)
    with pytest.raises(tensord.InvalidArgument, match="the slot is int16"), channel.send() as slot:
        slot.copy_(wrong)
    assert channel.status() == tensord.ChannelStatus(0, 0, 0, 0, 0, False)


def test_opening(store):
    channel = store.channel("c", 3, slots=2, overflow="drop_oldest")
    for same in (store.channel("c", 3), store.channel("c"), pickle.loads(pickle.dumps(channel))):
        assert (same.name, same.slots, same.overflow) == ("c", 2, "drop_oldest")
    assert store.list() == [tensord.Entry("c", "channel", 24, None, None)]
    assert store.status().channel_count == 1
    with pytest.raises(tensord.AlreadyExists, match="not a channel of 8 slots"):
        store.channel("c", 3, slots=8)
    with pytest.raises(tensord.Timeout):
        store.channel("d", timeout=0.01)
    for wrong in ({"slots": 2}, {"shape": 1, "fields": {}}, {"shape": 1, "overflow": "drop"}):
        with pytest.raises(tensord.InvalidArgument):
            store.channel("d", **wrong)


def test_dropping_timeouts_and_leaving_a_loop(store):
    channel = store.channel("c", (), "int8", slots=2, overflow="drop_oldest")
    with pytest.raises(TimeoutError, match='a message from the channel "c"'):
        channel.receive(timeout=0)
    channel.send().fill_(9)  # It is dropped without a commit.
    produce(channel, 5)
    for item in channel:
        assert (item.item(), item.sequence, channel.dropped) == (3, 3, 3)
        break
    assert channel.status() == tensord.ChannelStatus(1, 0, 0, 5, 3, True, senders=1)


def test_a_message_is_relayed_and_redelivered(store):
    first, second = store.channel("a", 2), store.channel("b", 2)
    produce(first, 2)
    with Holder(first.receive):
        pass
    assert first.status().pending == 2
    with first.receive() as item, second.send() as slot:
        assert (item.sequence, item.redelivered) == (0, True)
        slot.copy_(item).add_(1)
    assert second.receive().tolist() == [1, 1]


def test_a_wait_answers_signals(store):
    def wait():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for blocked in (channel.receive, lambda: (channel.send(), channel.send())):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(KeyboardInterrupt):
                blocked()

    channel = store.channel("c", 1, slots=1)
    process = multiprocessing.get_context("fork").Process(target=wait)
    process.start()
    finish(process)


def test_operators_reach_the_field(store):
    channel = store.channel(None, 2)
    with channel.send() as slot:
        slot.copy_([1, 2])
        slot += np.ones(2, np.float32)
        weight = torch.ones(2, requires_grad=True)
        loss = (weight * slot.torch()).sum()
        slot.copy_(slot * np.float32([1, 2]))
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
    with channel.receive() as item:
        item[""] -= 1
        item[0] = 0
        assert ((item == [0, 5]).tolist(), (item > 1).tolist()) == ([True, True], [False, True])
        assert [slot, item].index(item) == 1

"""What a message's views show once its slot has moved on, and what a slot starts with."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import tensord
from support import PATIENCE, Holder, finish

# In elements of int64: a field that is copied, one that is mapped, and one on huge pages.
sizes = pytest.mark.parametrize("size", [3, 10_001, 300_001])
fork = multiprocessing.get_context("fork")

VIEWS = {
    "numpy": lambda item: item.numpy(),
    "torch": lambda item: item.torch(),
    "tensor": lambda item: item.tensor,
    "slice": lambda item: item[1:],
    "dlpack": np.from_dlpack,
    "memoryview": lambda item: memoryview(item.tensor),
    "message": lambda item: item,
}


def value_of(view):
    (value,) = np.unique(np.asarray(view))
    return value


def send(channel, value):
    with channel.send(PATIENCE) as slot:
        slot.fill_(value)


def produce(channel, count):
    for i in range(count):
        send(channel, i)
    channel.close_send()


@sizes
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("view", VIEWS)
def test_a_receiver_can_keep_everything(store, size, slots, view):
    channel = store.channel(None, size, "int64", slots=slots)
    sender = fork.Process(target=produce, args=(channel, 10))
    sender.start()
    kept = [VIEWS[view](item) for item in channel]
    finish(sender)
    assert [value_of(one) for one in kept] == list(range(10))


@sizes
def test_a_peek_is_readable_and_consumed(store, size):
    channel = store.channel(None, size, "int64")
    produce(channel, 3)
    first = next(iter(channel))
    with pytest.raises(tensord.InvalidArgument, match="consumed already"):
        first.requeue()
    assert [value_of(item) for item in [first, *channel]] == [0, 1, 2]


@sizes
@pytest.mark.parametrize("overflow", ["block", "drop_oldest"])
def test_a_senders_view_keeps_its_values_and_changes_no_message(store, size, overflow):
    channel = store.channel(None, size, "int64", slots=2, overflow=overflow)
    kept = []
    for i in range(6):
        with channel.send(0) as slot:
            kept.append(slot.numpy())
            kept[-1][:] = i
        kept[-1][0] = -1
        if overflow == "block" or i == 5:
            with channel.receive(0) as item:
                assert value_of(item) == item.sequence
                item.fill_(99)
    assert [(view[0], value_of(view[1:])) for view in kept] == [(-1, i) for i in range(6)]
    assert channel.dropped == (4 if overflow == "drop_oldest" else 0)


@sizes
def test_an_abandoned_slots_view_changes_no_message(store, size):
    channel = store.channel(None, size, "int64", slots=1)
    slot = channel.send()
    kept = slot.numpy()
    slot.abandon()
    send(channel, 1)
    kept[:] = 2
    assert value_of(channel.receive(0)) == 1


@sizes
def test_a_view_of_a_process_that_is_busy_elsewhere_holds_up_no_sender(store, size):
    channel = store.channel(None, size, "int64", slots=1)
    send(channel, 7)
    with channel.receive() as item:
        kept = item.numpy()
    sender = fork.Process(target=lambda: (taken.wait(), send(channel, 8), send(channel, 9)))
    taken = fork.Event()
    sender.start()  # The fork itself detaches `kept`, so the second view is the one that pins.
    taken.set()
    with channel.receive(PATIENCE) as item:
        second = item.numpy()
    finish(sender)
    assert [value_of(view) for view in (kept, second, channel.receive(0))] == [7, 8, 9]


def test_a_dead_process_pins_nothing(store):
    channel = store.channel(None, 10_001, "int64", slots=1)
    send(channel, 1)

    def keep_and_stop():
        with channel.receive() as item:
            kept = item.numpy()
        os.kill(os.getpid(), signal.SIGSTOP)
        return kept

    keeper = fork.Process(target=keep_and_stop)
    keeper.start()
    os.waitpid(keeper.pid, os.WUNTRACED)
    keeper.kill()
    keeper.join()
    send(channel, 2)
    assert value_of(channel.receive(0)) == 2


@sizes
def test_a_forked_child_keeps_the_view_that_it_was_given(store, size):
    channel = store.channel(None, size, "int64", slots=1)
    replaced = fork.Event()

    def check(view):
        assert replaced.wait(PATIENCE)
        assert value_of(view) == 1

    send(channel, 1)
    with channel.receive() as item:
        child = fork.Process(target=check, args=(item.numpy(),))
        child.start()
    send(channel, 2)
    replaced.set()
    finish(child)


def test_a_plain_loop_over_large_messages_copies_nothing(store):
    def private_pages(view):
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(view.ctypes.data // 4096 * 8)
            words = np.frombuffer(pages.read(view.nbytes // 4096 * 8), np.uint64)
        assert (words >> 63).all()  # Present,
        return int((words >> 61 & 1 == 0).sum())  # and not the file's.

    channel = store.channel(None, 100_001, "int64", slots=4)
    for i in range(3):
        with channel.send() as slot:
            filled = slot.numpy()
            filled[:] = i
        assert (value_of(filled), private_pages(filled)) == (i, 0)
    channel.close_send()
    views = []
    for item in channel:
        views = [item.numpy(), *views[:1]]
        assert [value_of(view) for view in views] == [item.sequence, item.sequence - 1][
            : len(views)
        ]
        assert [private_pages(view) for view in views] == [0] * len(views)
    views[0][:] = 5
    assert private_pages(views[0]) > 0


@sizes
@pytest.mark.parametrize(
    "edit", [lambda m: m.mul_(2), lambda m: m.numpy().fill(0), lambda m: m.torch().neg_()]
)
def test_a_redelivered_message_is_the_one_that_was_sent(store, size, edit):
    def take_and_edit():
        item = channel.receive()
        edit(item)
        assert value_of(item) != 3
        return item

    channel = store.channel(None, size, "int64", slots=1)
    send(channel, 3)
    with Holder(take_and_edit):
        pass
    take_and_edit().requeue()
    with channel.receive(PATIENCE) as item:
        assert (item.redelivered, item.torn, value_of(item)) == (True, False, 3)
        edit(item)
    send(channel, 4)
    assert value_of(channel.receive(0)) == 4


@sizes
@pytest.mark.parametrize("ending", ["commit", "abandon", "death"])
def test_a_field_that_nobody_fills_is_zeros(store, size, ending):
    def fill():
        slot = channel.send()
        slot["y"].fill_(5)
        return slot

    channel = store.channel(None, fields={"x": (2, "int64"), "y": (size, "int64")}, slots=1)
    for _ in range(2):
        if ending == "death":
            with Holder(fill):
                pass
        else:
            getattr(fill(), ending)()
        if ending == "commit":
            assert value_of(channel.receive(0)["y"]) == 5
        with channel.send(PATIENCE) as slot:
            slot["x"] = [1, 1]
            with pytest.raises(tensord.InvalidArgument, match="of shape"):
                slot["y"] = [1]
        with channel.receive(0) as item:
            assert (value_of(item["x"]), value_of(item["y"])) == (1, 0)


def test_more_kept_views_than_a_segment_has_read_locks(store):
    channel = store.channel(None, 8_193, "int64", slots=1_100)
    produce(channel, 1_100)
    assert [item.numpy()[-1] for item in list(channel)] == list(range(1_100))


@pytest.mark.parametrize("seed", range(4))
def test_threads_that_keep_views_at_random_never_see_them_change(store, seed):
    fields = {"small": (5, "int64"), "large": (10_001, "int64")}
    channel = store.channel(None, fields=fields, slots=seed + 1)
    seen, wrong = [], []

    def keep_some(kept, view, value, choices):
        if choices.random() < 0.3:
            kept.append((view, value))
        if kept and choices.random() < 0.25:
            view, value = kept.pop(choices.randrange(len(kept)))
            wrong.extend([value] * bool((np.asarray(view) != value).any()))

    def sender(first):
        kept, choices = [], random.Random(seed + first)
        for value in range(first, first + 100):
            with channel.send(PATIENCE) as slot:
                views = [slot[key].torch().fill_(value) for key in fields]
            keep_some(kept, choices.choice(views), value, choices)

    def receiver(number):
        kept, choices = [], random.Random(seed - number)
        for item in channel:
            seen.append(value := item["small"][0].item())
            view = item[choices.choice(list(fields))]
            if choices.random() < 0.3:
                view.add_(1000)
                value += 1000
            keep_some(kept, view, value, choices)

    senders = [threading.Thread(target=sender, args=(first,)) for first in (0, 100)]
    receivers = [threading.Thread(target=receiver, args=(number,)) for number in (1, 2)]
    for thread in senders + receivers:
        thread.start()
    for thread in senders:
        thread.join(PATIENCE)
    channel.close_send()
    for thread in receivers:
        thread.join(PATIENCE)
    assert (sorted(seen), wrong) == (list(range(200)), [])


@sizes
def test_another_process_gets_a_read_only_copy_of_a_received_view(store, size):
    channel = store.channel(None, size, "int64", slots=1)
    with channel.send() as slot:
        slot.fill_(1)
        for view in (slot.tensor, slot.torch()):
            with pytest.raises(tensord.InvalidArgument, match="sender's view"):
                ForkingPickler.dumps(view)
    with channel.receive() as item:
        pickles = [ForkingPickler.dumps(view) for view in (item[1:], item.torch()[1:])]
        moved = tensord.share_memory_(item.torch(), store=store)
    send(channel, 2)
    ours, theirs = map(pickle.loads, pickles)
    assert (ours.readonly, value_of(ours), value_of(theirs)) == (True, 1, 1)
    assert (tensord.handle(moved).is_shared(), value_of(moved)) == (True, 1)

"""Tensors cross processes by reference, and their memory lives exactly as long as it should."""

import os
import pickle
import re
import signal
import time

import numpy as np
import pytest
import tensord
import torch
import torch.multiprocessing as multiprocessing
from support import PATIENCE, eventually, finish, fork, run_python

start_methods = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def increment(tensor):
    with torch.no_grad():
        return tensor.add_(1)


def increment_all(store, inbox, outbox):
    for tensor in iter(inbox.get, None):
        increment(tensor)
    outbox.put([store.create(None, 2**18, fill=5), store.create(None, 3, fill=6).torch()])


@start_methods
def test_queues_carry_references_that_survive_their_sender(store, method):
    context = multiprocessing.get_context(method)
    inbox, outbox = context.Queue(), context.SimpleQueue()
    worker = context.Process(target=increment_all, args=(store, inbox, outbox))
    worker.start()
    tensor = store.create(None, 5)
    view = tensor.torch()
    parameter = tensord.share_memory_(torch.nn.Parameter(torch.zeros(1)))
    by_numpy, by_dlpack = torch.from_numpy(tensor.numpy()[2:3]), torch.from_dlpack(tensor[3:4])
    for item in (tensor[:1], view[1:2], by_numpy, by_dlpack, parameter, None):
        inbox.put(item)
    finish(worker)
    assert (tensor.tolist(), parameter.item()) == ([1, 1, 1, 1, 0], 1)
    assert view.data_ptr() == tensor.data_ptr()
    large, small = outbox.get()
    assert (large[-1].item(), small.tolist(), small.is_shared()) == (5, [6, 6, 6], True)


@start_methods
def test_pools_pass_and_return_references(store, method):
    tensor = store.create("x", 4)
    with multiprocessing.get_context(method).Pool(1) as pool:
        returned = pool.map(increment, [*tensor[:2], *tensor.torch()[2:]])
    assert tensor.tolist() == [1, 1, 1, 1]
    assert all(tensord.handle(each).shares_storage(tensor) for each in returned)


def proportional_kib(pid, address):
    with open(f"/proc/{pid}/smaps") as smaps:
        mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^Pss: +(\d+)", smaps.read())
    (kib,) = (kib for start, end, kib in mappings if int(start, 16) <= address < int(end, 16))
    return int(kib)


class Probe(torch.utils.data.Dataset):
    """Item i reads all the data, and tells its worker's share of the memory, and the parent's."""

    def __init__(self, data, barrier):
        self.data, self.barrier = data, barrier
        self.parent = (os.getpid(), data.data_ptr())

    def __len__(self):
        return 4

    def __getitem__(self, i):
        assert self.data.numpy().min() == 1
        self.barrier.wait(PATIENCE)
        own = proportional_kib("self", self.data.data_ptr())
        share = own + (proportional_kib(*self.parent) if i == 0 else 0)
        self.barrier.wait(PATIENCE)
        return share, self.data[i]


@start_methods
def test_data_loader_workers_share_one_copy(store, method):
    context = multiprocessing.get_context(method)
    data = store.create(None, (4, 64 * 2**20), "uint8", fill=1).torch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.utils.data.DataLoader, "check_worker_number_rationality", lambda _: None
        )
        loader = torch.utils.data.DataLoader(
            Probe(data, context.Barrier(4)),
            batch_size=None,
            num_workers=4,
            multiprocessing_context=context,
        )
        shares, rows = zip(*loader, strict=True)
    assert sum(shares) / 1024 == pytest.approx(256, rel=0.02)
    assert [row.data_ptr() for row in rows] == [row.data_ptr() for row in data]


def test_a_reference_keeps_the_view_and_its_access_but_not_the_name(store):
    store.put("x", np.arange(6).reshape(2, 3))
    pickled = pickle.dumps(store.open("x", readonly=True).t()[1:].reference())
    store.put("x", [0], overwrite=True)
    loaded = pickle.loads(pickled)
    assert (loaded.tolist(), loaded.readonly, len(pickled) < 500) == ([[1, 4], [2, 5]], True, True)
    assert tensord.handle(pickle.loads(pickle.dumps(loaded.numpy()))) is None


def test_a_reference_expires_if_asked_to(store):
    tensord.set_pickle_lifetime(0.2)
    try:
        pickled = pickle.dumps(store.create(None, 2**20).reference())
    finally:
        tensord.set_pickle_lifetime(None)
    eventually(lambda: store.status().used_bytes == 0)
    with pytest.raises(tensord.NotFound, match="expired"):
        pickle.loads(pickled)


def send_and_exit(queue, make):
    sender = fork.Process(target=lambda: queue.put(make()))
    sender.start()
    finish(sender)


def test_only_what_dead_senders_left_makes_room_and_only_if_that_helps():
    with tensord.temporary("64MiB") as store:

        def mebibytes(count, name=None):
            return store.create(name, count * 2**20, "uint8", fill=count)

        queue = fork.SimpleQueue()
        queue.put(mebibytes(10))
        send_and_exit(queue, lambda: mebibytes(11, "named"))
        send_and_exit(queue, lambda: mebibytes(12))
        send_and_exit(queue, lambda: mebibytes(13))
        with pytest.raises(tensord.OutOfMemory):
            mebibytes(50)
        assert store.status().used_bytes >> 20 == 46
        mebibytes(20)
        assert [queue.get()[0].item() for _ in range(2)] == [10, 11]
        with pytest.raises(tensord.NotFound, match="outlived its sender"):
            queue.get()
        assert queue.get()[0].item() == 13


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "Pipe"])
def test_memory_returns_when_nobody_can_read_the_queue(store, kind):
    def send(size):
        if kind == "Pipe":
            reader, writer = fork.Pipe(duplex=False)
            writer.send(store.create(None, size, fill=1))
            return reader.recv
        queue = getattr(fork, kind)()
        queue.put(store.create(None, size, fill=1).torch())
        eventually(lambda: not queue.empty())
        return queue.get

    # Only the child can still read the first queue, and nobody the second.
    receive, proceed = send(2**20), fork.Semaphore(0)
    child = fork.Process(target=lambda get: proceed.acquire() and get(), args=[receive])
    child.start()
    del receive
    send(2**22)
    eventually(lambda: store.status().used_bytes >> 20 == 4)
    proceed.release()
    finish(child)
    assert store.status().used_bytes == 0


class Batches(torch.utils.data.Dataset):
    def __init__(self, store, aside):
        self.store, self.aside = store, aside

    def __len__(self):
        return 100

    def __getitem__(self, i):
        if i == 0:
            self.aside.put(self.store.create(None, 2**18, fill=5))
        return self.store.create(None, 2**20).torch()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_that_is_left_early_pins_no_batch(store, method):
    context = multiprocessing.get_context(method)
    aside = context.SimpleQueue()
    for _batch in torch.utils.data.DataLoader(
        Batches(store, aside), batch_size=None, num_workers=1, multiprocessing_context=context
    ):
        eventually(lambda: store.status().used_bytes >> 20 == 13)
        break
    del _batch
    assert store.status().used_bytes >> 20 == 1
    assert aside.get()[0].item() == 5


def test_memory_returns_when_every_holder_is_killed(store):
    queue, received = fork.SimpleQueue(), fork.Semaphore(0)

    def send():
        tensor = store.create(None, 2**20)
        queue.put(tensor.torch())
        time.sleep(PATIENCE)

    def receive():
        _held = queue.get()
        received.release()
        time.sleep(PATIENCE)

    holders = [fork.Process(target=target, daemon=True) for target in (send, receive)]
    for holder in holders:
        holder.start()
    assert received.acquire(timeout=PATIENCE)
    for holder in holders:
        assert store.status().used_bytes > 2**22
        os.kill(holder.pid, signal.SIGKILL)
        holder.join()
    assert store.status().used_bytes == 0


def test_handles_need_no_pytorch(store):
    assert run_python("""
        import multiprocessing, operator, sys, tensord
        tensor = tensord.connect().create(None, ())
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.map(operator.methodcaller("add_", 1), [tensor] * 50)
        print(tensor.item(), "torch" in sys.modules)
    """) == "50.0 False"  # fmt: skip

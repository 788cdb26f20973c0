"""What Python adds to the locks: `with`, the GIL, Ctrl-C and the interpreter's exit."""

import contextlib
import contextvars
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensord
from support import PATIENCE, Holder, eventually, finish, fork, run_python, tear


def test_blocks_nest_and_count_versions(store):
    a, b = store.create("a", 2), store.create("b", 2, fill=1)
    with a.write() as yielded, a.read(), tensord.lock(read=[b], write=[a]):
        yielded.add_(b).numpy()[0] = 5
    a.numpy()[1] += 1
    assert (yielded.shares_storage(a), a.tolist(), a.version, b.version) == (True, [5, 2], 1, 0)
    with a.read(), pytest.raises(tensord.InvalidArgument, match="upgrade"):
        a.zero_()


def test_a_yielded_handle_never_becomes_another_blocks(store):
    a, b = store.create("a", 1), store.create("b", 1)
    with a.write() as kept, b.write() as inner:
        assert (kept.name, inner.name) == ("a", "b")
    with a.write() as held:
        watched = weakref.ref(held)
        del held
    with b.write():
        assert (kept.name, watched()) == ("a", None)


def test_a_finished_block_keeps_no_memory(store):
    before = store.status().used_bytes
    with store.create(None, 2**20).write():
        assert store.status().used_bytes > before
    eventually(lambda: store.status().used_bytes == before)


def test_a_lock_that_is_taken_again_and_again_is_like_a_first_one(store):
    tensor = store.create("x", 1)
    lock = tensor.write()
    for _ in range(3):
        with lock:
            earlier = contextvars.copy_context()
    for _ in range(3):
        with lock, lock, pytest.raises(tensord.Timeout):
            earlier.run(tensor.read(timeout=0).__enter__)
    assert tensor.version == 6
    for error, torn in (KeyError, False), (KeyboardInterrupt, True):
        with tensor.read():
            pass
        with pytest.raises(error), tensor.write():
            raise error
        assert tensor.torn == torn
    with pytest.raises(tensord.Torn):
        tensor.read().__enter__()


def test_a_lock_refuses_wrong_arguments(store):
    tensor = store.create("x", 1)
    for wrong in (
        lambda: tensor.write(1, True),
        lambda: tensor.write(1, timeout=1),
        lambda: tensor.write(allow_torn=True),
        lambda: tensor.read(repair=True),
        lambda: tensor.read("1"),
        lambda: tensord.Tensor.write(None),
        tensord.Tensor.__new__(tensord.Tensor).write,
    ):
        with pytest.raises(TypeError):
            wrong()
    with tensor.write(0, repair=True), tensor.read(allow_torn=True, timeout=0):
        pass


def test_one_lock_object_serves_many_threads(store):
    counter = store.create("counter", (), "int64")
    lock, array = counter.write(), counter.numpy()

    def count(_):
        for _ in range(200):
            with lock:
                before = int(array)
                store.status()  # Lets the other threads run.
                array[...] = before + 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert counter.item() == counter.version == 800


def test_processes_lose_no_update(store):
    counter = store.create("counter", (), "int64")
    workers = [
        fork.Process(target=lambda: [counter.add_(1) for _ in range(100_000)]) for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        finish(worker)
    assert counter.item() == 200_000


def test_a_timeout_names_the_holder(store):
    tensor = store.create("x", 1)
    with Holder(tensor.read) as reader, pytest.raises(TimeoutError, match=f"pid {reader.pid}"):
        tensor.write(timeout=0.01).__enter__()


def test_only_a_repair_that_ends_normally_mends(store):
    tensor = store.create("x", 2)
    tear(tensor)
    assert "torn=True" in repr(tensor)
    for use in (tensor.tolist, tensor.neg_, tensor.wait, tensor.read().__enter__):
        with pytest.raises(tensord.Torn):
            use()
    with tensor.read(allow_torn=True):
        assert tensor.tolist() == [0, 0]
    with contextlib.suppress(KeyError), tensor.write(repair=True):
        tensor.zero_()
        raise KeyError
    tensor.write(repair=True).__enter__()  # Dropped without leaving.
    assert tensor.torn
    with tensor.write(repair=True):
        tensor[0] = 1
    assert not tensor.torn
    tear(tensor)
    tensor[...] = 2
    assert tensor.tolist() == [2, 2]


WAITS = {
    "write": lambda store, held: held.write().__enter__(),
    "read": lambda store, held: held.read().__enter__(),
    "lock": lambda store, held: tensord.lock(read=[held]).__enter__(),
    "op": lambda store, held: held.add_(1),
    "operand": lambda store, held: store.create(None, 2**20).add_(held),
    "item": lambda store, held: held.item(),
    "wait": lambda store, held: held.wait(),
    "open": lambda store, held: store.open("absent", timeout=None),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_every_wait_releases_the_gil_and_answers_ctrl_c(store, wait):
    held = store.create("held", 1)
    handled = []

    def handler(*_):
        handled.append(store.status())  # A handler may use the library, and need not raise.
        if len(handled) == 3:
            raise KeyboardInterrupt

    def interrupt():  # It can run only while the main thread has let go of the GIL.
        for count in range(3):
            threading.Event().wait(0.02)
            signal.raise_signal(signal.SIGINT)
            eventually(lambda count=count: len(handled) > count)

    previous = signal.signal(signal.SIGINT, handler)
    try:
        with Holder(held.write), ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                wait(store, held)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert held.zero_().version == 1


def test_wait_returns_the_new_version(store):
    tensor = store.create("x", 1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tensor.wait, newer_than=0, timeout=PATIENCE)
        tensor.add_(1)
        assert waiting.result() == 1
    with pytest.raises(tensord.Timeout):
        tensor.wait(1, timeout=0)


def test_the_interpreter_exits_cleanly_whatever_its_threads_do(store):
    assert run_python("""
        import sys, threading, time, numpy as np, torch, tensord
        store = tensord.connect()
        views = [store.create(None, 2**20).torch(), np.from_dlpack(store.create(None, 2**20))]
        thread = threading.Thread(target=views.clear)
        thread.start()
        thread.join()
        assert store.status().used_bytes == 0

        kept = [tensord.temporary().create("x", 4).torch(), store.create(None, 4).numpy()]
        large = store.create(None, 2**20)
        def work():
            while True:
                large.add_(1)
        for target in store.create(None, 1).wait, work, lambda: store.open("y", timeout=None):
            threading.Thread(target=target, daemon=True).start()
        class Slow:  # Keeps the exit going while the threads come back for the GIL.
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        sys.slow = Slow()
        large.wait(0)
        print("done")
    """) == "done"  # fmt: skip

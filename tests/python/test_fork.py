"""A fork is ordinary while another thread is in any call, those into other libraries included."""

import ctypes
import fcntl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, finish, fork, run_python


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("tensord/_state.py", "store.publish('m', {'w': [1]})"),
        ("ml_dtypes/__init__.py", "store.create(None, 1, 'bfloat16').numpy()"),
        ("torch/__init__.py", "store.create(None, 1).torch()"),
        ("tensord/_torch.py", "store.create(None, 1).torch()"),
    ],
)
def test_fork_during_an_import_on_first_use(store, module, call):
    assert run_python(f"""
        import os, signal, sys, threading, time, warnings, tensord
        import logging  # Now its lock is taken for a fork before ours.
        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        store, importing = tensord.connect(), threading.Event()

        def linger(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith({module!r}):
                importing.set()
                time.sleep(0.3)

        sys.addaudithook(linger)
        threading.Thread(target=lambda: {call}).start()
        importing.wait()
        if os.fork() == 0:
            signal.alarm({PATIENCE // 2})
            {call}
            os._exit(0)
        print(os.wait()[1])
    """) == "0"  # fmt: skip


def test_no_call_imports_without_holding_back_forks(store, tmp_path):
    """That includes what NumPy and PyTorch put off until we call them."""
    assert run_python(f"""
        import copy, pickle, sys, numpy, torch, tensord
        from tensord import _imports

        module = torch.nn.Linear(2, 2)
        empty = torch.nn.Linear(2, 2, device="meta")
        sparse = torch.eye(2).to_sparse()

        class Spy:
            def find_spec(name, *_):
                if not _imports.lock._is_owned():
                    print(name)

        sys.meta_path.insert(0, Spy)
        store = tensord.connect()
        for dtype in ("float32", "bfloat16"):
            t = store.create(None, (40, 40), dtype).add_(numpy.ones(40)).mul_([2])
            repr(t), t.tolist(), t == t, t.numpy(), torch.from_dlpack(t), tensord.handle(t.torch())
            copy.deepcopy(pickle.loads(pickle.dumps(t)))
        store.publish("m", module)
        store.bundle("m").load_into(empty)
        for suffix in ("safetensors", "npz", "h5", "pt"):
            store.save("m", "{tmp_path}/m." + suffix)
            store.load("m", "{tmp_path}/m." + suffix)
        store.get_or_publish("sparse", lambda: dict(s=sparse)).torch()
        tensord.share_memory_(module, "shared")
        channel = store.channel(None, 2)
        with channel.send() as slot:
            slot.copy_([1, 2])
        with channel.receive() as message:
            message.numpy()
        store.list(), store.status()
    """) == ""  # fmt: skip


def beside(work, step, count):
    """Runs `step` that many times, and `work` over and over on another thread meanwhile."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(repeat)
        try:
            for _ in range(count):
                step()
        finally:
            done.set()
        worker.result()


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "h5", "pt"])
def test_fork_during_saves_and_loads(store, tmp_path, suffix):
    arrays = {str(i): np.full(100, i) for i in range(500)}
    store.publish("parent", arrays)
    store.publish("child", {"w": [1, 2]})

    def round_trip(name):
        store.save(name, tmp_path / f"{name}.{suffix}")
        store.load(name, tmp_path / f"{name}.{suffix}")

    def in_child():
        ctypes.CDLL(None).fflush(None)  # As exit() would.
        round_trip("child")

    def fork_one():
        child = fork.Process(target=in_child, daemon=True)
        child.start()
        finish(child)

    beside(lambda: round_trip("parent"), fork_one, 40)
    np.testing.assert_equal(store.bundle("parent").numpy(), arrays)
    assert store.open("child:w").tolist() == [1, 2]


def test_no_child_keeps_an_hdf5_file_locked(store, tmp_path):
    store.publish("m", {str(i): np.ones(1) for i in range(2000)})
    path = tmp_path / "m.h5"
    forked, spawned = [], []

    def work():
        store.save("m", path)
        store.load("m", path)
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)

    def start_children():
        # This one runs no fork handlers, and keeps every descriptor that is not close-on-exec.
        spawned.append(subprocess.Popen(["sleep", str(PATIENCE)], close_fds=False))
        forked.append(fork.Process(target=time.sleep, args=(PATIENCE,), daemon=True))
        forked[-1].start()
        time.sleep(0.05)

    try:
        beside(work, start_children, 20)
    finally:
        for child in spawned:
            child.kill()
            child.wait()
        for child in forked:
            child.kill()
            child.join()

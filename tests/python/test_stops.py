"""No gentle stop loses more than kill -9: Ctrl-C, a SIGTERM that exits, or the end of a script."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support import PATIENCE, Holder, eventually, fork, run_python

STOPS = pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])


@contextlib.contextmanager
def script(body):
    """A program in which `ready()` is awaited, and SIGTERM exits."""
    code = textwrap.dedent("""
        import signal, sys, time, tensord
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        store = tensord.connect()
        def ready(): print(flush=True)
        def work(): ready(); time.sleep(1000)
    """)
    command = [sys.executable, "-c", code + textwrap.dedent(body)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline()
            yield process
            process.wait(PATIENCE)
        finally:
            process.kill()


def is_asleep(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "S"


WRITERS = {
    "with": "with store.open('x').write(): work()",
    "nested": "t = store.open('x')\nwith t.write(), tensord.lock(write=[t]): work()",
    "generator": """
        def rows(t):
            with t.write():
                yield from t
        for row in rows(store.open("x")): work()
    """,
    "never left": "lock = store.open('x').write(); lock.__enter__(); work()",
    "task": """
        import asyncio
        async def main():
            async with store.open("x").write():
                ready()
                await asyncio.sleep(1000)
        asyncio.run(main())
    """,
}


@STOPS
@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_stopped_write_is_torn(store, writer, stop):
    tensor = store.create("x", 4)
    with script(writer) as process:
        process.send_signal(stop)
    assert tensor.torn


def test_an_ordinary_exception_does_not_tear(store):
    tensor = store.create("x", 4)
    with contextlib.suppress(MemoryError), tensor.write():
        raise MemoryError
    assert (tensor.torn, tensor.version) == (False, 1)


@STOPS
def test_a_writer_that_is_stopped_while_it_waits_tears_nothing(store, stop):
    tensor = store.create("x", 4)
    with contextlib.ExitStack() as reading:
        reading.enter_context(tensor.read())
        with script("t = store.open('x')\nready()\nwith t.write(): work()") as process:
            eventually(lambda: is_asleep(process))
            process.send_signal(stop)
            reading.close()  # Sooner than it next looks for signals.
    assert not tensor.torn


RECEIVERS = {
    "with": "with jobs.receive(): work()",
    "for": "for job in jobs: work()",
    "enumerate": "def main():\n  for _, job in enumerate(jobs): work()\nmain()",
    "generator": "for job in (job for job in jobs): work()",
    "generator function": "def each():\n  for job in jobs: yield\nfor _ in each(): work()",
    "iterator": "def main():\n  each = iter(jobs)\n  for job in each: work()\nmain()",
    "bare": "job = jobs.receive(); work()",
}


@STOPS
@pytest.mark.parametrize("receiver", RECEIVERS.values(), ids=RECEIVERS)
def test_a_stopped_receivers_message_is_redelivered(store, receiver, stop):
    jobs = store.channel("jobs", 1)
    with jobs.send():
        pass
    with script("jobs = store.channel('jobs')\n" + receiver) as process:
        process.send_signal(stop)
    with jobs.receive(timeout=0) as job:
        assert (job.sequence, job.redelivered) == (0, True)


def test_a_receivers_own_control_flow_consumes(store):
    jobs = store.channel("jobs", 1)
    for _ in range(5):
        with jobs.send():
            pass
    for _ in jobs:
        break
    with contextlib.suppress(KeyError):
        for _ in jobs:
            raise KeyError
    with contextlib.suppress(KeyError), jobs.receive():
        raise KeyError
    jobs.receive()
    jobs.receive().requeue()
    assert (jobs.status().pending, jobs.status().held) == (1, 0)
    assert jobs.receive().sequence == 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_signal_during_the_wait_does_not_cost_the_next_message(store, error):
    def receive(jobs, ready):
        def handler(*_):
            raise error

        signal.signal(signal.SIGTERM, handler)
        with contextlib.suppress(error):
            ready.release()
            for _ in jobs:
                os._exit(1)

    for _ in range(10):
        jobs, ready = store.channel(None, 1), fork.Semaphore(0)
        receiver = fork.Process(target=receive, args=(jobs, ready))
        receiver.start()
        assert ready.acquire(timeout=PATIENCE)
        eventually(lambda receiver=receiver: is_asleep(receiver))
        receiver.terminate()
        with jobs.send():
            pass
        receiver.join(PATIENCE)
        assert (receiver.exitcode, jobs.status().pending) == (0, 1)


def test_a_handler_can_save_what_its_thread_waits_to_write(store, tmp_path):
    tensor, saved = store.create("x", 4, fill=1), []

    def save(*_):
        store.save("x", tmp_path / "x.npy")
        saved.append(tensor.tolist())
        reader.kill()

    previous = signal.signal(signal.SIGALRM, save)
    try:
        with Holder(tensor.read) as reader:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            tensor.add_(1)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert (saved, tensor.tolist()) == ([[1] * 4], [2] * 4)


CALLS = [
    "t.add_(x)",
    "t.add_([1] * 10)",
    "t[:] = x",
    "t.view(Slow())",
    "store.put(None, x)",
    "store.publish('b', {'x': x})",
    "store.get_or_publish(str(time.time()), lambda: time.sleep(0.001) or {'x': x})",
    "with t.write(): t.tolist()",
    "with jobs.send() as slot: slot.copy_(x)",
]


@pytest.mark.parametrize("call", CALLS)
def test_the_interpreter_exits_cleanly_with_a_daemon_thread_in_any_call(store, call):
    for _ in range(3):
        run_python(f"""
            import sys, threading, time, numpy as np, tensord
            store = tensord.connect()
            t, x = store.create(None, 10), np.ones(10, "f")
            jobs = store.channel(None, 10, overflow="drop_oldest")
            class Slow:
                def __index__(self):
                    time.sleep(0.001)
                    return 10
                def __del__(self, sleep=time.sleep, is_finalizing=sys.is_finalizing):
                    if is_finalizing():
                        sleep(0.03)  # Keeps the exit going while the thread comes back for the GIL.
            def loop():
                while True:
                    {call}
                    called.set()
            sys.slow, called = Slow(), threading.Event()
            threading.Thread(target=loop, daemon=True).start()
            assert called.wait({PATIENCE})
            time.sleep(0.01)
        """)

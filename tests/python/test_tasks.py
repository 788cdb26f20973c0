"""Locks among tasks and jobs that share threads: asyncio, pools, gevent and a real server."""

import asyncio
import contextlib
import contextvars
import http.client
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensord
from support import PATIENCE, Holder, eventually, finish, fork, run_python


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def turns(count=5):
    """Lets the loop's other tasks run, and poll a few times."""
    for _ in range(count):
        await asyncio.sleep(0.002)


@pytest.fixture
def counter(store):
    return store.create("counter", (), "int64")


@pytest.mark.parametrize("kind", ["new", "reused", "several"])
def test_tasks_of_two_processes_lose_no_increment(store, counter, kind):
    other, reused = store.create("other", 1), counter.write()
    locks = {
        "new": counter.write,
        "reused": lambda: reused,
        "several": lambda: tensord.lock(read=[other], write=[counter]),
    }

    async def increment():
        async with locks[kind]():
            value = counter.item()
            await asyncio.sleep(0)
            counter.fill_(value + 1)

    async def many():
        await asyncio.gather(*(increment() for _ in range(200)))

    worker = fork.Process(target=lambda: run(many()))
    worker.start()
    run(many())
    finish(worker)
    assert counter.item() == counter.version == 400


def test_readers_share_and_a_writer_is_not_starved(counter):
    inside = []

    async def read_for_ever():
        while True:
            async with counter.read():
                inside.append(None)
                await turns(2)
                inside.pop()

    async def main():
        readers = []
        for _ in range(3):
            readers.append(asyncio.create_task(read_for_ever()))
            await turns(1)
        while len(inside) < 2:
            await turns(1)
        async with counter.write():
            assert not inside
        for reader in readers:
            reader.cancel()

    run(main())


@pytest.mark.parametrize("use", [lambda t: t.add_(1), lambda t: t.read().__enter__(), int])
def test_a_blocking_wait_for_another_task_is_an_error(counter, use):
    async def main():
        async def hold():
            with counter.write():
                await done.wait()

        done = asyncio.Event()
        holder = asyncio.create_task(hold())
        await turns(1)
        with pytest.raises(tensord.InvalidArgument, match="async with"):
            use(counter)
        done.set()
        await holder

    run(main())
    assert (counter.item(), counter.version) == (0, 1)


def test_a_blocking_read_beside_another_tasks_passes_a_waiting_writer(counter):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        contextvars.Context().run(stack.enter_context, counter.read())
        writer = pool.submit(counter.add_, 1)
        eventually(lambda: not can_read(counter))
        assert counter.item() == 0
        stack.close()
        writer.result()


def can_read(tensor):
    def attempt():
        with contextlib.suppress(tensord.Timeout), tensor.read(timeout=0):
            return True

    with ThreadPoolExecutor(1) as pool:
        return bool(pool.submit(attempt).result())


def test_what_a_block_starts_is_inside_it_for_as_long_as_it_lasts(counter):
    async def child():
        async with counter.write():
            counter.add_(1)

    async def late(go):
        await go.wait()
        async with counter.write(timeout=0.01):
            pass

    async def main():
        go = asyncio.Event()
        async with counter.write():
            await asyncio.gather(child(), child(), asyncio.to_thread(counter.add_, 1))
            straggler = asyncio.create_task(late(go))
        assert (counter.item(), counter.version) == (3, 1)
        async with counter.write():
            go.set()
            with pytest.raises(tensord.Timeout, match="held for writing"):
                await straggler

    run(main())


@pytest.mark.parametrize("others", [0, 1, 100])
@pytest.mark.parametrize("changed", ["neither", "the copy", "the original"])
def test_a_context_that_was_copied_before_a_block_is_outside_it(counter, others, changed):
    def main():
        for index in range(others):
            contextvars.ContextVar(str(index)).set(index)
        for _ in range(3):
            with counter.write():
                pass
        earlier, variable = contextvars.copy_context(), contextvars.ContextVar("another")
        if changed == "the copy":
            earlier.run(variable.set, 1)
        elif changed == "the original":
            variable.set(1)
        with counter.write():
            contextvars.copy_context().run(counter.add_, 1)
            with pytest.raises(tensord.Timeout):
                earlier.run(counter.read(timeout=0).__enter__)

    contextvars.Context().run(main)


def test_ops_through_the_yielded_handle_work_anywhere_and_stay_whole(store):
    tensor = store.create("x", (2, 2**16), "int64")  # Large enough to give up the GIL.
    with ThreadPoolExecutor(4) as pool:
        with tensor.write() as held:
            list(pool.map(lambda _: held[1].add_(1), range(400)))
            assert pool.submit(lambda: held.clone()[1, 0].item()).result() == 400
            assert not can_read(tensor)
            assert not can_read(tensord.handle(held.numpy()))
        assert (set(tensor[1].tolist()), tensor.version) == ({400}, 1)
        with tensor.write():
            assert not can_read(held)


def test_waiting_leaves_the_loop_running_and_cancelling_leaves_nothing(store, counter):
    free = store.create("free", 1)

    async def enter():
        async with tensord.lock(write=[free, counter]):
            pytest.fail("it got in")

    async def main():
        with Holder(counter.read):
            waiters = [asyncio.create_task(enter()) for _ in range(3)]
            await turns()
            with pytest.raises(tensord.Timeout, match="held for reading"):
                async with counter.write(timeout=0.01):
                    pass
            for waiter in waiters:
                assert waiter.cancel()
            await asyncio.wait(waiters)
            assert can_read(counter)
        assert (counter.version, free.version, counter.torn, free.torn) == (0, 0, False, False)

    run(main())


def test_cancelling_a_writer_tears_and_cancelling_a_reader_does_not(store):
    read, written = store.create("read", 1), store.create("written", 1)

    async def hold():
        async with tensord.lock(read=[read], write=[written]):
            await asyncio.sleep(PATIENCE)

    async def main():
        task = asyncio.create_task(hold())
        await turns(1)
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(tensord.Torn):
            async with written.read():
                pass

    run(main())
    assert not read.add_(1).torn
    assert not written.zero_().torn


def test_wait_async(counter):
    async def main():
        with pytest.raises(tensord.Timeout, match="still at version 0"):
            await counter.wait_async(timeout=0.01)
        before = threading.active_count()
        waiters = [asyncio.create_task(counter.wait_async(newer_than=i % 2)) for i in range(100)]
        await turns()
        assert threading.active_count() <= before + 1
        waiters.pop().cancel()
        counter.add_(1)
        assert set(await asyncio.gather(*waiters[::2])) == {1}
        assert not any(waiter.done() for waiter in waiters[1::2])
        later = counter.wait_async()  # Above the version as it is now.
        counter.add_(1)
        assert set(await asyncio.gather(later, *waiters[1::2])) == {2}
        with Holder(counter.write):
            waiter = asyncio.create_task(counter.wait_async())
            await turns()
        with pytest.raises(tensord.Torn):
            await waiter

    run(main())
    eventually(lambda: all(thread.name != "tensord-wait" for thread in threading.enumerate()))


def test_a_pools_next_job_waits_for_the_guard_that_an_earlier_one_took(counter):
    def submit(pool, *call):
        return pool.submit(contextvars.copy_context().run, *call)

    first, second, third = (counter.write() for _ in range(3))
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        submit(one, first.__enter__).result()
        waiting = submit(one, second.__enter__)
        with pytest.raises(futures.TimeoutError):
            waiting.result(0.05)
        submit(other, first.__exit__, None, None, None).result()
        waiting.result()
        tensord.set_nested_lock_timeout(0.01)
        try:
            with pytest.raises(tensord.Timeout, match=r"earlier job.*async with"):
                submit(one, third.__enter__).result()
        finally:
            tensord.set_nested_lock_timeout(10)
        second.__exit__(None, None, None)
    assert (counter.version, counter.torn) == (2, False)


def test_greenlets_are_never_inside_one_lock(counter):
    assert run_python("""
        from gevent import monkey; monkey.patch_all()
        import threading, time, tensord
        counter, outcomes = tensord.connect().open("counter"), []
        def increment():
            try:
                with counter.write():
                    value = counter.item()
                    time.sleep(0.01)
                    counter.fill_(value + 1)
                outcomes.append(True)
            except tensord.InvalidArgument:
                outcomes.append(False)
        threads = [threading.Thread(target=increment) for _ in range(5)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(len(outcomes), 0 < sum(outcomes) == counter.item())
    """) == "5 True"  # fmt: skip


APP = """
    import asyncio, time, fastapi, tensord

    app = fastapi.FastAPI()
    store = tensord.connect()
    count, rows = store.open("counter"), store.open("rows").numpy()

    def in_the_pool():
        with count.write() as held:
            yield held

    async def on_the_loop():
        async with count.write():
            yield

    @app.post("/pool/{value}")
    def append(value: int, held=fastapi.Depends(in_the_pool)):
        row = held.item()
        time.sleep(0.001)
        rows[row] = value
        held.fill_(row + 1)

    @app.post("/loop/{value}", dependencies=[fastapi.Depends(on_the_loop)])
    async def append_async(value: int):
        row = count.item()
        await asyncio.sleep(0.001)
        rows[row] = value
        count.fill_(row + 1)
"""


def test_requests_under_fastapi_lose_no_row(store, counter, tmp_path):
    rows = store.create("rows", 200, "int64")
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))

    def post(value):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request("POST", f"/{'pool' if value % 2 else 'loop'}/{value}")
            return connection.getresponse().status

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(16) as pool:
        command = [sys.executable, "-m", "uvicorn", "app:app", "--log-level", "warning"]
        command += ["--workers", "2", "--fd", str(listener.fileno())]
        with subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                assert set(pool.map(post, range(1, 201))) == {200}
            finally:
                server.terminate()
    assert sorted(rows.tolist()) == list(range(1, 201))
    assert counter.item() == 200

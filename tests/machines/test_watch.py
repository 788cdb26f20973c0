"""Store.watch() from Python: what it reports, and every way in which it ends."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import tensord
from harness import PATIENCE, eventually, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def watchers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tensord watch")]


def descriptors(kind):
    found = 0
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found += kind in os.readlink(entry.path)
    return found


@pytest.fixture
def store():
    with tensord.temporary("1GiB") as store:
        yield store
        eventually(lambda: not watchers())


def test_it_reports_each_change_from_the_call_on(store):
    store.create("a/before", 1)
    with store.watch("a/") as events:
        store.create("a/x", 1)
        store.create("b", 1)
        version = store.publish("a/m", {"w": [1]})
        store.channel("a/c", 1)
        store.delete("a/x")
        seen = [*islice(events, 4)]
    assert [(event.type, event.name) for event in seen] == [
        ("created", "a/x"),
        ("published", "a/m"),
        ("created", "a/c"),
        ("deleted", "a/x"),
    ]
    assert seen[0].revision < seen[1].revision == version < seen[2].revision
    assert (watchers(), [*events]) == ([], [])
    for i in range(50):
        events = store.watch()
        store.create(str(i), 1)
        assert next(events).name == str(i)


def test_it_outlasts_restarts_with_events_unread(daemon):
    with daemon.store.watch("x") as events:
        for round_, stop in enumerate([daemon.kill, lambda: daemon.store.shutdown()]):
            daemon.store.create(f"x{round_}", 1)
            assert next(events).name == f"x{round_}"
            stop()
            daemon.process.wait()
            daemon.start()
        daemon.store.delete("x0")
        assert next(events).type == "deleted"


def test_what_it_has_missed_is_a_conflict(daemon):
    program = f"""
import os, signal, tensord
events = tensord.connect({str(daemon.socket)!r}).watch()
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
for _ in range(2):
    try:
        print(next(events))
    except tensord.Conflict as error:
        print("Conflict", error)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        for name in ("missed", "after"):
            daemon.kill()
            daemon.start()
            daemon.store.create(name, 1)
        child.send_signal(signal.SIGCONT)
        lines = child.stdout.read().decode().splitlines()
    assert [line.split()[0] for line in lines] == ["Conflict", "Conflict"]


def test_unread_events_are_bounded_and_end_in_a_conflict(store):
    events, pace = store.watch(), store.watch()
    names = {str(i): 0 for i in range(4096)}
    for _ in range(17):
        store.put_many(names, overwrite=True)
        assert len([*islice(pace, len(names))]) == len(names)
    pace.close()
    eventually(lambda: not watchers())
    assert [event.name for event in islice(events, 65536)] == [*names] * 16
    with pytest.raises(tensord.Conflict, match="left unread; list the names"):
        next(events)


def test_leaving_a_loop_ends_it(store):
    gc.collect()
    before = descriptors("eventfd")
    gc.disable()
    try:
        watches = [store.watch()]
        store.create("x", 1)
        for _ in watches.pop():
            break
        eventually(lambda: not watchers() and descriptors("eventfd") == before)
    finally:
        gc.enable()
    cycle = [store.watch()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def test_ctrl_c_ends_a_loop_although_its_traceback_is_kept(store):
    main = threading.main_thread().ident

    def interrupt():
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "__next__")
        os.kill(os.getpid(), signal.SIGINT)

    def loop():
        for _ in store.watch():
            pass

    with ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt) as kept:
            loop()
    eventually(lambda: not watchers())
    assert kept.tb is not None


def test_threads_share_its_events_and_close_ends_their_loops(store):
    events, seen = store.watch(), []
    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(lambda: [seen.append(e.name) for e in events]) for _ in range(3)]
        names = [*store.put_many({f"{i:03}": 0 for i in range(300)})]
        eventually(lambda: len(seen) >= len(names))
        events.close()
        for loop in loops:
            loop.result(PATIENCE)
    assert sorted(seen) == names


def test_a_cancelled_await_loses_nothing(store):
    async def main():
        async with store.watch() as events:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(events), 0.01)
            seen = []
            for i in range(60):
                task = asyncio.ensure_future(anext(events))
                await asyncio.sleep(0)
                store.create(str(i), 1)
                for _ in range(i % 6):  # The cancellation comes at each step of the wake-up.
                    await asyncio.sleep(0)
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    seen.append((await task).name)
            while len(seen) < 60:
                seen.append((await anext(events)).name)
        assert (seen, watchers()) == ([str(i) for i in range(60)], [])

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_tasks_share_it_and_cancelling_a_loop_ends_it(store):
    async def names(events):
        return [event.name async for event in events]

    async def loop():
        async for _ in store.watch():
            pass

    async def main():
        with store.watch() as events:
            both = asyncio.gather(anext(events), anext(events))
            await asyncio.sleep(0)
            store.put_many({"a": 0, "b": 0})
            assert {event.name for event in await both} == {"a", "b"}
            waiting = asyncio.create_task(names(events))
            await asyncio.sleep(0)
        assert await waiting == []

        task = asyncio.create_task(loop())
        await asyncio.sleep(0)
        assert watchers()
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as kept:
            await task
        eventually(lambda: not watchers())
        assert kept.tb is not None

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_forked_child_leaves_it_to_its_parent(store):
    def child(events):
        with pytest.raises(tensord.InvalidArgument, match="forked"):
            next(events)
        events.close()
        with store.watch() as own:
            store.create("child", 1)
            assert next(own).name == "child"

    with store.watch() as events:
        store.create("parent", 1)
        process = multiprocessing.get_context("fork").Process(target=child, args=(events,))
        process.start()
        process.join(PATIENCE)
        assert process.exitcode == 0
        assert [event.name for event in islice(events, 2)] == ["parent", "child"]


def test_the_interpreter_exits_quietly_with_some_running(store):
    program = f"""
import tensord, threading
store = tensord.connect({store.socket!r})
kept = store.watch(), tensord.temporary().watch()
threading.Thread(target=list, args=(store.watch(),), daemon=True).start()
"""
    assert run(sys.executable, "-X", "dev", "-c", program).stderr == ""


def test_errors(store):
    with pytest.raises(TypeError, match="the prefix"):
        store.watch(3)
    events = store.watch()
    with pytest.raises(TypeError, match="pass the Store"):
        pickle.dumps(events)
    store.close()
    for action in (lambda: next(events), store.watch):
        with pytest.raises(tensord.Unavailable):
            action()

"""store.latest: what is served and when, what is freed and by whom, and forks, gevent and exits."""

import asyncio
import copy
import gc
import os
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, eventually, finish, fork, run_python
from tensord import _latest, _retired

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def publish(store, value, **options):
    return store.publish("m", {"weight": np.full((4, 4), value, "float32")}, **options)


def value_of(bundle):
    """A `make` that refuses negative values."""
    value = int(bundle["weight"][0, 0].item())
    if value < 0:
        raise ValueError(f"{value} is negative")
    return value


def module_of(bundle):
    module = torch.nn.Linear(4, 4, bias=False, device="meta")
    bundle.load_into(module)
    return module


def swap(store, live, value, **options):
    version = publish(store, value, **options)
    eventually(lambda: live.version == version)


def maps_an_old_version(store):
    return any(holder.state != "named" for holder in store.holders())


def has_ended(thread_id):
    return not os.path.exists(f"/proc/self/task/{thread_id}")


class Gated:
    """A `make` that stops at each call until it is let through."""

    def __init__(self, make=value_of):
        self.make, self.seen, self.permits = make, [], threading.Semaphore(0)

    def __call__(self, bundle):
        self.thread = threading.get_native_id()
        self.seen.append(value_of(bundle))
        assert self.permits.acquire(timeout=PATIENCE)
        return self.make(bundle)


@pytest.fixture
def no_collector(monkeypatch):
    monkeypatch.setattr(_retired, "_FULL_COLLECTION_DELAY", 10 * PATIENCE)
    gc.disable()
    yield
    gc.unfreeze()
    gc.enable()


def test_a_request_keeps_its_version(store):
    first = publish(store, 1)
    with store.latest("m", module_of) as live:
        old = live.get()
        assert (live.version, repr(live)) == (first, f"tensord.Latest('m', version={first})")
        assert live.get() is old
        swap(store, live, 2)
        assert (old.weight.unique().item(), live.get().weight.unique().item()) == (1, 2)
        assert tensord.handle(live.get().weight) is not None
    assert old.weight.unique().item() == 1
    assert live.version is None
    with pytest.raises(tensord.Closed):
        live.get()
    live.close()


def test_get_never_waits_for_make_and_versions_between_are_skipped(store):
    publish(store, 1)
    make = Gated()
    with store.latest("m", make) as live:
        make.permits.release()
        assert live.get() == 1
        publish(store, 2)
        eventually(lambda: make.seen == [1, 2])
        for value in 3, 4, 5:
            publish(store, value)
            assert live.get() == 1
        make.permits.release(2)
        eventually(lambda: live.get() == 5)
        assert make.seen == [1, 2, 5]


def test_before_the_first_version(store, caplog):
    make = Gated()
    with store.latest("m", make) as live, ThreadPoolExecutor() as pool:
        waiting = pool.submit(live.get)
        with pytest.raises(tensord.Timeout, match=r"'m'.*has it been published"):
            live.get(timeout=0.01)
        eventually(lambda: "waiting for it to be published" in caplog.text)
        publish(store, 1)
        eventually(lambda: make.seen)
        with pytest.raises(tensord.Timeout, match="make is still running"):
            live.get(timeout=0)
        assert live.version is None
        make.permits.release()
        assert waiting.result() == 1


def test_closing_ends_a_wait_for_the_first(store):
    async def main():
        with store.latest("m", value_of) as live:
            waiting = asyncio.create_task(asyncio.to_thread(live.get))
            await asyncio.sleep(0)
        with pytest.raises(tensord.Closed):
            await waiting

    asyncio.run(main())


def test_ctrl_c_ends_a_wait_for_the_first(store):
    def interrupt(_bundle):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(PATIENCE)
        return 1

    def publish_and_get():
        publish(store, 1)
        live.get()

    interrupted = threading.Event()
    with store.latest("m", interrupt) as live:
        with pytest.raises(KeyboardInterrupt):
            publish_and_get()
        interrupted.set()
        assert live.get() == 1


def test_a_failed_first_make_raises_until_there_is_a_good_version(store):
    version = publish(store, -1)
    with store.latest("m", value_of) as live:
        for _ in range(2):
            with pytest.raises(tensord.Unavailable, match=f"{version}: ValueError: -1 is negative"):
                live.get()
        publish(store, 2)
        assert live.get() == 2


def test_a_worker_that_starts_during_a_bad_version_takes_a_kept_one(store, caplog):
    _, good, _, _ = (publish(store, value, keep=4) for value in (1, 2, -3, -4))
    with store.latest("m", value_of) as live:
        assert (live.get(), live.version, len(caplog.records)) == (2, good, 2)
        swap(store, live, 5)
        assert len(caplog.records) == 2


@pytest.mark.parametrize("error", [RuntimeError, SystemExit, tensord.NotFound])
def test_a_bad_version_is_reported_once_and_the_last_good_one_stays(store, caplog, error):
    def make(bundle):
        if bundle["weight"][0, 0].item() < 0:
            raise error("no good")
        return value_of(bundle)

    good = publish(store, 1, keep=2)
    with store.latest("m", make) as live:
        live.get()
        bad = publish(store, -1)
        eventually(lambda: caplog.records)
        assert (live.get(), live.version) == (1, good)
        restored = store.rollback("m")
        eventually(lambda: live.version == restored)
        swap(store, live, 2)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("tensord", "ERROR")
    for part in f"failed for version {bad}", f"version {good} stays", "in make", "no good":
        assert part in record.getMessage()


def test_it_outlives_its_name(store, caplog):
    publish(store, 1)
    with store.latest("m", module_of) as live:
        live.get()
        store.delete("m")
        store.put("m", [0])
        eventually(lambda: "keeps trying" in caplog.text)
        assert live.get().weight.unique().item() == 1
        store.delete("m")
        swap(store, live, 2)
    assert len(caplog.records) == 1


def test_bad_arguments(store):
    store.put("tensor", [0])
    for name, make in ("m", None), (7, value_of), ("", value_of), ("tensor", value_of):
        with pytest.raises(tensord.InvalidArgument):
            store.latest(name, make)
    with store.latest("m", value_of) as live:
        for timeout in "1", -1, float("nan"):
            with pytest.raises(tensord.InvalidArgument, match="timeout"):
                live.get(timeout)
        for duplicate in pickle.dumps, copy.copy:
            with pytest.raises(TypeError, match="in each process"):
                duplicate(live)


def with_a_cycle(bundle):
    module = module_of(bundle)
    module.register_forward_hook(lambda *_: module.weight.sum())
    return module


def parametrized(bundle):
    """Its cycle goes through a class."""
    return torch.nn.utils.parametrize.register_parametrization(
        module_of(bundle), "weight", torch.nn.Identity()
    )


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"model": x}], ids=["whole", "part"])
@pytest.mark.parametrize("make", [module_of, with_a_cycle, parametrized])
def test_an_old_version_is_freed_after_its_request_and_not_by_it(
    store, no_collector, make, wrap, is_frozen
):
    def full_collections():
        return gc.get_stats()[2]["collections"]

    publish(store, 1)
    with store.latest("m", lambda bundle: wrap(make(bundle))) as live:
        mine, freed_by, before = live.get(), [], full_collections()
        mine = mine["model"] if isinstance(mine, dict) else mine
        weakref.finalize(mine, lambda: freed_by.append(threading.get_ident()))
        if is_frozen:
            gc.freeze()
        for value in 2, 3:  # A sweep comes between the two.
            swap(store, live, value)
        assert mine.weight.unique().item() == 1
        assert maps_an_old_version(store)
        del mine
        eventually(lambda: freed_by and not maps_an_old_version(store))
        assert freed_by != [threading.get_ident()]
        assert full_collections() == before


def test_what_a_failed_make_has_built_is_freed(store, no_collector, caplog):
    def make(bundle):
        module = with_a_cycle(bundle)
        gc.freeze()
        return module.no_such_attribute  # The exception refers to the module.

    publish(store, 1)
    with store.latest("m", make) as live:
        with pytest.raises(tensord.Unavailable) as _kept:
            live.get()
        store.delete("m")
        eventually(lambda: not store.holders())
    assert caplog.records


def test_a_version_that_a_requests_garbage_holds_is_freed(store, no_collector, monkeypatch):
    monkeypatch.setattr(_retired, "_FULL_COLLECTION_DELAY", 0.05)
    publish(store, 1)
    with store.latest("m", module_of) as live:
        garbage = [live.get()]
        garbage.append(garbage)
        gc.collect(1)  # It is old now.
        del garbage
        swap(store, live, 2)
        eventually(lambda: not maps_an_old_version(store))


def test_a_version_that_another_collection_has_aged_is_freed(store, no_collector, monkeypatch):
    make_young = _retired._make_young
    monkeypatch.setattr(_retired, "_make_young", lambda parts: (make_young(parts), gc.collect(1)))
    monkeypatch.setattr(_retired, "_FULL_COLLECTION_DELAY", 0.5)
    publish(store, 1)
    with store.latest("m", with_a_cycle) as live:
        live.get()
        swap(store, live, 2)
        eventually(lambda: not maps_an_old_version(store))


def test_what_versions_share_is_left_alone(store):
    shared = {"words": ["a"]}
    publish(store, 1)
    with store.latest("m", lambda bundle: (shared, module_of(bundle))) as live:
        live.get()
        swap(store, live, 2)
        eventually(lambda: not live._retired._held)  # So nothing is left to poll.
        assert live.get()[0] == {"words": ["a"]}


def test_sweeps_take_nothing_from_running_requests(store):
    def make(bundle):
        node = {"weights": bundle.numpy(), "notes": {}}
        return node | {"cycle": [node]}

    def request():
        while not done.is_set():
            node = live.get()["cycle"][0]
            value = node["weights"]["weight"][0, 0]
            for _ in range(100):
                node["notes"]["self"] = node
                node["notes"] = {}
            assert (node["weights"]["weight"] == value).all()

    publish(store, 0)
    done, interval = threading.Event(), sys.getswitchinterval()
    with store.latest("m", make) as live, ThreadPoolExecutor() as pool:
        requests = [pool.submit(request) for _ in range(2)]
        sys.setswitchinterval(1e-5)
        try:
            for value in range(50):
                swap(store, live, value)
        finally:
            sys.setswitchinterval(interval)
            done.set()
        for each in requests:
            each.result()
        eventually(lambda: not maps_an_old_version(store))


def test_closing_frees_the_object_and_what_make_is_building(store, no_collector):
    publish(store, 1)
    make = Gated(with_a_cycle)
    make.permits.release()
    live = store.latest("m", make)
    served = weakref.ref(live.get())
    gc.freeze()
    publish(store, 2)
    eventually(lambda: make.seen == [1, 2])
    live.close()
    eventually(lambda: served() is None)
    make.permits.release()
    eventually(lambda: has_ended(make.thread))
    assert (store.holders(), live.version) == ([], None)


@pytest.mark.parametrize("has_a_cycle", [False, True])
def test_dropping_it_ends_the_thread(store, has_a_cycle):
    class Service:
        def build(self, bundle):
            threads.append(threading.get_native_id())
            return module_of(bundle)

    publish(store, 1)
    service, threads = Service(), []
    service.live = store.latest("m", (service if has_a_cycle else Service()).build)
    service.live.get()
    dropped = weakref.ref(service.live)
    del service
    eventually(lambda: (has_a_cycle and gc.collect(), dropped() is None)[1])
    eventually(lambda: has_ended(threads[0]))
    assert store.holders() == []


def test_an_idle_one_waits_in_the_daemon(store, monkeypatch):
    publish(store, 1)
    with store.latest("m", module_of) as live:
        live.get()
        swap(store, live, 2)
        timeouts, bundle = [], store.bundle
        monkeypatch.setattr(store, "bundle", lambda *a: (timeouts.append(a[2]), bundle(*a)))
        eventually(lambda: 1 in timeouts)


def test_a_build_on_the_meta_device_leaves_other_threads_alone(store):
    def make(bundle):
        with torch.device("meta"):
            return gated(bundle)

    publish(store, 1)
    gated = Gated(module_of)
    with store.latest("m", make) as live:
        eventually(lambda: gated.seen)
        assert torch.nn.Linear(1, 1).weight.is_cpu
        gated.permits.release()
        assert live.get().weight.is_cpu


def test_parent_and_child_follow_without_a_request(store, no_collector):
    def child():
        assert live.get().weight[0, 0].item() == 1
        started.set()
        eventually(lambda: live.version != first)
        assert live.get().weight[0, 0].item() == 2
        assert freed.wait(PATIENCE)

    first, started, freed = publish(store, 1), fork.Event(), fork.Event()
    with store.latest("m", with_a_cycle) as live:
        live.get()
        gc.freeze()
        (process := fork.Process(target=child, daemon=True)).start()
        assert started.wait(PATIENCE)
        swap(store, live, 2)
        eventually(lambda: not maps_an_old_version(store))
        freed.set()
        finish(process)


def test_a_fork_waits_for_make(store, monkeypatch):
    def make(bundle):
        with lock:
            eventually(lambda: sys._current_frames()[main].f_code.co_name == "_shut_gates")
            return value_of(bundle)

    def child():
        assert (lock.locked(), live.version) == (False, version)

    monkeypatch.setattr(_latest, "_GATE_TIMEOUT", PATIENCE)
    version, lock, main = publish(store, 1), threading.Lock(), threading.get_ident()
    with store.latest("m", make) as live:
        eventually(lock.locked)
        (process := fork.Process(target=child, daemon=True)).start()
        finish(process)


def test_a_child_makes_its_own_if_the_parents_make_is_stuck(store, monkeypatch):
    def child():
        make.permits = threading.Semaphore(2)
        assert live.get() == 1
        swap(store, live, 2)

    monkeypatch.setattr(_latest, "_GATE_TIMEOUT", 0.01)
    publish(store, 1)
    make = Gated()
    with store.latest("m", make) as live:
        eventually(lambda: make.seen)
        (process := fork.Process(target=child, daemon=True)).start()
        finish(process)
        make.permits.release(2)
        eventually(lambda: live.get() == 2)


def test_a_child_of_make_starts_no_make_of_its_own(store):
    def make(_bundle):
        if os.getpid() != parent:
            return None
        if (child := os.fork()) == 0:
            os._exit(len(os.listdir("/proc/self/task")))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    publish(store, 1)
    parent = os.getpid()
    with store.latest("m", make) as live:
        assert live.get() == 1


@pytest.mark.parametrize("imports", ["patch_all(); import tensord", "import tensord; patch_all()"])
def test_under_gevent_no_greenlet_waits_for_the_thread(store, imports):
    assert run_python(f"""
        from gevent.monkey import get_original, patch_all
        {imports}
        import gevent, os, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        store, allowed = tensord.connect(), []

        def make(bundle):
            while not allowed:
                get_original("time", "sleep")(0.001)  # It gives no greenlet a turn.
            return bundle.metadata["n"]

        def swap(n):
            store.publish("m", {{"w": [0]}}, metadata={{"n": n}})
            while live.get() != n:
                time.sleep(0.001)
            print(n, flush=True)

        store.publish("m", {{"w": [0]}}, metadata={{"n": "1"}})
        live = store.latest("m", make)
        gevent.spawn_later(0.01, allowed.append, True)
        print(live.get(), flush=True)
        if (child := os.fork()) == 0:
            swap("2")
            os._exit(0)
        os.waitpid(child, 0)
        swap("3")
    """).split() == ["1", "2", "3"]  # fmt: skip


@pytest.mark.parametrize("is_stuck", [False, True])
def test_the_exit_waits_for_make_but_not_for_ever(store, is_stuck):
    publish(store, 1)
    assert run_python(f"""
        import atexit, threading, time, tensord
        tensord._latest._GATE_TIMEOUT = {0.01 if is_stuck else PATIENCE}
        started = threading.Event()

        def make(bundle):
            started.set()
            while {is_stuck} or threading.main_thread().is_alive():
                time.sleep(0.001)
            time.sleep(0.1)
            return "made"

        @atexit.register
        def later():
            try:
                print(live.get())
            except tensord.Unavailable as error:
                print(str(error).split()[-1])

        idle = tensord.connect().latest("m", len)
        idle.get()
        live = tensord.connect().latest("m", make)
        started.wait()
    """) == ("exiting" if is_stuck else "made")  # fmt: skip

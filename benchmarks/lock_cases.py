"""One lock among many processes, and many locks at once.

As a program, it times one crowd. That needs a process without PyTorch, which is slow to fork.
"""

import functools
import mmap
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import tensord
from timing import ROUNDS, Case, Timer, seconds_of

HOLD = 100e-6  # Seconds that a turn sleeps. The kernel adds about half as much again.
LOCKS = ("tensord", "multiprocessing", "relay", "slow relay")

Guard = Callable[[], AbstractContextManager[object]]


class Relay:
    """The least that a fair lock must do: each process wakes the next when its turn ends.

    With a `spell`, it first takes more turns until it has had the lock for that many seconds.
    """

    def __init__(self, processes: int, spell: float) -> None:
        self.batons = [multiprocessing.Semaphore(i == 0) for i in range(processes)]
        self.index = 0
        self.spell = spell
        self.until: float | None = None

    def __enter__(self) -> None:
        if self.until is None:
            self.batons[self.index].acquire()
            self.until = time.perf_counter() + self.spell

    def __exit__(self, *_: object) -> None:
        if self.until is not None and time.perf_counter() >= self.until:
            self.until = None
            self.batons[self.index - 1].release()


def time_crowd(socket: str, kind: str, processes: int) -> tuple[float, float]:
    """The seconds for each turn: on the clock, and of all processors."""
    tensor = tensord.connect(socket).create(None, 1)
    peer, relay = multiprocessing.Lock(), Relay(processes, 1e-3 if kind == "slow relay" else 0)
    guards: list[Guard] = [tensor.write, lambda: peer, lambda: relay, lambda: relay]
    guard = guards[LOCKS.index(kind)]
    state = np.frombuffer(mmap.mmap(-1, 16), np.int64)  # The count of turns, and whether to stop.
    go = multiprocessing.Barrier(processes + 1)

    def take_turns(index: int) -> None:
        relay.index = index
        tensor.item()  # A process's first lock also begins its session.
        go.wait()
        while True:
            with guard():
                if state[1]:
                    relay.until = 0
                    return
                state[0] += 1
                time.sleep(HOLD)

    context = multiprocessing.get_context("fork")
    crowd = [context.Process(target=take_turns, args=(i,), daemon=True) for i in range(processes)]

    def processor_time() -> float:
        files = (Path(f"/proc/{each.pid}/schedstat") for each in crowd)
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    for each in crowd:
        each.start()
    go.wait()
    # Until each has had two spells of a millisecond, and with them the page faults of its fork.
    time.sleep(0.1 + 2.5e-3 * processes)
    used, turns, start = processor_time(), int(state[0]), time.perf_counter()
    time.sleep(0.3)
    seconds, turns = time.perf_counter() - start, int(state[0]) - turns
    used = processor_time() - used
    state[1] = 1
    for each in crowd:
        each.join()
    return seconds / turns, used / turns


def crowd_cases(store: tensord.Store) -> Iterator[Case]:
    @functools.cache
    def rounds(processes: int) -> list[dict[str, list[float]]]:
        def run(kind: str) -> list[float]:
            command = [sys.executable, __file__, os.fspath(store.socket), kind, str(processes)]
            return [float(word) for word in subprocess.check_output(command).split()]

        return [{kind: run(kind) for kind in LOCKS} for _ in range(ROUNDS)]

    def recorded(kind: str, processes: int, figure: int) -> Timer:
        return iter([each[kind][figure] for each in rounds(processes)]).__next__

    def beside(peer: str, processes: int) -> Callable[[], tuple[Timer, Timer]]:
        return lambda: (recorded("tensord", processes, 0), recorded(peer, processes, 0))

    def growth(kind: str) -> Callable[[], tuple[Timer, Timer]]:
        return lambda: (recorded(kind, 200, 1), recorded(kind, 20, 1))

    for processes in (20, 200):
        title = f"a turn of 100 us on one lock, {processes} processes"
        yield Case(f"{title} / `multiprocessing.Lock`", 1, beside("multiprocessing", processes))
        yield Case(f"{title} / each waking the next by a semaphore", 0, beside("relay", processes))
        yield Case(f"{title} / the same, once a millisecond", 0, beside("slow relay", processes))
    title = "processor time for a turn on one lock, 200 processes"
    yield Case(f"{title} / 20", 1, growth("tensord"))
    yield Case(f"{title} / 20, both when each wakes the next by a semaphore", 0, growth("relay"))
    yield Case(f"{title} / 20, both when it does so once a millisecond", 0, growth("slow relay"))


def lock_every_second(store: tensord.Store, count: int, mode: str) -> Timer:
    """The seconds for each of `count` tensors that are not neighbours."""
    store.publish("locked", {str(i): np.ones(4) for i in range(2 * count)})
    tensors = list(store.bundle("locked", readonly=False).values())[::2]
    store.delete("locked")

    def lock() -> None:
        with tensord.lock(read=tensors) if mode == "read" else tensord.lock(write=tensors):
            pass

    return lambda: seconds_of(lock) / count


def lock_cases(store: tensord.Store) -> Iterator[Case]:
    def growth(mode: str) -> tuple[Timer, Timer]:
        return lock_every_second(store, 10_000, mode), lock_every_second(store, 1_000, mode)

    yield from crowd_cases(store)
    for mode in ("read", "write"):
        title = f"`lock({mode}=...)`, for each of 10,000 scattered tensors / of 1,000"
        yield Case(title, np.log(1_000) / np.log(10_000), functools.partial(growth, mode))


if __name__ == "__main__":
    print(*time_crowd(sys.argv[1], sys.argv[2], int(sys.argv[3])))

"""Small calls to the daemon, beside peers that have no daemon to ask."""

import contextlib
import time
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import tensord
import torch
from timing import MI, Case, Timer, seconds_of

COUNT = 1000  # Tensors in a round.
SMALL = np.ones(1024, np.float32)
PEER = "`multiprocessing.shared_memory`"


def for_each(action: Callable[[], object]) -> Timer:
    """Of an action on COUNT tensors."""
    return lambda: seconds_of(action) / COUNT


def peer_puts() -> float:
    seconds = 0.0
    for _ in range(COUNT):
        start = time.perf_counter()
        block = SharedMemory(create=True, size=SMALL.nbytes)
        np.ndarray(SMALL.shape, SMALL.dtype, block.buf)[:] = SMALL
        seconds += time.perf_counter() - start
        block.close()
        block.unlink()
    return seconds / COUNT


def peer_opens(size: int, before: Callable[[], object] | None = None) -> float:
    def read(name: str) -> object:
        if before is not None:
            before()
        block = SharedMemory(name)
        first = np.ndarray(size, np.uint8, block.buf)[0]
        block.close()
        return first

    with contextlib.ExitStack() as blocks:
        names = []
        for _ in range(100):  # Each takes a descriptor.
            block = SharedMemory(create=True, size=size)
            blocks.callback(block.unlink)
            np.ndarray(size, np.uint8, block.buf)[:] = 1
            names.append(block.name)
        return for_each(lambda: [read(names[i % len(names)]) for i in range(COUNT)])()


def put_cases(store: tensord.Store) -> Iterator[Case]:
    names = [f"small/{i}" for i in range(COUNT)]

    def new(put: Callable[[], object]) -> Timer:
        def run() -> float:
            seconds = for_each(put)()
            for name in names:
                store.delete(name)
            return seconds

        return run

    def replace() -> None:
        for _ in range(COUNT):
            store.put("replaced", SMALL, overwrite=True)

    one_by_one = new(lambda: [store.put(name, SMALL) for name in names])
    at_once = new(lambda: store.put_many(dict.fromkeys(names, SMALL)))
    label = "share 4 KiB / shared_memory"
    yield Case(f"`put` of 4 KiB / {PEER}", 0.25, lambda: (one_by_one, peer_puts), label)
    yield Case("the same `put`, over an old tensor", 0.25, lambda: (for_each(replace), peer_puts))
    label = "put_many, 4 KiB each / shared_memory"
    yield Case(f"`put_many` of 1,000, each / {PEER}", 2, lambda: (at_once, peer_puts), label)


def open_cases(store: tensord.Store) -> Iterator[Case]:
    """Each side reads one element, and keeps nothing from one call to the next."""

    def opening(size: int, count: int, read: Callable[[list[str]], object]) -> tuple[Timer, Timer]:
        names = [f"opened/{size}/{i % count}" for i in range(COUNT)]
        store.put_many(dict.fromkeys(names, np.ones(size, np.uint8)), overwrite=True)
        return for_each(lambda: read(names)), lambda: peer_opens(size)

    def one_by_one(names: list[str]) -> object:
        return [store.open(name).numpy()[0] for name in names]

    def at_once(names: list[str]) -> object:
        return [tensor.numpy()[0] for tensor in store.open_many(names).values()]

    def beside_floor() -> tuple[Timer, Timer]:
        """A call and a mapping in turn. Unlike calls back to back, each finds the daemon asleep."""
        store.create("opened/tiny", 1, exist_ok=True)
        ours, _ = opening(MI, 100, one_by_one)
        return ours, lambda: peer_opens(MI, lambda: store.open("opened/tiny"))

    label = "open 4 KiB / shared_memory"
    yield Case(f"`open` of 4 KiB / {PEER}", 0.33, lambda: opening(4096, COUNT, one_by_one), label)
    yield Case(f"`open` of 1 MiB / {PEER}", 0.33, lambda: opening(MI, 100, one_by_one))
    yield Case("the same `open` / one small call, and then that peer's open", 0, beside_floor)
    yield Case(f"`open_many` of 1,000, each / {PEER}", 2, lambda: opening(4096, COUNT, at_once))


def unnamed_cases(store: tensord.Store) -> Iterator[Case]:
    """Each side lets go of a tensor before the next, since PyTorch's takes a descriptor."""

    def loop(make: Callable[[], object]) -> Timer:
        def run() -> None:
            for _ in range(10 * COUNT):
                make()

        return lambda: for_each(run)() / 10

    def peer() -> object:
        share: Callable[[], object] = torch.empty(1024).share_memory_
        return share()

    def case(what: str, make: Callable[[], object]) -> Case:
        title = f"unnamed 4 KiB, {what} / PyTorch's `share_memory_()`"
        return Case(title, 5, lambda: (loop(make), loop(peer)))

    source = torch.ones(1024)
    for what, make in {
        "`store.tensor(array)`": lambda: store.tensor(SMALL),
        "`store.tensor(torch_tensor)`": lambda: store.tensor(source),
        "`store.create(None, ...)`": lambda: store.create(None, 1024),
    }.items():
        yield case(what, make)


def call_cases(store: tensord.Store) -> Iterator[Case]:
    for cases in (put_cases, open_cases, unnamed_cases):
        yield from cases(store)

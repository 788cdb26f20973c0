"""Single tensors, beside PyTorch and multiprocessing."""

import multiprocessing
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import tensord
import torch
from timing import MI, ROUNDS, Case, Timer, seconds_of


def statement(code: str, repeats: int, **names: object) -> Timer:
    timer = timeit.Timer(code, globals=names)

    def run() -> float:
        time.sleep(0.02)  # The other side's threads may still be spinning.
        timer.timeit(1)
        return timer.timeit(repeats) / repeats

    return run


def small_cases(store: tensord.Store) -> Iterator[Case]:
    names = {
        "t": store.create(None, 16),
        "x": store.create(None, 16),
        "lock": multiprocessing.Lock(),
        "theirs": torch.zeros(16),
        "y": torch.zeros(16),
    }

    def pair(ours: str, theirs: str) -> Callable[[], tuple[Timer, Timer]]:
        return lambda: (statement(ours, 50_000, **names), statement(theirs, 50_000, **names))

    yield Case(
        "`with t.write(): pass` / `multiprocessing.Lock`",
        1,
        pair("with t.write(): pass", "with lock: pass"),
        "lock in Python / multiprocessing.Lock",
    )
    yield Case(
        "`add_`, 16 elements / PyTorch under that lock",
        3,
        pair("t.add_(x)", "with lock: theirs.add_(y)"),
        "locked add_ of 16 floats / PyTorch",
    )


def shared_memory_cases(store: tensord.Store) -> Iterator[Case]:
    def creating() -> tuple[Timer, Timer]:
        source = np.ones(256 * MI, np.uint8)
        tensord.set_num_threads(2)

        def cold() -> float:
            with tensord.temporary() as empty:
                return seconds_of(lambda: empty.put("x", source))

        def peer() -> float:
            start = time.perf_counter()
            block = SharedMemory(create=True, size=source.nbytes)
            np.ndarray(source.shape, source.dtype, block.buf)[:] = source
            seconds = time.perf_counter() - start
            block.close()
            block.unlink()
            return seconds

        return cold, peer

    title = "cold `put` of 256 MiB, 2 threads / `multiprocessing.shared_memory`"
    yield Case(title, 0, creating, "share 256 MiB / shared_memory")


def report_start_up(store: tensord.Store) -> None:
    code = (
        "import numpy, time; start = time.perf_counter(); import tensord; "
        f"tensord.connect({store.socket!r}); print(time.perf_counter() - start)"
    )
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(ROUNDS)
    )
    print(f"\n`import tensord` and `connect` take {seconds * 1e3:.1f} ms after NumPy (target: 30).")


def tensor_cases(store: tensord.Store) -> Iterator[Case]:
    for cases in (small_cases, shared_memory_cases):
        yield from cases(store)

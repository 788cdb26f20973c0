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

OP_LABELS = {
    ("a.add_(b)", "float32", 1, 2): "add_, 4 MiB of float32 / PyTorch",
    ("a.add_(b)", "bfloat16", 1, 2): "add_, 2 MiB of bfloat16 / PyTorch",
    ("a.add_(b.t())", "float32", 64, 2): "add_, transposed / PyTorch",
}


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


def op_case(
    store: tensord.Store, code: str, dtype: str, count: int, threads: int, speedup: float
) -> Case:
    def prepare() -> tuple[Timer, Timer]:
        torch.set_num_threads(threads)
        tensord.set_num_threads(threads)
        side = int((count * MI) ** 0.5)
        theirs = [torch.ones(side, side, dtype=getattr(torch, dtype)) for _ in range(2)]
        ours = [store.tensor(tensor) for tensor in theirs]
        repeats = max(1, 100 // count)
        return statement(code, repeats, a=ours[0], b=ours[1]), statement(
            code, repeats, a=theirs[0], b=theirs[1]
        )

    plural = "s" * (threads > 1)
    return Case(
        f"`{code}`, {dtype}, {count} Mi, {threads} thread{plural} / PyTorch",
        speedup,
        prepare,
        OP_LABELS.get((code, dtype, count, threads), ""),
    )


def op_cases(store: tensord.Store) -> Iterator[Case]:
    for dtype, speedup in (("float32", 1.0), ("bfloat16", 1.3)):
        for code in ("a.add_(b)", "a.mul_(b)", "a.lerp_(b, 0.1)"):
            for count in (1, 64):
                for threads in (1, 2):
                    yield op_case(store, code, dtype, count, threads, speedup)
    for threads in (1, 2):
        yield op_case(store, "a.add_(b.t())", "float32", 64, threads, 4)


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
    for cases in (small_cases, op_cases, shared_memory_cases):
        yield from cases(store)

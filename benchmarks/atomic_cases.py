"""Atomic tensors, beside plain ones, PyTorch under a lock, and LMDB."""

import functools
import itertools
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from typing import cast

import lmdb
import numpy as np
import tensord
import torch
from numpy.typing import NDArray
from tensor_cases import statement
from timing import MI, Case, Timer, seconds_of

WIDTH = 128  # Floats in a row, which makes 512 bytes.
TABLE_ROWS = 2 * MI
GRADIENTS = np.ones((4096, WIDTH), np.float32)


def batches() -> Iterator[NDArray[np.int64]]:
    """Enough different ones that their rows are never in the cache."""
    return itertools.cycle(np.random.default_rng(0).integers(TABLE_ROWS, size=(400, 4096)))


def whole_add(store: tensord.Store, operand: str, threads: int) -> tuple[Timer, Timer]:
    tensord.set_num_threads(threads)
    b = store.create(None, 64 * MI, fill=1) if operand == "b" else None
    atomic, plain = (store.create(None, 64 * MI, fill=1, atomic=each) for each in (True, False))
    code = f"a.add_({operand})"
    return statement(code, 3, a=atomic, b=b), statement(code, 3, a=plain, b=b)


def beside_a_copy(store: tensord.Store) -> tuple[Timer, Timer]:
    """With a number, the op moves so few bytes that saving the old ones takes as long again."""
    atomic, _ = whole_add(store, "1", 1)
    a, saved = (store.create(None, 64 * MI, fill=1) for _ in range(2))
    return atomic, statement("saved.copy_(a); a.add_(1)", 3, a=a, saved=saved)


def rows_in_tensord(store: tensord.Store, atomic: bool) -> Timer:
    table = store.create(None, (TABLE_ROWS, WIDTH), fill=1, atomic=atomic)
    return statement("t.index_add_(0, next(rows), g)", 20, t=table, rows=batches(), g=GRADIENTS)


def rows_in_lmdb() -> Timer:
    """A key for each row, on tmpfs and without syncing. The sum is one NumPy call."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        database = lmdb.open(folder, map_size=4 << 30, sync=False, metasync=False, writemap=True)
    row = GRADIENTS[0].tobytes()
    with database.begin(write=True) as transaction:
        items = ((i.to_bytes(8, "big"), row) for i in range(TABLE_ROWS))
        transaction.cursor().putmulti(items, append=True)

    def add(rows: NDArray[np.int64]) -> None:
        keys = np.sort(rows).astype(">u8").view("V8").tolist()
        with database.begin(write=True) as transaction:
            stored = cast("Iterator[bytes]", map(transaction.get, keys))  # Every key is there.
            old = np.frombuffer(b"".join(stored), np.float32)
            new = (old + GRADIENTS.ravel()).view(f"V{len(row)}").tolist()
            transaction.cursor().putmulti(zip(keys, new, strict=True))

    return statement("add(next(rows))", 3, add=add, rows=batches())


def rows_beside(store: tensord.Store, peer: str, threads: int) -> tuple[Timer, Timer]:
    tensord.set_num_threads(threads)
    theirs = rows_in_lmdb() if peer == "LMDB" else rows_in_tensord(store, False)
    return rows_in_tensord(store, True), theirs


def tiny_add(store: tensord.Store, peer: str) -> tuple[Timer, Timer]:
    names = {
        "atomic": store.create(None, 16, atomic=True),
        "plain": store.create(None, 16),
        "x": store.create(None, 16),
        "lock": multiprocessing.Lock(),
        "theirs": torch.zeros(16),
        "y": torch.zeros(16),
    }
    return statement("atomic.add_(x)", 50_000, **names), statement(peer, 50_000, **names)


def recovery(store: tensord.Store, size: int, written: int) -> Timer:
    """From the first look at a killed writer's tensor until it is whole. The sizes are in MiB."""
    tensor = store.create(None, size * MI, "uint8", atomic=True)

    def run() -> float:
        if (child := os.fork()) == 0:
            with tensor[: written * MI].write() as part:
                part.numpy().fill(1)
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        return seconds_of(lambda: tensor.torn)

    return run


def atomic_cases(store: tensord.Store) -> Iterator[Case]:
    def recoveries(ours: tuple[int, int], theirs: tuple[int, int]) -> tuple[Timer, Timer]:
        return recovery(store, *ours), recovery(store, *theirs)

    for operand, threads in itertools.product(("b", "1"), (1, 2)):
        title = (
            f"atomic `a.add_({operand})`, 256 MiB, {threads} thread{'s' * (threads > 1)} / plain"
        )
        yield Case(title, 1 / 1.6, functools.partial(whole_add, store, operand, threads))
    title = "atomic `a.add_(1)`, 256 MiB, 1 thread / a `copy_` of it, and then plain"
    yield Case(title, 0, lambda: beside_a_copy(store))
    title = "atomic `index_add_` of 4,096 rows into 1 GiB"
    yield Case(f"{title}, 1 thread / plain", 1 / 2, lambda: rows_beside(store, "plain", 1))
    yield Case(f"{title}, 2 threads / plain", 1 / 2, lambda: rows_beside(store, "plain", 2))
    yield Case(
        f"{title}, 1 thread / an LMDB transaction",
        15,
        lambda: rows_beside(store, "LMDB", 1),
        "atomic update of 4,096 rows / LMDB",
    )
    title = "atomic `add_`, 16 elements"
    yield Case(f"{title} / plain", 1 / 1.5, lambda: tiny_add(store, "plain.add_(x)"))
    yield Case(
        f"{title} / PyTorch under `multiprocessing.Lock`",
        1,
        lambda: tiny_add(store, "with lock: theirs.add_(y)"),
    )
    title = "atomic: undoing a killed write of"
    yield Case(f"{title} 4 MiB in 1 GiB / in 4 MiB", 0, lambda: recoveries((1024, 4), (4, 4)))
    yield Case(f"{title} 256 MiB / of 64 MiB", 0, lambda: recoveries((256, 256), (256, 64)))

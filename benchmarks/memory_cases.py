"""What large tensors cost in time, and small ones in memory."""

import mmap
import random
import time
from collections.abc import Iterator

import numpy as np
import tensord
import torch
from timing import MI, Case, Timer, seconds_of

STEPS = 30_000
PAUSE = 3  # Seconds: longer than the daemon keeps what is no spare.


def after_a_pause(timer: Timer) -> Timer:
    def run() -> float:
        time.sleep(PAUSE)
        return timer()

    return run


def straight_after_another(timer: Timer) -> Timer:
    """So that it gets the pages which the other has just freed."""

    def run() -> float:
        timer()
        return timer()

    return run


def large_put_cases(store: tensord.Store) -> Iterator[Case]:
    def sharing() -> tuple[torch.Tensor, Timer]:
        torch.set_num_threads(2)
        tensord.set_num_threads(2)
        source = torch.ones(48 * MI)
        return source, straight_after_another(lambda: seconds_of(source.clone().share_memory_))

    def recycled() -> tuple[Timer, Timer]:
        source, theirs = sharing()

        def ours() -> float:
            with tensord.temporary() as empty:
                return seconds_of(lambda: empty.put("x", source))

        return straight_after_another(ours), theirs

    def untouched() -> tuple[Timer, Timer]:
        """A virtual machine may hand free huge pages back to its host, and pays to get them again.

        So this side first takes those that were freed lately, and then frees none.
        """
        source, theirs = sharing()
        kept = [store.create(None, 2048 * MI, "uint8")]
        return lambda: seconds_of(lambda: kept.append(store.put(None, source))), theirs

    def warm() -> tuple[Timer, Timer]:
        tensord.set_num_threads(1)
        source, target = np.ones(64 * MI, np.float32), np.ones(64 * MI, np.float32)
        return (
            straight_after_another(lambda: seconds_of(lambda: store.put(None, source))),
            lambda: seconds_of(lambda: np.copyto(target, source)),
        )

    yield Case(
        "cold `put` of 192 MiB, 2 threads / `share_memory_()`, both into pages just freed",
        3,
        recycled,
        "share 192 MiB / torch's share_memory_",
    )
    yield Case(
        "cold `put` of 192 MiB into pages long free / `share_memory_()` into pages just freed",
        1,
        untouched,
    )
    yield Case("`put` from the warm pool, 1 thread / `numpy.copyto`", 0.8, warm)


def mix(largest: int) -> float:
    """The highest ratio of used memory to twice what is alive plus a page for each survivor.

    That is over a long life of creates, overwrites and deletes.
    """
    rng = random.Random(0)
    sizes: dict[str, int] = {}
    unnamed: dict[str, tensord.Tensor] = {}
    worst = 0.0
    with tensord.temporary() as store:
        for step in range(1, STEPS + 1):
            # One in fifty is never touched again, and half have no name.
            number = step + 1000 if rng.random() < 0.02 else rng.randrange(1000)
            key, is_named = str(number), number % 2 == 0
            if key in sizes and rng.random() < 0.4:
                del sizes[key]
                if is_named:
                    store.delete(key)
                else:
                    del unnamed[key]
            else:
                sizes[key] = int(largest ** rng.random())
                values = np.ones(sizes[key], "uint8")
                if is_named:
                    store.put(key, values, overwrite=True)
                else:
                    unnamed[key] = store.tensor(values)
            if step % 1000 == 0:
                allowed = sum(2 * size + mmap.PAGESIZE for size in sizes.values())
                worst = max(worst, store.status().used_bytes / allowed)
    return worst


def report_small_tensors() -> None:
    for largest in (64, 8 << 10, 256 << 10):
        print(
            f"A random mix of tensors of up to {largest:,} bytes uses at most {mix(largest):.2f} "
            "of twice what is alive plus a page each (target: 1)."
        )


if __name__ == "__main__":
    report_small_tensors()

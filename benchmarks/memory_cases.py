"""What small tensors cost in memory, after a long life of creates, overwrites and deletes."""

import mmap
import random

import numpy as np
import tensord

STEPS = 30_000


def mix(largest: int) -> float:
    """The highest ratio of used memory to twice what is alive plus a page for each survivor."""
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

"""Workers train one embedding table with Adagrad, and are killed at random. No step is half made.

The table, the optimizer's state and the count of steps are one atomic bundle. A step's number
decides its batch, so replaying the committed steps in one process must give the same bits.
"""

import multiprocessing
import random
import time

import numpy as np
import tensord
from numpy.typing import NDArray

ITEMS, WIDTH, BATCH = 20_000, 32, 1024
WORKERS, STEPS = 3, 1500

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]


def initial_state() -> dict[str, NDArray[np.float32 | np.int64]]:
    table = np.random.default_rng(0).standard_normal((ITEMS, WIDTH), np.float32)
    table /= 10
    return {
        "table": table,
        "squares": np.full((ITEMS, WIDTH), 1e-2, np.float32),
        "step": np.zeros((), np.int64),
    }


def errors_on(table: Floats, step: int) -> tuple[Rows, Rows, Floats]:
    """Items are in 10 groups. The product of two should be 1 within a group, and 0 otherwise."""
    rng = np.random.default_rng(step)
    left, right = rng.integers(ITEMS, size=(2, BATCH))
    right[::2] += left[::2] % 10 - right[::2] % 10
    products = (table[left] * table[right]).sum(axis=1)
    return left, right, products - (left % 10 == right % 10)


def adagrad(table: Floats, squares: Floats, step: int) -> tuple[Rows, Floats, Floats]:
    """The rows that this step changes, and what it adds to them in the table and in the squares."""
    left, right, errors = errors_on(table, step)
    rows = np.concatenate([left, right])
    gradients = np.tile(errors, 2)[:, None] * table[np.concatenate([right, left])]
    return rows, -0.1 * gradients / np.sqrt(squares[rows] + gradients**2), gradients**2


def train(store: tensord.Store) -> None:
    table, squares, step = store.bundle("run", readonly=False).values()
    while True:
        with step.write():  # The transaction. It saves only the rows that its ops touch.
            if int(step) == STEPS:
                return
            rows, to_table, to_squares = adagrad(table.numpy(), squares.numpy(), int(step))
            table.index_add_(0, rows, to_table)
            squares.index_add_(0, rows, to_squares)
            step.add_(1)


def replay() -> tuple[Floats, Floats]:
    table, squares, _ = (np.asarray(array, np.float32) for array in initial_state().values())
    for step in range(STEPS):
        rows, to_table, to_squares = adagrad(table, squares, step)
        np.add.at(table, rows, to_table)
        np.add.at(squares, rows, to_squares)
    return table, squares


def main() -> None:
    with tensord.temporary() as store:
        store.publish("run", initial_state(), atomic=True, undo_bytes="1MiB")
        run = store.bundle("run")
        before = np.mean(errors_on(run["table"].numpy(), STEPS)[2] ** 2)

        def start() -> multiprocessing.process.BaseProcess:
            worker = multiprocessing.get_context("fork").Process(target=train, args=(store,))
            worker.start()
            return worker

        workers, kills = [start() for _ in range(WORKERS)], 0
        while int(run["step"]) < STEPS:
            time.sleep(random.uniform(0, 0.02))
            victim = workers.pop(random.randrange(WORKERS))
            victim.kill()
            victim.join()
            workers.append(start())
            kills += 1
        for worker in workers:
            worker.join()
        trained = run.state()

    after = np.mean(errors_on(trained["table"], STEPS)[2] ** 2)
    print(f"{STEPS} steps and {kills} kills: the loss fell from {before:.3f} to {after:.3f}")
    if not all(map(np.array_equal, replay(), (trained["table"], trained["squares"]))):
        raise SystemExit("the result differs from a replay of the steps")
    print("the table and its Adagrad state equal a replay, bit for bit")


if __name__ == "__main__":
    main()

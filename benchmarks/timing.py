"""What the Python benchmarks are made of."""

import time
from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 11
MI = 2**20

Timer = Callable[[], float]  # Runs a round, and returns the seconds for one operation.


@dataclass
class Case:
    title: str
    speedup: float  # The least that meets the target.
    prepare: Callable[[], tuple[Timer, Timer]]  # Ours, then the peer's.


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    _result = action()  # Freeing it is not timed.
    return time.perf_counter() - start

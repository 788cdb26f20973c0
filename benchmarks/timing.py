"""What the Python benchmarks are made of."""

import statistics
import time
from collections.abc import Callable, Iterable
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


def format_time(seconds: float) -> str:
    scale, unit = (1e9, "ns") if seconds < 1e-6 else (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.1f} {unit}"


def report(cases: Iterable[Case]) -> None:
    """Times each pair in alternating rounds, and prints the ratio of the medians."""
    print("| Case | tensord | Peer | Speed-up | Target |\n|---|---|---|---|---|")
    for case in cases:
        timers = case.prepare()
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        verdict = "met" if theirs / ours >= case.speedup else "MISSED"
        cells = [case.title, format_time(ours), format_time(theirs), f"{theirs / ours:.2f}"]
        print("| " + " | ".join([*cells, f"{case.speedup:.2f}: {verdict}"]) + " |", flush=True)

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
    target: float  # The least speed-up that meets it, or 0 if there is none.
    prepare: Callable[[], tuple[Timer, Timer]]  # Ours, then the peer's.
    label: str = ""  # If set, the row is in the chart under this.


@dataclass
class Row:
    title: str
    ours: float
    theirs: float
    target: float
    label: str

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    _result = action()  # Freeing it is not timed.
    return time.perf_counter() - start


def format_time(seconds: float) -> str:
    scale, unit = (1e9, "ns") if seconds < 1e-6 else (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.1f} {unit}"


def measure(case: Case) -> Row:
    """The medians of alternating rounds."""
    timers = case.prepare()
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    return Row(case.title, ours, theirs, case.target, case.label)


def report(rows: Iterable[Row]) -> list[Row]:
    """Prints each as it comes."""
    print("| Case | tensord | Peer | Speed-up | Target |\n|---|---|---|---|---|")
    printed = []
    for row in rows:
        verdict = f"{row.target:.2f}: {'met' if row.speedup >= row.target else 'MISSED'}"
        cells = [row.title, format_time(row.ours), format_time(row.theirs), f"{row.speedup:.2f}"]
        print("| " + " | ".join([*cells, verdict if row.target else ""]) + " |", flush=True)
        printed.append(row)
    return printed

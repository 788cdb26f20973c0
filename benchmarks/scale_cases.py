"""A million names in one daemon, beside a thousand in another."""

import contextlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensord
from timing import ROUNDS, format_time

VALUE = np.ones(16, np.float32)
CALLS = 500  # Of each kind in a round.


class Daemon:
    def __init__(self, program: str, socket: str, count: int) -> None:
        self.command = [program, "--socket", socket, "--log-level", "error"]
        self.names = [f"layers.{i}.weight" for i in range(count)]
        self.process = subprocess.Popen(self.command)
        while not Path(socket).exists():
            time.sleep(0.01)
        self.store = tensord.connect(socket, timeout=60)
        self.empty_bytes = self.resident_bytes()
        for start in range(0, count, 10_000):
            self.store.put_many(dict.fromkeys(self.names[start : start + 10_000], VALUE))

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) * 1024

    def bytes_a_name(self) -> float:
        return (self.resident_bytes() - self.empty_bytes) / len(self.names)

    def time_calls(self, among: int | None = None) -> list[float]:
        """Of open, delete and put, on random names among the first so many. No tensor is kept."""
        chosen = [self.names[i] for i in random.sample(range(among or len(self.names)), CALLS)]

        def time_of(call: Callable[[str], object]) -> float:
            start = time.perf_counter()
            for name in chosen:
                call(name)
            return (time.perf_counter() - start) / CALLS

        store = self.store
        return [time_of(store.open), time_of(store.delete), time_of(lambda n: store.put(n, VALUE))]

    def restart(self) -> float:
        self.process.kill()
        self.process.wait()
        start = time.perf_counter()
        self.process = subprocess.Popen(self.command)
        self.store.open(self.names[-1])
        return time.perf_counter() - start


@contextlib.contextmanager
def daemon_with(program: str, count: int) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(program, f"{folder}/tensord.sock", count)
        try:
            yield daemon
        finally:
            daemon.store.shutdown(purge=True)
            daemon.process.wait()


def report_scale(program: str) -> None:
    with daemon_with(program, 1000) as few, daemon_with(program, 1_000_000) as many:
        rounds = [
            few.time_calls() + many.time_calls() + many.time_calls(1000) for _ in range(ROUNDS)
        ]
        times = [statistics.median(each) for each in zip(*rounds, strict=True)]
        print(
            "\n| Call | Among 1,000 | Among 1,000,000 | Ratio (target: 1.5) | On 1,000 of those |"
        )
        print("|---|---|---|---|---|")
        for i, call in enumerate(("open", "delete", "put")):
            low, high, warm = times[i::3]
            cells = format_time(low), format_time(high), f"{high / low:.2f}", f"{warm / low:.2f}"
            print(f"| `{call}` | " + " | ".join(cells) + " |")
        before, seconds = many.bytes_a_name(), many.restart()
        print(
            f"\nThe daemon takes {before:.0f} B for each of the million, and "
            f"{many.bytes_a_name():.0f} B after a restart (target: 1,024). "
            f"The restart takes {seconds:.1f} s (target: 10)."
        )

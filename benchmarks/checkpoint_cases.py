"""Saving and resuming a training state of 512 MiB, with a daemon that writes it to disk."""

import contextlib
import ctypes
import functools
import mmap
import os
import random
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensord
import torch
from memory_cases import straight_after_another
from timing import MI, ROUNDS, Row, Timer, format_time, seconds_of
from torch import nn
from torch.distributed.checkpoint.state_dict_saver import async_save

STATE_BYTES = 512 * MI
LARGE_BYTES = 4096 * MI
WIDTH = 512
DISK = "build"  # /tmp may be a tmpfs.


class Daemon:
    """One with a data folder, beside which the peers put their files."""

    def __init__(self, program: str, sockets: str, disk: str) -> None:
        self.disk, self.socket = Path(disk).absolute(), Path(sockets, "tensord.sock")
        self.command = [program, "--socket", str(self.socket), "--log-level", "error"]
        self.start()

    def start(self) -> None:
        self.socket.unlink(missing_ok=True)
        self.process = subprocess.Popen([*self.command, "--data-dir", self.disk / "data"])
        while self.process.poll() is None and not self.socket.exists():
            time.sleep(0.01)
        self.store = tensord.connect(self.socket, timeout=60)

    def purge(self) -> None:
        self.store.shutdown(purge=True)
        self.process.wait()

    def peak_bytes(self, reset: bool = False) -> int:
        """Of its resident memory, with any shared memory that it maps."""
        if reset:
            Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextlib.contextmanager
def daemon_on_disk(program: str) -> Iterator[Daemon]:
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", DISK], text=True)
    if kind.strip() in ("tmpfs", "ramfs"):
        raise SystemExit(f"the checkpoints' rows need a disk, but {DISK}/ is in memory")
    with tempfile.TemporaryDirectory() as sockets, tempfile.TemporaryDirectory(dir=DISK) as disk:
        daemon = Daemon(program, sockets, disk)
        try:
            yield daemon
        finally:
            daemon.purge()


class Job:
    """A transformer with AdamW, whose weights and two moments make up STATE_BYTES."""

    def __init__(self) -> None:
        self.model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 8) for _ in range(14)))
        rest = STATE_BYTES // 12 - sum(weight.numel() for weight in self.model.parameters())
        self.model.append(nn.Embedding(rest // WIDTH, WIDTH))
        for weight in self.model.parameters():
            weight.grad = torch.randn_like(weight)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 1000)
        self.optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": {"python": random.getstate(), "torch": torch.get_rng_state()},
            "step": 1,
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        random.setstate(state["random"]["python"])
        torch.set_rng_state(state["random"]["torch"])


def tensors_in(state: object) -> list[torch.Tensor]:
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Checkpoints:
    """Each method gives our timer, and then the peers' in the order of their titles in GROUPS."""

    def __init__(self, daemon: Daemon, tmpfs: str, pause: float) -> None:
        torch.set_num_threads(2)
        tensord.set_num_threads(2)
        self.daemon, self.tmpfs, self.pause = daemon, Path(tmpfs), pause
        self.job = Job()
        self.file = daemon.disk / "run.pt"
        torch.save(self.job.state(), self.file)
        for _ in range(4):  # Until the name has its versions and its spare.
            self.save()
        daemon.store.flush("run")

    def paused(self, timer: Timer) -> Timer:
        def run() -> float:
            time.sleep(self.pause)
            return timer()

        return run

    def save(self) -> float:
        state = self.job.state()
        return seconds_of(lambda: self.daemon.store.publish("run", state, keep=2, persist=True))

    def save_and_flush(self) -> float:
        """The write is not timed, but must not run on into a peer's turn."""
        seconds = self.save()
        self.daemon.store.flush("run")
        return seconds

    def plain_copy(self) -> Timer:
        pairs = [(source.clone(), source) for source in tensors_in(self.job.state())]
        return lambda: seconds_of(lambda: [target.copy_(source) for target, source in pairs])

    def saving(self) -> list[Timer]:
        state = self.job.state()
        warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")

        def to_tmpfs() -> float:
            return seconds_of(lambda: torch.save(state, self.tmpfs / "run.pt"))

        def asynchronously() -> float:
            start = time.perf_counter()
            written: Any = async_save(state, checkpoint_id=self.tmpfs / "dcp", no_dist=True)
            seconds = time.perf_counter() - start
            written.result()
            return seconds

        timers = self.save_and_flush, self.plain_copy(), to_tmpfs, asynchronously
        return [self.paused(timer) for timer in timers]

    def saving_at_first(self) -> list[Timer]:
        """Both sides free their memory before the pause."""
        state, store, file = self.job.state(), self.daemon.store, self.tmpfs / "first.pt"

        def ours() -> float:
            seconds = seconds_of(lambda: store.publish("first", state, keep=2, persist=True))
            store.delete("first")
            return seconds

        def theirs() -> float:
            seconds = seconds_of(lambda: torch.save(state, file))
            file.unlink()
            return seconds

        store.delete("run")  # Or its spare would be used.
        return [self.paused(ours), self.paused(theirs)]

    def saving_during_a_write(self) -> list[Timer]:
        def ours() -> float:
            self.save()
            return self.save_and_flush()

        return [ours, self.plain_copy()]

    def writing(self) -> list[Timer]:
        data = np.random.default_rng(0).bytes(STATE_BYTES)

        def ours() -> float:
            self.save()
            return seconds_of(lambda: self.daemon.store.flush("run"))

        def theirs() -> None:
            with open(self.daemon.disk / "new", "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            os.replace(file.name, self.daemon.disk / "old")

        return [ours, straight_after_another(lambda: seconds_of(theirs))]

    def loaders(self) -> list[Callable[[], Any]]:
        return [lambda: self.daemon.store.bundle("run").state(), lambda: torch.load(self.file)]

    def as_a_new_process(self, action: Callable[[], object], pause: float = 0) -> float:
        """Which has no optimizer's state, and no freed memory for malloc to use again."""
        self.job.optimizer.state.clear()
        ctypes.CDLL(None).malloc_trim(0)
        time.sleep(pause)
        return seconds_of(action)

    def each_straight_after_another(self, actions: list[Callable[[], Any]]) -> list[Timer]:
        timers = (functools.partial(self.as_a_new_process, action) for action in actions)
        return [straight_after_another(timer) for timer in timers]

    def loading(self) -> list[Timer]:
        return self.each_straight_after_another(self.loaders())

    def loading_after_a_pause(self) -> list[Timer]:
        """Free huge pages may have gone back to a virtual machine's host, unlike small ones."""

        def floor() -> object:
            return torch.from_numpy(np.empty(STATE_BYTES, np.uint8)).fill_(1)

        actions = *self.loaders(), floor
        return [functools.partial(self.as_a_new_process, f, self.pause) for f in actions]

    def loading_into_pages_long_free(self) -> list[Timer]:
        def timed(load: Callable[[], Any]) -> float:
            ctypes.CDLL(None).malloc_trim(0)
            time.sleep(self.pause)
            # This takes the pages that were freed lately, and the small ones.
            with mmap.mmap(-1, 2048 * MI, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
                return seconds_of(load)

        return [functools.partial(timed, load) for load in self.loaders()]

    def resuming(self) -> list[Timer]:
        def resume(load: Callable[[], Any]) -> None:
            self.job.resume(load())

        return self.each_straight_after_another(
            [functools.partial(resume, load) for load in self.loaders()]
        )

    def resuming_and_a_step(self) -> list[Timer]:
        """A mapped file puts its costs off until the step."""

        def resume(load: Callable[[], Any]) -> None:
            self.job.resume(load())
            self.job.optimizer.step()

        loaders = self.loaders()[0], lambda: torch.load(self.file, mmap=True)
        return self.each_straight_after_another([functools.partial(resume, f) for f in loaders])

    def loading_from_disk(self) -> list[Timer]:
        def cold(load: Callable[[], Any]) -> float:
            self.daemon.purge()
            self.daemon.start()
            drop_from_page_cache(self.daemon.disk)
            return self.as_a_new_process(load, self.pause)

        return [functools.partial(cold, load) for load in self.loaders()]


SAVE = "checkpoint: the stall of a save"
STATE = "checkpoint: `state()`"
RESUME = "checkpoint: the whole resume"
# The rows of a group share their rounds. Each has a title and a target.
GROUPS: dict[Callable[[Checkpoints], list[Timer]], dict[str, float]] = {
    Checkpoints.saving: {
        f"{SAVE} / `copy_` of each tensor into touched memory": 0.8,
        f"{SAVE} / `torch.save` to tmpfs": 4,
        f"{SAVE} / that of `dcp.async_save`": 1,
    },
    Checkpoints.saving_at_first: {
        "checkpoint: a name's first save / `torch.save` to a new file on tmpfs": 0
    },
    Checkpoints.saving_during_a_write: {
        "checkpoint: a save while the last is being written / those `copy_`s on an idle machine": 0
    },
    Checkpoints.writing: {"checkpoint: the background write / `write`, `fsync` and `rename`": 0},
    Checkpoints.loading: {f"{STATE} / `torch.load`, both into pages just freed": 3},
    Checkpoints.loading_into_pages_long_free: {
        f"{STATE} / `torch.load`, both into pages long free": 3
    },
    Checkpoints.loading_after_a_pause: {
        f"{STATE} after a pause / `torch.load` after one, into whatever pages it gets": 3,
        f"{STATE} after a pause / only filling as many new huge pages after one": 0,
    },
    Checkpoints.resuming: {f"{RESUME} / with `torch.load`": 3},
    Checkpoints.resuming_and_a_step: {f"{RESUME} and a step / with `torch.load(mmap=True)`": 0},
    Checkpoints.loading_from_disk: {
        f"{STATE} from disk, after a purge / `torch.load` from disk": 0
    },
}


def checkpoint_rows(program: str, words: str, pause: float) -> Iterator[Row]:
    for prepare, targets in GROUPS.items():
        if not any(words in title for title in targets):
            continue
        with (
            daemon_on_disk(program) as daemon,
            tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs,
        ):
            timers = prepare(Checkpoints(daemon, tmpfs, pause))
            rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        ours, *peers = (statistics.median(times) for times in zip(*rounds, strict=True))
        for (title, target), theirs in zip(targets.items(), peers, strict=True):
            yield Row(title, ours, theirs, target, "")


def report_checkpoints(program: str, words: str) -> None:
    """The figures that have no peer."""
    if words not in "checkpoint: `rollback`, and the daemon's memory":
        return
    with daemon_on_disk(program) as daemon:
        store = daemon.store
        large = {"bytes": np.broadcast_to(np.arange(MI // 8), (LARGE_BYTES // MI, MI // 8))}
        print("\n| `rollback` of | Median | Worst | Target |\n|---|---|---|---|")
        for title, state in {
            "4 KiB": {"bytes": np.ones(4096, np.uint8)},
            "the training state": Job().state(),
            "4 GiB": large,
            "30,000 members": {f"layers.{i}.weight": np.ones(4) for i in range(30_000)},
        }.items():
            for _ in range(2):
                store.publish("run", state, keep=2, persist=True)
            times = [seconds_of(lambda: store.rollback("run")) for _ in range(ROUNDS)]
            median = statistics.median(times)
            verdict = f"5 ms: {'met' if median < 5e-3 else 'MISSED'}"
            print(f"| {title} | {format_time(median)} | {format_time(max(times))} | {verdict} |")
            store.delete("run")

    with daemon_on_disk(program) as daemon:  # A new one, which has no freed memory to use again.
        before = daemon.peak_bytes(reset=True)
        daemon.store.publish("run", large, persist=True)
        daemon.peak_bytes(reset=True)  # It has mapped the new segment, to ask for huge pages.
        daemon.store.flush("run")
        growth = (daemon.peak_bytes() - before) / MI
    print(
        f"\nWhile it writes 4 GiB, the daemon's memory peaks {growth:.1f} MiB higher (target: 64)."
    )

"""A trainer is killed at random, loses shared memory once, and ends as an unbroken run does.

train() is the part to copy. The rest does the killing and checking, with a daemon of its own. The
argument is the daemon's program, if `tensord` is not on the PATH.
"""

import contextlib
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensord
import torch
import torch._dynamo  # The first optimizer imports it, which would take each trainer seconds.
from torch import nn

SAMPLES, BATCH = 1024, 64
STEPS, SAVE_EVERY = 300, 3
KILLS = 10


def train(store: tensord.Store, name: str, log: Callable[[int, float], None]) -> None:
    """Trains to the end, from the last save if there is one."""
    random.seed(0)
    torch.manual_seed(0)
    shuffler = np.random.default_rng(0)
    points = torch.randn(SAMPLES, 2)
    quadrants = (points[:, 0] > 0) * 2 + (points[:, 1] > 0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    step, batches = 0, np.empty((0, BATCH), np.int64)  # Those that are left of this epoch.

    try:
        state = store.bundle(name).state()
    except tensord.NotFound:
        pass  # This is the first start.
    else:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        random.setstate(state["random"]["python"])
        torch.set_rng_state(state["random"]["torch"])
        shuffler.bit_generator.state = state["random"]["numpy"]
        step, batches = state["step"], state["batches"]

    while step < STEPS:
        if len(batches) == 0:
            batches = shuffler.permutation(SAMPLES).reshape(-1, BATCH)
        rows, batches = batches[0], batches[1:]
        zoomed = points[rows] * random.uniform(0.5, 2)
        loss = nn.functional.cross_entropy(model(zoomed), quadrants[rows])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()
        step += 1
        log(step, loss.item())
        if step % SAVE_EVERY == 0 or step == STEPS:
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "scheduler": scheduler.state_dict(),
                "random": {
                    "python": random.getstate(),
                    "torch": torch.get_rng_state(),
                    "numpy": shuffler.bit_generator.state,
                },
                "step": step,
                "batches": batches,
            }
            store.publish(name, state, keep=2, persist=True)  # The disk is written meanwhile.
    store.flush(name)


class Daemon:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.start()

    def start(self) -> None:
        program, socket = sys.argv[1] if sys.argv[1:] else "tensord", f"{self.folder}/tensord.sock"
        flags = ["--socket", socket, "--data-dir", f"{self.folder}/data", "--log-level", "error"]
        self.process = subprocess.Popen([program, *flags])
        while self.process.poll() is None and not Path(socket).exists():
            time.sleep(0.01)
        self.store = tensord.connect(socket)

    def reboot(self) -> None:
        """Kills it, removes what it has in /dev/shm, and starts it again."""
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
                if (file := descriptor.readlink()).name == "catalog.db":
                    catalog = file.parent
        self.process.kill()
        self.process.wait()
        shutil.rmtree(catalog)
        for segment in catalog.parent.glob(f"{catalog.name}*"):
            segment.unlink()
        Path(self.store.socket).unlink()
        self.start()

    def close(self) -> None:
        self.store.shutdown(purge=True)
        self.process.wait()


def run(store: tensord.Store, name: str, kill_after: int = STEPS) -> dict[int, float]:
    """The losses of one trainer, which is killed in the save or the steps after that one."""
    ours, theirs = multiprocessing.Pipe()

    def log(step: int, loss: float) -> None:
        theirs.send((step, loss))
        theirs.recv()  # So that it cannot run to its end while this process waits for a core.

    trainer = multiprocessing.get_context("fork").Process(target=train, args=(store, name, log))
    trainer.start()
    theirs.close()
    losses: dict[int, float] = {}
    while kill_after not in losses:
        step, losses[step] = ours.recv()
        ours.send(None)
    if kill_after < STEPS:
        time.sleep(random.uniform(0, 0.005))
        trainer.kill()
    trainer.join()
    check(trainer.exitcode == (-9 if kill_after < STEPS else 0), "the trainer failed")
    return losses


def bits(bundle: tensord.Bundle) -> object:
    return bundle.metadata, {key: array.tobytes() for key, array in bundle.numpy().items()}


def check(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Daemon(folder)) as daemon:
        unbroken = run(daemon.store, "unbroken")
        print(f"unbroken, the loss falls from {unbroken[1]:.3f} to {unbroken[STEPS]:.3f}")
        check(unbroken[STEPS] < unbroken[1] / 3, "the model has not learned")

        kills = sorted(random.sample(range(10, STEPS, 10), KILLS))
        safe = flushed = 0  # The steps that are sure to be in memory, and on disk.
        for life, kill_after in enumerate([*kills, STEPS]):
            if life == KILLS // 2:
                daemon.store.flush("run")
                flushed = safe
            elif life == KILLS // 2 + 1:
                daemon.reboot()
                print("shared memory is wiped")
                check(daemon.store.list("run")[0].only_on_disk, "the run is still in memory")
                safe = flushed
            losses = run(daemon.store, "run", kill_after)
            print(
                f"steps {min(losses)} to {kill_after}" + (", and kill -9" if life < KILLS else "")
            )
            check(min(losses) > safe, f"step {safe} had been saved, but was made again")
            check(losses.items() <= unbroken.items(), "the losses differ from the unbroken run's")
            safe = (kill_after - 1) // SAVE_EVERY * SAVE_EVERY

        ours, theirs = (bits(daemon.store.bundle(name)) for name in ("run", "unbroken"))
        check(ours == theirs, "the last state differs from the unbroken run's")
    print("every loss and the whole last state equal the unbroken run's, bit for bit")


if __name__ == "__main__":
    main()

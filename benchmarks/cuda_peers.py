"""Tensors on a GPU, beside PyTorch and the bare copies that bound them.

The argument is the device, by default cuda:0. With cpu it checks only that this program runs.
"""

import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import tensord
import torch
import torch.multiprocessing as multiprocessing
from timing import MI, Case, Timer, measure, report, seconds_of

SKIPPED = 77
TENSORS = 300
context = multiprocessing.get_context("spawn")


def timer(device: str, action: Callable[[], object], repeats: int = 1) -> Timer:
    """Each repeat waits for the GPU, as each of our ops does."""

    def once() -> object:
        result = action()
        if device != "cpu":
            torch.cuda.synchronize()
        return result

    once()
    return lambda: sum(seconds_of(once) for _ in range(repeats)) / repeats


def op_cases(store: tensord.Store, device: str) -> Iterator[Case]:
    def case(dtype: torch.dtype, beside_copy: bool) -> Case:
        def prepare() -> tuple[Timer, Timer]:
            count = 1024 * MI // dtype.itemsize
            a, b = (store.create(None, count, dtype, device, fill=1) for _ in range(2))
            x, y = (torch.ones(count, dtype=dtype, device=device) for _ in range(2))
            ours = timer(device, lambda: a.add_(b), 3)
            if not beside_copy:
                return ours, timer(device, lambda: x.add_(y), 3)
            copy = timer(device, lambda: x.copy_(y), 3)
            return ours, lambda: copy() * 3 / 2  # An add moves three arrays, and a copy two.

        peer = "a copy of as many bytes" if beside_copy else "PyTorch"
        title = f"`a.add_(b)`, 1 GiB of {str(dtype).removeprefix('torch.')} / {peer}"
        return Case(title, 0.9 if beside_copy else 1, prepare)

    for dtype in (torch.float32, torch.bfloat16):
        yield from (case(dtype, True), case(dtype, False))


def attach(store: tensord.Store, device: str, pickles: Any, times: Any) -> None:
    """In another process, which has its context already. With no pickle, it opens the bundle."""
    torch.ones(1, device=device)
    while True:
        pickled = pickles.get()
        load = partial(pickle.loads, pickled) if pickled else lambda: store.bundle("model").torch()
        times.put(seconds_of(load))


def model_cases(store: tensord.Store, device: str, folder: str) -> Iterator[Case]:
    def make_state() -> dict[str, torch.Tensor]:
        return {f"layer.{i}.weight": torch.ones(MI, device=device) for i in range(TENSORS)}

    def attaching() -> tuple[Timer, Timer]:
        state = make_state()
        store.publish("model", state)
        pickles, times = context.SimpleQueue(), context.SimpleQueue()
        context.Process(target=attach, args=(store, device, pickles, times), daemon=True).start()

        def remote(ours: bool) -> float:
            pickles.put(b"" if ours else bytes(ForkingPickler.dumps(state)))
            return float(times.get())

        return lambda: remote(True), lambda: remote(False)

    def loading() -> tuple[Timer, Timer]:
        path = f"{folder}/model.safetensors"
        store.publish("model", make_state())
        store.save("model", path)
        pinned = torch.ones(TENSORS * MI, pin_memory=device != "cpu")
        target = torch.empty(TENSORS * MI, device=device)
        return (
            timer(device, lambda: store.load("model", path, device=device)),
            timer(device, lambda: target.copy_(pinned, non_blocking=True)),
        )

    yield Case(f"attach {TENSORS} tensors / receiving by `torch.multiprocessing`", 10, attaching)
    yield Case("`load` of 1.2 GiB from the page cache / a pinned copy", 0.8, loading)


def main(device: str = "cuda:0") -> None:
    if device != "cpu" and not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
        sys.exit(SKIPPED)
    with tensord.temporary() as store, tempfile.TemporaryDirectory() as folder:
        report(map(measure, [*op_cases(store, device), *model_cases(store, device, folder)]))


if __name__ == "__main__":
    main(*sys.argv[1:])

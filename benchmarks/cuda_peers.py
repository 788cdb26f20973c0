"""Tensors on a GPU, beside PyTorch and the bare copies that bound them."""

import argparse
import pickle
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.reduction import ForkingPickler

import tensord
import torch
import torch.multiprocessing as multiprocessing
from timing import MI, Case, Timer, measure, report, seconds_of

SKIPPED = 77
TENSORS = 300

reader_store: tensord.Store  # In the process that attaches.


def timer(device: str, action: Callable[[], object], repeats: int = 1) -> Timer:
    """Each repeat waits for the GPU, as each of our ops does."""

    def once() -> object:
        result = action()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return result

    once()
    return lambda: sum(seconds_of(once) for _ in range(repeats)) / repeats


def add_case(dtype: torch.dtype, beside_copy: bool, store: tensord.Store, device: str) -> Case:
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


def make_state(device: str) -> dict[str, torch.Tensor]:
    return {f"layer.{i}.weight": torch.ones(MI, device=device) for i in range(TENSORS)}


def start_reader(store: tensord.Store, device: str) -> None:
    global reader_store
    reader_store = store
    torch.ones(1, device=device)  # Making the context is not timed.


def time_attaching() -> float:
    return seconds_of(lambda: reader_store.bundle("model").torch())


def time_receiving(pickled: bytes) -> float:
    return seconds_of(partial(pickle.loads, pickled))


def attach_case(store: tensord.Store, device: str) -> Case:
    def prepare() -> tuple[Timer, Timer]:
        state = make_state(device)
        store.publish("model", state)
        # Unlike a bare queue, it raises if the reader fails or dies.
        spawn = multiprocessing.get_context("spawn")
        reader = ProcessPoolExecutor(1, spawn, start_reader, (store, device))
        return (
            lambda: reader.submit(time_attaching).result(),
            lambda: reader.submit(time_receiving, bytes(ForkingPickler.dumps(state))).result(),
        )

    return Case(f"attach {TENSORS} tensors / receiving by `torch.multiprocessing`", 10, prepare)


def load_case(store: tensord.Store, device: str) -> Case:
    def prepare() -> tuple[Timer, Timer]:
        file = tempfile.NamedTemporaryFile(suffix=".safetensors")  # noqa: SIM115  (The timer has it.)
        store.publish("model", make_state(device))
        store.save("model", file.name)
        pinned = torch.ones(TENSORS * MI, pin_memory=device != "cpu")
        target = torch.empty(TENSORS * MI, device=device)
        return (
            timer(device, lambda: store.load("model", file.name, device=device)),
            timer(device, lambda: target.copy_(pinned, non_blocking=True)),
        )

    return Case("`load` of 1.2 GiB from the page cache / a pinned copy", 0.8, prepare)


def pin_case(store: tensord.Store, device: str) -> Case:
    def prepare() -> tuple[Timer, Timer]:
        pinned, plain = (store.create(None, 256 * MI, fill=1) for _ in range(2))
        if device != "cpu":
            pinned.pin_memory()
        target = torch.empty(256 * MI, device=device)
        return (
            timer(device, partial(target.copy_, pinned.torch(), non_blocking=True)),
            timer(device, partial(target.copy_, plain.torch(), non_blocking=True)),
        )

    return Case("PyTorch's copy of 1 GiB to the GPU, after `pin_memory()` / without it", 0, prepare)


CASES: dict[str, Callable[[tensord.Store, str], Case]] = {
    "float32-copy": partial(add_case, torch.float32, True),
    "float32-torch": partial(add_case, torch.float32, False),
    "bfloat16-copy": partial(add_case, torch.bfloat16, True),
    "bfloat16-torch": partial(add_case, torch.bfloat16, False),
    "attach": attach_case,
    "load": load_case,
    "pin": pin_case,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only checks that this program runs")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all of them")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    arguments = parser.parse_args()
    if arguments.list:
        print(*CASES, sep="\n")
        return
    try:
        torch.empty(0, device=arguments.device)
    except (AssertionError, RuntimeError) as error:  # The first is from a build without CUDA.
        print(f"PyTorch cannot use {arguments.device}: {' '.join(str(error).split())}")
        sys.exit(SKIPPED)
    with tensord.temporary() as store:
        report(measure(CASES[name](store, arguments.device)) for name in arguments.case or CASES)


if __name__ == "__main__":
    main()

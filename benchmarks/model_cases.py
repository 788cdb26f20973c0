"""Whole models: 300 tensors of 500 MB in all."""

import functools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import tensord
import torch
import torch.multiprocessing as multiprocessing
from memory_cases import after_a_pause
from safetensors.torch import load_file, save_file
from timing import Case, Timer, seconds_of

MODEL_BYTES = 500_000_000
context = multiprocessing.get_context("spawn")


def make_state(count: int = 300, total: int = MODEL_BYTES) -> dict[str, torch.Tensor]:
    return {f"layer.{i}.weight": torch.ones(total // 4 // count) for i in range(count)}


@functools.cache
def model_file() -> Any:
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115  (It is for the whole run.)
    save_file(make_state(), file.name)
    return file


def attach(store: tensord.Store, orders: Any, times: Any) -> None:
    """In another process: each way of getting at the model, on request."""
    ways: dict[str, Callable[[Any], object]] = {
        "numpy": lambda name: store.bundle(name).numpy(),
        "torch": lambda name: store.bundle(name).torch(),
        "pickle": pickle.loads,
        "file": load_file,
    }
    for way, source in iter(orders.get, None):
        times.put(seconds_of(functools.partial(ways[way], source)))


def model_cases(store: tensord.Store) -> Iterator[Case]:
    orders, times = context.SimpleQueue(), context.SimpleQueue()

    @functools.cache
    def start() -> None:
        store.publish("model", make_state())
        context.Process(target=attach, args=(store, orders, times), daemon=True).start()

    def remote(way: str, source: object = "model") -> float:
        start()
        orders.put((way, source))
        return float(times.get())

    def by_queue() -> tuple[Timer, Timer]:
        shared = {key: tensor.share_memory_() for key, tensor in make_state().items()}  # type: ignore[no-untyped-call]
        # The pickle travels with the order: sent ahead, it could fill a pipe that nobody reads yet.
        return (
            lambda: remote("numpy"),
            lambda: remote("pickle", bytes(ForkingPickler.dumps(shared))),
        )

    def by_file() -> tuple[Timer, Timer]:
        return lambda: remote("torch"), lambda: remote("file", model_file().name)

    def publishing_again(threads: int) -> tuple[dict[str, torch.Tensor], Timer]:
        tensord.set_num_threads(threads)
        torch.set_num_threads(threads)
        state = make_state()
        store.publish("next", state)
        store.publish("next", state)
        return state, after_a_pause(lambda: seconds_of(lambda: store.publish("next", state)))

    def beside_one_copy() -> tuple[Timer, Timer]:
        source, target = (np.ones(MODEL_BYTES, np.uint8) for _ in range(2))
        return publishing_again(1)[1], lambda: seconds_of(lambda: np.copyto(target, source))

    def beside_torch() -> tuple[Timer, Timer]:
        state, ours = publishing_again(2)
        target = make_state()
        return ours, lambda: seconds_of(lambda: [target[key].copy_(state[key]) for key in state])

    def load() -> tuple[Timer, Timer]:
        path = model_file().name

        def ours() -> float:
            with tensord.temporary() as empty:
                return seconds_of(lambda: empty.load("model", path))

        def theirs() -> object:
            return [tensor.share_memory_() for tensor in load_file(path).values()]  # type: ignore[no-untyped-call]

        return ours, lambda: seconds_of(theirs)

    def scaling() -> tuple[Timer, Timer]:
        def timer(count: int) -> Timer:
            state = make_state(count, count * 4096)
            return lambda: seconds_of(
                lambda: (store.publish("n", state), store.bundle("n").numpy())
            )

        return timer(3000), timer(300)

    yield Case(
        "model: attach as NumPy / receiving by `torch.multiprocessing`",
        30,
        by_queue,
        "attach a model / torch.multiprocessing",
    )
    yield Case(
        "model: attach as torch / `safetensors.torch.load_file`",
        1,
        by_file,
        "attach a model / safetensors",
    )
    again = "model: `publish` again after a pause"
    yield Case(f"{again}, 1 thread / one `numpy.copyto`", 0.8, beside_one_copy)
    yield Case(f"{again}, 2 threads / `copy_` of each tensor", 0.8, beside_torch)
    yield Case(
        "model: cold `load` / `load_file` + `share_memory_()`",
        2,
        load,
        "load a model / safetensors + share_memory_",
    )
    yield Case("model: publish and attach 3,000 small tensors / 300", 1 / 12, scaling)


def proportional_bytes() -> int:
    with open("/proc/self/smaps_rollup") as rollup:
        return int(rollup.read().split("Pss:")[1].split()[0]) * 1024


def read_all(store: tensord.Store, barrier: Any, growth: Any) -> None:
    barrier.wait()
    before = proportional_bytes()
    barrier.wait()
    arrays = store.bundle("model").numpy()
    for array in arrays.values():
        array.max()
    barrier.wait()
    growth.put(proportional_bytes() - before)
    barrier.wait()


def report_memory(store: tensord.Store) -> None:
    store.publish("model", make_state())
    barrier, growth = context.Barrier(4), context.SimpleQueue()
    for _ in range(4):
        context.Process(target=read_all, args=(store, barrier, growth)).start()
    copies = sum(growth.get() for _ in range(4)) / MODEL_BYTES
    print(
        f"Four workers that read a whole model grow by {copies:.3f} copies in PSS (target: 1.05)."
    )

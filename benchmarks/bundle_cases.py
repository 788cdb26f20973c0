"""Bundles of very many members, or with much metadata."""

import copy
import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import safetensors.numpy
import tensord
import torch
from timing import MI, Case, Timer, format_time, seconds_of

FEW, MANY = 3_000, 30_000
MOST_GROWTH = 15
ATTACHED = 200_000

# It prints how much anonymous memory attaching takes, in KiB.
ATTACH = """
import itertools, sys, tensord

def private():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])

store = tensord.connect(sys.argv[1])
before = private()
bundle = store.bundle("many")
values = [bundle[key].numpy().sum() for key in itertools.islice(bundle, 10)]
print(private() - before)
"""


def key_of(i: int) -> str:
    return f"model.layers.{i // 1000}.experts.{i % 1000}.weight"


def bundle_cases(store: tensord.Store) -> Iterator[Case]:
    def many_tensors() -> tuple[Timer, Timer]:
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115  (It lasts as long as the timers.)
        safetensors.numpy.save_file({key_of(i): np.ones(4, "f4") for i in range(40_000)}, file.name)
        return (
            lambda: seconds_of(lambda: store.load("many", file.name)),
            lambda: seconds_of(lambda: safetensors.numpy.load_file(file.name)),
        )

    yield Case("`load` of 40,000 tensors / `safetensors.numpy.load_file`", 1, many_tensors)


def calls_on(store: tensord.Store, state: object, folder: str) -> dict[str, Callable[[], object]]:
    """In an order in which each finds what it needs."""
    calls: dict[str, Callable[[], object]] = {
        "`publish`": lambda: store.publish("many", state),
        "`bundle` and `metadata`": lambda: store.bundle("many").metadata,
        "`numpy`": lambda: store.bundle("many").numpy(),
        "`torch`": lambda: store.bundle("many").torch(),
        "`state`": lambda: store.bundle("many").state(),
        "`read`": lambda: store.bundle("many").read().__enter__(),
        "`pickle`": lambda: pickle.loads(pickle.dumps(store.bundle("many"))),
        "`deepcopy`": lambda: copy.deepcopy(store.bundle("many")),
    }
    for ending in ("safetensors", "npz", "h5", "pt"):
        path = f"{folder}/many.{ending}"
        calls[f"`save`, .{ending}"] = functools.partial(store.save, "many", path)
        calls[f"`load`, .{ending}"] = functools.partial(store.load, "loaded", path)
    return calls


def report_growth(store: tensord.Store) -> None:
    """The best of three, for a nested state of tensors and for one of numbers."""
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for leaf in (lambda: torch.ones(4), lambda: 0.5):
            for count in (FEW, MANY):
                state = {"state": {i: {"mean": leaf()} for i in range(count)}}
                for title, call in calls_on(store, state, folder).items():
                    times.setdefault(title, []).append(min(seconds_of(call) for _ in range(3)))
    print(
        f"\n| Call | {MANY:,} members | over {FEW:,} | {MANY:,} numbers | over {FEW:,} | Target |"
    )
    print("|---|---|---|---|---|---|")
    for title, (few, many, little, much) in times.items():
        growths = many / few, much / little
        verdict = "met" if max(growths) <= MOST_GROWTH else "MISSED"
        cells = [format_time(many), f"{growths[0]:.1f}", format_time(much), f"{growths[1]:.1f}"]
        print("| " + " | ".join([title, *cells, f"{MOST_GROWTH}: {verdict}"]) + " |")


def report_attaching(store: tensord.Store) -> None:
    with store.stage("many", {key_of(i): (4, "float32") for i in range(ATTACHED)}):
        pass
    kibibytes = int(subprocess.check_output([sys.executable, "-c", ATTACH, store.socket]))
    print(
        f"\nAttaching {ATTACHED:,} members and reading ten takes {kibibytes * 1024 / MI:.1f} MiB "
        "of private memory (target: 20)."
    )
    store.delete("many")

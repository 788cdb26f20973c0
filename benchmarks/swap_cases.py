"""Swapping a served model through store.latest: GPT-2, published by another process.

    swap_cases.py [MODEL]

Without a MODEL, such as openai-community/gpt2, it has that one's sizes and downloads nothing.
It also runs in float32, since without instructions for bfloat16 a request alone takes over 100 ms.
"""

import copy
import itertools
import multiprocessing
import statistics
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import tensord
import torch
from timing import format_time

PROMPT = [464]  # One token reads every weight.
SWAPS = 14


class Answer(NamedTuple):
    start: float  # Like all times here, by time.monotonic(), which processes share.
    end: float
    version: int


def serve(store: tensord.Store, config: Any, orders: Connection) -> None:
    """In another process, on one thread for requests."""
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    models: Any = AutoModelForCausalLM
    with torch.device("meta"):
        skeleton = models.from_config(config).eval()
    ready_at, is_ready = {}, threading.Condition()

    def make(bundle: tensord.Bundle) -> tuple[int, torch.nn.Module]:
        model = copy.deepcopy(skeleton)
        bundle.load_into(model)
        with is_ready:
            ready_at[bundle.version] = time.monotonic()
            is_ready.notify()
        return bundle.version, model

    @torch.no_grad()
    def answer() -> Answer:
        start = time.monotonic()
        version, model = live.get()
        model(torch.tensor([PROMPT]))
        return Answer(start, time.monotonic(), version)

    with store.latest("swapped", make) as live:
        answer()
        orders.send(None)
        for is_busy in iter(orders.recv, None):
            answers = []
            if is_busy:
                while not orders.poll():
                    answers.append(answer())
                version = orders.recv()
                while version is not None and answers[-1].version != version:
                    answers.append(answer())
            else:  # One request, as soon as it would get the new version.
                version = orders.recv()
                with is_ready:
                    is_ready.wait_for(lambda version=version: version in ready_at)  # type: ignore[misc]
                while live.version != version:
                    time.sleep(0)
                answers.append(answer())
            orders.send((answers, ready_at))


def report_swaps(store: tensord.Store, source: str | None = None) -> None:
    for dtype in torch.bfloat16, torch.float32:
        report_swaps_in(dtype, store, source)


def report_swaps_in(dtype: torch.dtype, store: tensord.Store, source: str | None) -> None:
    import transformers

    models: Any = transformers.AutoModelForCausalLM
    if source is None:
        model = models.from_config(transformers.AutoConfig.for_model("gpt2"), dtype=dtype)
    else:
        model = models.from_pretrained(source, dtype=dtype)
    tensord.set_num_threads(1)  # The server needs a core.
    store.publish("swapped", model)
    store.publish("unwatched", model)
    context = multiprocessing.get_context("spawn")
    server, theirs = context.Pipe()
    process = context.Process(target=serve, args=(store, model.config, theirs), daemon=True)
    process.start()
    server.recv()

    def publish(name: str, is_busy: bool) -> tuple[float, int, list[Answer], dict[int, float]]:
        server.send(is_busy)
        time.sleep(next(pauses))
        version = store.publish(name, model)
        published_at = time.monotonic()
        if is_busy:
            time.sleep(0.25)
        server.send(version if name == "swapped" else None)
        answers, ready_at = server.recv()
        return published_at, version, answers, ready_at

    pauses = itertools.cycle(0.05 + 0.007 * i for i in range(7))  # At every phase of a request.
    ready: list[float] = []
    first_answer: dict[bool, list[float]] = {False: [], True: []}
    requests: dict[str, list[float]] = {"swapped": [], "unwatched": []}
    for _ in range(SWAPS):
        for name, is_busy in ("swapped", False), ("swapped", True), ("unwatched", True):
            published_at, version, answers, ready_at = publish(name, is_busy)
            if is_busy:
                requests[name] += [each.end - each.start for each in answers]
            else:
                ready.append(ready_at[version] - published_at)
            if name == "swapped":
                ends = (each.end for each in answers if each.version == version)
                first_answer[is_busy].append(next(ends) - published_at)
    server.send(None)
    process.join()
    store.delete("swapped")
    store.delete("unwatched")

    print(f"\n| GPT-2 in {dtype}, one token | Median | Slowest |\n|---|---|---|")
    for title, times in (
        ("from `publish` to the new model being ready", ready),
        ("to its first answer, in an idle server (target: 100 ms)", first_answer[False]),
        ("to its first answer, with requests back to back (target: 100 ms)", first_answer[True]),
        ("a request, during swaps", requests["swapped"]),
        ("a request, while another name is published", requests["unwatched"]),
    ):
        print(f"| {title} | {format_time(statistics.median(times))} | {format_time(max(times))} |")


if __name__ == "__main__":
    with tensord.temporary() as temporary:
        report_swaps(temporary, *sys.argv[1:2])

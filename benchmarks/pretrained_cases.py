"""from_pretrained beside transformers' own, on GPT-2 with its weights converted to bfloat16.

Each round is a new process that has made its imports, and ends with its first forward pass. That
is of one token, which reads every weight.
"""

import functools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensord
import torch
import transformers
from model_cases import proportional_bytes
from timing import Case, Timer, seconds_of
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

WORKERS = 4
context = multiprocessing.get_context("forkserver")
LATE_IMPORTS = [f"tensord._{name}" for name in ("transformers", "torch", "leaves", "rebuild")]
context.set_forkserver_preload(["pretrained_cases", *LATE_IMPORTS])
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


@functools.cache
def model_folder() -> tempfile.TemporaryDirectory[str]:
    """The sizes and the float32 file of openai-community/gpt2, without the download."""
    folder = tempfile.TemporaryDirectory()
    GPT2LMHeadModel(GPT2Config()).save_pretrained(folder.name)
    return folder


def load(folder: str, store: tensord.Store | None) -> Any:
    """Without a store, the model is transformers' own."""
    if store is None:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return tensord.from_pretrained(AutoModelForCausalLM, folder, dtype=torch.bfloat16, store=store)


def forward(model: Any) -> Any:
    with torch.inference_mode():
        model(torch.tensor([[464]]))
    return model


class Times(NamedTuple):
    to_return: float
    to_answer: float
    second_pass: float


def time_answer(folder: str, store: tensord.Store | None, results: Any) -> None:
    start = time.perf_counter()
    model = load(folder, store)
    returned = time.perf_counter()
    forward(model)
    answered = time.perf_counter()
    results.put(Times(returned - start, answered - start, seconds_of(lambda: forward(model))))


def in_a_new_process(store: tensord.Store | None) -> Times:
    results = context.Queue()
    process = context.Process(target=time_answer, args=(model_folder().name, store, results))
    process.start()
    process.join()
    times: Times = results.get(timeout=10)
    return times


def pretrained_cases(store: tensord.Store) -> Iterator[Case]:
    def timer(where: tensord.Store | None, part: str) -> Timer:
        return lambda: float(getattr(in_a_new_process(where), part))

    def later(ours: str, theirs: str) -> tuple[Timer, Timer]:
        in_a_new_process(store)
        return timer(store, ours), timer(None, theirs)

    def first() -> float:
        with tensord.temporary() as empty:
            return in_a_new_process(empty).to_answer

    again, whole = "pretrained: a later `from_pretrained`", "to its first forward pass"
    yield Case(f"{again}, {whole} / transformers' own", 3, lambda: later("to_answer", "to_answer"))
    yield Case(f"{again}, alone / transformers' own", 0, lambda: later("to_return", "to_return"))
    yield Case(
        f"{again}, {whole} / only a forward pass", 0, lambda: later("to_answer", "second_pass")
    )
    yield Case(
        f"pretrained: the first `from_pretrained`, {whole} / transformers' own",
        1 / 1.3,
        lambda: (first, timer(None, "to_answer")),
    )


def weights_proportional_bytes(model: Any) -> int:
    """Of the mappings that its parameters lie in."""
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    total, is_counted = 0, False
    with open("/proc/self/smaps") as smaps:
        for first, second, *_ in map(str.split, filter(lambda line: " " in line.strip(), smaps)):
            if not first.endswith(":"):
                start, end = (int(text, 16) for text in first.split("-"))
                is_counted = any(start <= address < end for address in addresses)
            elif first == "Pss:" and is_counted:
                total += int(second) * 1024
    return total


def serve(folder: str, store: tensord.Store | None, barrier: Any, results: Any) -> None:
    before = proportional_bytes()
    model = forward(load(folder, store))
    barrier.wait()
    size = sum(parameter.nbytes for parameter in model.parameters())
    results.put((weights_proportional_bytes(model) / size, proportional_bytes() - before))
    barrier.wait()


def report_pretrained_memory() -> None:
    with tensord.temporary() as empty:
        for who, store in (("tensord's", empty), ("transformers' own", None)):
            barrier, results = context.Barrier(WORKERS), context.SimpleQueue()
            arguments = model_folder().name, store, barrier, results
            workers = [context.Process(target=serve, args=arguments) for _ in range(WORKERS)]
            for worker in workers:
                worker.start()
            copies, growth = map(sum, zip(*(results.get() for _ in workers), strict=True))
            for worker in workers:
                worker.join()
            target = " (target: 1.05)" if store else ""
            print(
                f"With {who} from_pretrained, four workers' weights are {copies:.3f} copies in "
                f"PSS{target}, and in all they grow by {growth / 1e6:.0f} MB."
            )

"""from_pretrained beside transformers' own, on GPT-2 with its weights converted to bfloat16.

Each round is a new process that has made its imports, and ends with its first forward pass.
"""

import functools
import multiprocessing
import tempfile
from collections.abc import Iterator
from typing import Any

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


def answer(folder: str, store: tensord.Store | None) -> Any:
    """Returns the model, which without a store is transformers' own."""
    if store is None:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    else:
        model = tensord.from_pretrained(
            AutoModelForCausalLM, folder, dtype=torch.bfloat16, store=store
        )
    with torch.inference_mode():
        model(torch.arange(8)[None])
    return model


def time_answer(folder: str, store: tensord.Store | None, times: Any) -> None:
    times.put(seconds_of(lambda: answer(folder, store)))


def in_a_new_process(store: tensord.Store | None) -> float:
    times = context.Queue()
    process = context.Process(target=time_answer, args=(model_folder().name, store, times))
    process.start()
    process.join()
    return float(times.get(timeout=10))


def pretrained_cases(store: tensord.Store) -> Iterator[Case]:
    def theirs() -> float:
        return in_a_new_process(None)

    def later() -> tuple[Timer, Timer]:
        in_a_new_process(store)
        return lambda: in_a_new_process(store), theirs

    def first() -> float:
        with tensord.temporary() as empty:
            return in_a_new_process(empty)

    peer = "to its first forward pass / transformers' own"
    yield Case(f"pretrained: a later `from_pretrained`, {peer}", 3, later)
    yield Case(f"pretrained: the first `from_pretrained`, {peer}", 1 / 1.3, lambda: (first, theirs))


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
    model = answer(folder, store)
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

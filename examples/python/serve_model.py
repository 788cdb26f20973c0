"""Several workers serve a language model from one copy of its weights.

One is killed, and comes back without reading the file. Then new weights are published while they
serve. Every answer is checked against an ordinary load.

    serve_model.py [FOLDER]

FOLDER has a causal model's config.json and safetensors, such as distilbert/distilgpt2's. Without
it, a small untrained model is made.
"""

import copy
import multiprocessing
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import tensord
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config

WORKERS = 3
PROMPT = [464, 3139, 286, 4881, 318]
Models: Any = AutoModelForCausalLM


def answer(model: torch.nn.Module, prompt: list[int]) -> list[float]:
    """The logits of the next token."""
    torch.set_num_threads(1)
    with torch.no_grad():
        logits: list[float] = model.eval()(torch.tensor([prompt])).logits[0, -1].tolist()
    return logits


def serve(store: tensord.Store, config: object, client: Connection) -> None:
    with torch.device("meta"):  # No memory of its own.
        skeleton = Models.from_config(config)

    def make(weights: tensord.Bundle) -> tuple[int, torch.nn.Module]:
        model = copy.deepcopy(skeleton)
        weights.load_into(model, strict=False)  # Older files also hold attention masks.
        return weights.version, model

    def reply(prompt: list[int]) -> tuple[int, list[float]]:
        version, model = live.get()  # It is this request's to the end.
        return version, answer(model, prompt)

    with store.latest("model", make) as live:
        for prompt in iter(client.recv, None):
            client.send(reply(prompt))


class Worker:
    def __init__(self, store: tensord.Store, config: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(store, config, theirs), daemon=True)
        self.process.start()


def check(workers: list[Worker], answers: dict[int, list[float]], when: str) -> set[int]:
    """Returns the versions that have answered."""
    replies = [worker.pipe.recv() for worker in workers]
    if any(logits != answers.get(version) for version, logits in replies):
        raise SystemExit(f"{when}: an answer differs from an ordinary load's")
    print(f"{when}: identical answers from versions {[version for version, _ in replies]}")
    return {version for version, _ in replies}


def ask(workers: list[Worker]) -> list[Worker]:
    for worker in workers:
        worker.pipe.send(PROMPT)
    return workers


def main(folder: str) -> None:
    config = AutoConfig.from_pretrained(folder)
    ordinary = Models.from_pretrained(folder)
    with tensord.temporary() as store:
        answers = {store.load("model", folder): answer(ordinary, PROMPT)}
        workers = [Worker(store, config) for _ in range(WORKERS)]
        check(ask(workers), answers, "loaded")
        print(f"{WORKERS} workers share {store.status().used_bytes / 2**20:.0f} MiB")

        workers[0].process.kill()
        workers[0] = Worker(store, config)  # It is never told where the file is.
        check(ask(workers), answers, "after a kill")

        with torch.no_grad():
            for parameter in ordinary.parameters():
                parameter.mul_(1.01)
        expected = answer(ordinary, PROMPT)
        ask(workers)
        version = store.publish("model", ordinary)
        answers[version] = expected
        while check(workers, answers, "during the swap") != {version}:
            ask(workers)
        check(ask(workers), {version: expected}, "after it")
        for worker in workers:
            worker.pipe.send(None)
            worker.process.join()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as made:
            small: Any = GPT2Config
            Models.from_config(small(n_layer=2, n_head=2, n_embd=32)).save_pretrained(made)
            main(made)

"""Trains a classifier of two spirals, while C++ workers serve the weights that it publishes.

    train.py PATH_OF_serve_module

Every answer is checked against this process's own for the same version.
"""

import os
import subprocess
import sys

import tensord
import torch

WORKERS, ROUNDS, STEPS, BATCH = 2, 30, 20, 256


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input = torch.nn.Linear(2, 64)
        self.middle = torch.nn.Linear(64, 64)
        self.output = torch.nn.Linear(64, 2)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.middle(self.input(points).tanh()).tanh())
        return logits


def spirals() -> tuple[torch.Tensor, torch.Tensor]:
    labels, radius = torch.randint(2, (BATCH,)), 0.3 + 2.7 * torch.rand(BATCH)
    angle = 2 * radius + torch.pi * labels
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def train(store: tensord.Store) -> float:
    """Returns the accuracy of the workers' last answer."""
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    requests = store.channel("requests", (BATCH, 2), "float32")
    answers = store.channel("answers", capacity="64KiB")
    points, labels = spirals()
    expected = {}
    for _ in range(ROUNDS):
        expected[store.publish("classifier", model)] = model(points).detach()
        with requests.send() as slot:
            slot.copy_(points)
        for _ in range(STEPS):  # The workers answer meanwhile.
            batch, truth = spirals()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), truth).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        answer = answers.get(timeout=60)
        logits, version = torch.as_tensor(answer["logits"]), int(answer["version"])
        torch.testing.assert_close(logits, expected[version], rtol=1e-4, atol=1e-4)
        if version != max(expected):
            raise SystemExit(f"version {version} answered after {max(expected)} was published")
        accuracy = (logits.argmax(1) == labels).float().mean().item()
        print(f"request {answer['request']}: version {version} is right on {accuracy:.0%}")
    requests.close_send()
    return accuracy


def main(program: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tensord.temporary() as store:
        environment = os.environ | {"TENSORD_SOCKET": store.socket, "OMP_NUM_THREADS": "1"}
        workers = [subprocess.Popen([program], env=environment) for _ in range(WORKERS)]
        accuracy = train(store)
        if any(worker.wait() for worker in workers) or accuracy < 0.95:
            raise SystemExit("a worker failed, or did not get the trained weights")


if __name__ == "__main__":
    main(*sys.argv[1:])

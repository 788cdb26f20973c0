"""Worker processes feed a training loop by PyTorch's DataLoader, by ours, and by a channel."""

import multiprocessing
import time
from collections.abc import Iterable, Iterator

import tensord
import tensord.data
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

SAMPLES, BATCH, WORKERS = 2000, 64, 2
IMAGE = (3, 224, 224)
Batch = tuple[torch.Tensor, torch.Tensor]


class Images(Dataset[tuple[torch.Tensor, int]]):
    """Dark pictures of class 0 and bright ones of class 1, which cost next to nothing to decode."""

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full(IMAGE, index % 2 - 0.5), index % 2


def work(batches: tensord.Channel, worker: int) -> None:
    torch.set_num_threads(1)
    images = Images()
    for start in range(worker * BATCH, SAMPLES, WORKERS * BATCH):
        indices = range(start, min(start + BATCH, SAMPLES))
        with batches.send(rows=len(indices)) as slot:  # The last batch is short.
            pixels, labels = slot["images"].torch(), slot["labels"].torch()
            for row, index in enumerate(indices):
                pixels[row], labels[row] = images[index]


def from_channel(store: tensord.Store) -> Iterator[Batch]:
    fields = {"images": ((BATCH, *IMAGE), "float32"), "labels": ((BATCH,), "int64")}
    batches = store.channel(None, fields=fields, slots=2 * WORKERS)
    for worker in range(WORKERS):
        multiprocessing.get_context("fork").Process(target=work, args=(batches, worker)).start()
    for _ in range(0, SAMPLES, BATCH):
        with batches.receive() as batch:  # The step is over by the time that the slot is released.
            yield batch["images"].torch(), batch["labels"].torch()


def train(batches: Iterable[Batch]) -> tuple[float, int, float]:
    """One epoch. Returns its seconds, how many samples it saw, and its last loss."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.AvgPool2d(1, stride=112), nn.Flatten(), nn.Linear(12, 2)
    )  # Next to nothing.
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start, seen = time.perf_counter(), 0
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        seen += len(labels)
    return time.perf_counter() - start, seen, loss.item()


def main() -> None:
    torch.set_num_threads(1)
    with tensord.temporary() as store:
        sources = {
            "PyTorch's DataLoader": DataLoader(Images(), BATCH, num_workers=WORKERS),
            "ours": tensord.data.DataLoader(Images(), BATCH, num_workers=WORKERS, store=store),
            "a channel": from_channel(store),
        }
        for name, batches in sources.items():
            seconds, seen, loss = train(batches)
            print(f"{name}: {seen / seconds:.0f} samples a second, and a loss of {loss:.3f}")
            if seen != SAMPLES or loss > 0.1:
                raise SystemExit("the model did not get its data")


if __name__ == "__main__":
    main()

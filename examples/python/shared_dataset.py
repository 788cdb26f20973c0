"""One copy of a dataset behind four DataLoader workers."""

import numpy as np
import tensord
import torch
from torch.utils.data import DataLoader, Dataset

SAMPLES = 20_000


class Images(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Any process can make one, and it reaches the workers by reference."""

    def __init__(self, store: tensord.Store) -> None:
        self.images = store.open("images", readonly=True).torch()
        self.labels = store.open("labels", readonly=True).torch()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index] / 255, self.labels[index]


def main() -> None:
    with tensord.temporary() as store:
        labels = store.put("labels", np.arange(SAMPLES) % 10)
        images = store.create("images", (SAMPLES, 3, 32, 32), "uint8")
        images.copy_(labels.view(-1, 1, 1, 1))  # Each image is a flat shade of its label.

        loader = DataLoader(
            Images(store),
            batch_size=500,
            shuffle=True,
            num_workers=4,
            multiprocessing_context="spawn",
        )
        matching = sum(int(((x[:, 0, 0, 0] * 255).round() == y).sum()) for x, y in loader)
        used = store.status().used_bytes
    print(f"{matching} samples read from {used / 2**20:.0f} MiB of shared memory")
    if matching != SAMPLES or used > 1.05 * images.nbytes:
        raise SystemExit("the workers did not all read the one copy")


if __name__ == "__main__":
    main()

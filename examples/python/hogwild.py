"""Hogwild: several processes train one network in shared memory, and take no locks."""

import tensord
import torch
import torch.multiprocessing as multiprocessing
from torch import nn

WORKERS = 3
STEPS = 400


def loss_on_new_batch(model: nn.Module, size: int) -> torch.Tensor:
    x = torch.rand(size, 2) * 4 - 2
    return nn.functional.mse_loss(model(x), torch.sin(x[:, :1]) * x[:, 1:])


def train(model: nn.Module, seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)  # The gradients stay private.
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.autograd.backward(loss_on_new_batch(model, 64))
        optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    with tensord.temporary() as store:
        tensord.share_memory_(model, store=store)
        before = loss_on_new_batch(model, 4096).item()
        with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
            pool.starmap(train, [(model, seed) for seed in range(WORKERS)])
        after = loss_on_new_batch(model, 4096).item()
    print(f"the loss fell from {before:.3f} to {after:.3f}")
    if after > before / 5:
        raise SystemExit("the workers' updates did not reach this process")


if __name__ == "__main__":
    main()

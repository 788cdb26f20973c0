"""A parameter server with no server: workers read and update named tensors under their locks.

It needs only NumPy. The workers know nothing but the socket and the names.
"""

import multiprocessing

import numpy as np
import tensord

WORKERS = 4
STEPS = 500
TRUTH = np.array([2.0, -3.0, 0.5, 1.0])


def work(socket: str, seed: int) -> None:
    store = tensord.connect(socket)
    weights, velocity = store.open("weights"), store.open("velocity")
    random = np.random.default_rng(seed)
    for _ in range(STEPS):
        x = random.normal(size=(32, len(TRUTH)))
        with weights.read():
            error = x @ weights.numpy() - x @ TRUTH
        gradient = x.T @ error / len(x)
        with tensord.lock(write=[weights, velocity]):  # Nobody sees one without the other.
            velocity.mul_(0.5).add_(gradient)
            weights.sub_(velocity, alpha=0.02)


def main() -> None:
    with tensord.temporary() as store:
        weights = store.create("weights", len(TRUTH), "float64")
        store.create("velocity", len(TRUTH), "float64")
        with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
            pool.starmap(work, [(store.socket, seed) for seed in range(WORKERS)])
        print(f"after {weights.version} updates: {weights}")
        if weights.version != WORKERS * STEPS or not np.allclose(weights, TRUTH):
            raise SystemExit("updates were lost")


if __name__ == "__main__":
    main()

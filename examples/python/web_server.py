"""A web server whose workers share one copy of a model, and take new weights under load.

In this folder, publish some weights, and start either server:

    python web_server.py SEED
    uvicorn web_server:app --workers 4
    gunicorn web_server:app --workers 4 --worker-class asgi --preload

    curl 'localhost:8000/predict?x=0.5'

Publish again with another seed, or kill a worker, at any time. Each answer comes from one version.
"""

import os
import sys
from typing import NamedTuple

import fastapi
import tensord
import torch

NAME = "network"
WIDTH = 64


def network() -> torch.nn.Module:
    layers = ((torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(8))
    return torch.nn.Sequential(*(layer for pair in layers for layer in pair))


class Served(NamedTuple):
    """The version goes with the model: `live.version` may move on during a request."""

    version: int
    model: torch.nn.Module


def make(bundle: tensord.Bundle) -> Served:
    with torch.device("meta"):  # No memory of its own.
        model = network()
    bundle.load_into(model)
    return Served(bundle.version, model.eval())


store = tensord.connect()
if __name__ == "__main__":
    torch.manual_seed(int(sys.argv[1]))
    print("published version", store.publish(NAME, network(), keep=2))
    sys.exit()

torch.set_num_threads(1)  # The workers share the cores.
live = store.latest(NAME, make)
live.get()  # Take no request before the first version is ready.
app = fastapi.FastAPI()


@app.get("/predict")
def predict(x: float) -> dict[str, object]:
    version, model = live.get()
    with torch.no_grad():
        y = model(torch.full((WIDTH,), x))
    return {"y": y.tolist(), "version": version, "worker": os.getpid()}

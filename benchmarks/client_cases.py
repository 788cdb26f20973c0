"""What clients without the Python package pay: grpcio for its calls, and C++ for its headers."""

import atexit
import importlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tensord
import torch
from timing import Case, Row, Timer, seconds_of

CALLS = 500  # In a round.
ROWS, ROW_BYTES, ROWS_READ = 100_000, 512, 256


def for_each_call(call: Callable[[int], object]) -> Timer:
    def run() -> None:
        for i in range(CALLS):
            call(i)

    return lambda: seconds_of(run) / CALLS


def grpc_cases(store: tensord.Store, bare_read: Path) -> Iterator[Case]:
    pb: Any = importlib.import_module("tensord_pb2")
    stubs: Any = importlib.import_module("tensord_pb2_grpc")

    def connect(socket: str) -> Any:
        while not Path(socket).exists():
            time.sleep(0.01)
        return stubs.TensorServiceStub(grpc.insecure_channel(f"unix:{socket}"))

    @cache
    def daemon() -> Any:
        rows = np.ones((ROWS, ROW_BYTES), np.uint8)
        store.put("grpc/tensor", rows)
        store.table("grpc/table", fields={"row": (ROW_BYTES, "uint8")}).append({"row": rows})
        return connect(store.socket)

    def bare_server() -> Any:
        folder = tempfile.TemporaryDirectory()
        atexit.register(folder.cleanup)
        socket = f"{folder.name}/socket"
        atexit.register(subprocess.Popen([bare_read, socket]).kill)
        return connect(socket)

    def ping() -> Timer:
        return for_each_call(lambda _: daemon().Ping(pb.PingRequest()))

    def put() -> tuple[Timer, Timer]:
        data = bytes(4096)

        def run() -> float:
            seconds = for_each_call(
                lambda i: daemon().Put(pb.PutRequest(name=f"put/{i}", shape=[1024], data=data))
            )()
            for entry in store.list("put/"):
                store.delete(entry.name)
            return seconds

        return run, ping()

    def read(server: Any, name: str) -> Timer:
        indices = np.random.default_rng(0).integers(ROWS, size=(CALLS, ROWS_READ)).tolist()
        requests = [pb.ReadRequest(name=name, rows={"values": each}) for each in indices]
        return for_each_call(lambda i: list(server.Read(requests[i])))

    yield Case("stock gRPC: `Put` of 4 KiB / an empty RPC", 1 / 1.5, put)
    yield Case(
        "stock gRPC: `Read` of 256 rows of 512 bytes / an empty RPC",
        1 / 2,
        lambda: (read(daemon(), "grpc/tensor"), ping()),
    )
    yield Case(
        "stock gRPC: the same from a table / an empty RPC",
        1 / 2,
        lambda: (read(daemon(), "grpc/table"), ping()),
    )
    yield Case(
        "stock gRPC: that `Read` / a bare server's constant reply",
        0,
        lambda: (read(daemon(), "grpc/tensor"), read(bare_server(), "")),
    )


def header_rows(words: str) -> Iterator[Row]:
    title = "compiling a file that includes `<tensord/tensord.h>` / `<torch/torch.h>`"
    if words not in title:
        return
    theirs = Path(torch.__file__).with_name("include")
    folders = [Path(__file__).parents[1] / "include", theirs, theirs / "torch/csrc/api/include"]
    command = ["c++", "-std=c++20", "-O2", *(f"-I{folder}" for folder in folders)]
    command += ["-c", "-xc++", "-", "-o", "/dev/null"]

    def seconds(header: str) -> float:
        source = f"#include <{header}>"
        return seconds_of(lambda: subprocess.run(command, input=source, text=True, check=True))

    rounds = [(seconds("tensord/tensord.h"), seconds("torch/torch.h")) for _ in range(3)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    yield Row(title, ours, peer, 3, "")

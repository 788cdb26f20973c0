"""Five ranks under torchrun, with Gloo. Daemons on loopback stand in for three nodes."""

import os
import socket
import sys

import numpy as np
import pytest
import tensord


def test_every_daemon_gets_one_copy(launch):
    from harness import run

    daemons = [launch("--memory-limit", limit) for limit in ("256MiB", "100MiB", "100MiB")]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=5",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    run(
        *torchrun,
        __file__,
        *(daemon.socket for daemon in daemons),
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    for daemon in daemons[1:]:
        assert daemon.store.bundle("model").version == 1  # Each change to a name adds one.


def test_it_needs_a_process_group():
    with pytest.raises(tensord.InvalidArgument, match="init_process_group"):
        tensord.distributed.broadcast("x")


def rank_main():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    store = tensord.connect(sys.argv[1 + [1, 0, 0, 1, 2][rank]])
    os.environ["TENSORD_SOCKET"] = store.socket
    large = np.arange(10_000_000, dtype="f4").reshape(1000, -1)
    tensors = {
        "small": np.int8([1, 2]),
        "large": large,
        "tied": large[1:].T,
        "empty": np.zeros(0),
        "end": np.array(True),
    }
    if rank == 2:
        store.publish("model", tensors, {"step": "5"})
        store.put("tensor", large[:2, :3])
        store.create("huge", 2**25)

    model = tensord.distributed.broadcast("model", src=2)
    assert (list(model), model.metadata) == (list(tensors), {"step": "5"})
    assert model["tied"].shares_storage(model["large"])
    for key, values in tensors.items():
        assert np.array_equal(model[key].numpy(), values)
    assert (
        tensord.distributed.broadcast("tensor", 1, store=store).tolist() == large[:2, :3].tolist()
    )

    for error, name, src in [
        (tensord.NotFound, "missing", 0),
        (tensord.OutOfMemory, "huge", 1),
        (tensord.InvalidArgument, "model", 9),
        (tensord.InvalidArgument, "model", rank),
    ]:
        with pytest.raises(error):
            tensord.distributed.broadcast(name, src)

    pair = dist.new_group([3, 4])
    if rank == 4:
        store.put("pair", [4])
    if rank >= 3:
        assert tensord.distributed.broadcast("pair", 4, group=pair).tolist() == [4]
    dist.barrier()
    assert bool(store.list("pair")) == (rank not in (1, 2))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank_main()

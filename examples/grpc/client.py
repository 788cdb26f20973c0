"""A client with nothing but tensord.proto, grpcio and mmap. docs/protocol.md says how to run it.

python client.py SOCKET
"""

import array
import contextlib
import mmap
import sys
from collections.abc import Iterator

import grpc
import tensord_pb2 as pb
from tensord_pb2_grpc import TensorServiceStub


@contextlib.contextmanager
def write_lock(daemon: TensorServiceStub, name: str) -> Iterator[str]:
    """Yields the token. If this process dies inside, the lock is revoked and the tensor is torn."""
    stream = daemon.Lock(pb.LockRequest(write=[name], wait_micros=10_000_000))
    token = next(stream).lock_token
    try:
        yield token
    finally:
        daemon.Unlock(pb.UnlockRequest(lock_token=token))


def read(daemon: TensorServiceStub, name: str) -> list[float]:
    chunks = daemon.Read(pb.ReadRequest(name=name), timeout=10)
    return array.array("f", b"".join(chunk.data for chunk in chunks)).tolist()


def describe(daemon: TensorServiceStub, name: str) -> tuple[list[str], dict[str, str]]:
    """A bundle's keys and metadata. They come in pages, so the bundle may be of any size."""
    keys: list[str] = []
    metadata: dict[str, str] = {}
    request = pb.OpenRequest(name=name, paged=True, omit_shm_name=True)
    while True:
        page = daemon.Open(request)
        keys += (member.key for member in page.entry.contents.members)
        for key, part in page.entry.contents.metadata.items():
            metadata[key] = metadata.get(key, "") + part
        if not page.next_page_token:
            return keys, metadata
        request.page_token = page.next_page_token


def attach(daemon: TensorServiceStub, name: str, count: int) -> "memoryview[float]":
    """The first elements of a contiguous float32 tensor, with no copy."""
    entry = daemon.Open(pb.OpenRequest(name=name)).entry
    with open("/dev/shm" + entry.segment.shm_name, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    start = entry.contents.members[0].shm_offset
    return memoryview(memory)[start : start + 4 * count].cast("f")


def main(socket: str) -> None:
    daemon = TensorServiceStub(grpc.insecure_channel(f"unix:{socket}"))
    name = "from-python"
    daemon.Create(pb.CreateRequest(name=name, dtype=pb.D_TYPE_FLOAT32, shape=[2, 3], exist_ok=True))

    values = array.array("f", range(6)).tobytes()
    version = daemon.Write(iter([pb.WriteRequest(name=name, data=values)])).version
    ten = pb.Operand(scalar=pb.Scalar(double_value=10))
    second_row = [pb.Slice(index=1)]
    daemon.Apply(
        pb.ApplyRequest(
            name=name, slice=second_row, op=pb.OP_MUL, operands=[ten], if_version=version
        )
    )
    print("through gRPC:", read(daemon, name))

    view = attach(daemon, name, 6)
    with write_lock(daemon, name) as token:
        view[0] = 42
        daemon.Apply(pb.ApplyRequest(name=name, op=pb.OP_ADD, operands=[ten], lock_token=token))
        print("through mmap:", view.tolist())

    members = [pb.Member(key="weight", dtype=pb.D_TYPE_FLOAT32, shape=[6])]
    model = pb.PublishRequest(
        name="python-model", members=members, metadata={"step": "1"}, data=values
    )
    daemon.Publish(iter([model]))
    keys, metadata = describe(daemon, model.name)
    print("published:", read(daemon, f"{model.name}:{keys[0]}"))
    print("described:", keys, metadata)


if __name__ == "__main__":
    main(sys.argv[1])

"""The standard health service. Its messages are written out: a name, and a ServingStatus."""

import grpc
import pytest
import tensord_pb2 as pb
from harness import DIRECT, PATIENCE, refused

OURS, OTHER = b"\x0a\x18tensord.v1.TensorService", b"\x0a\x05other"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


@pytest.mark.parametrize("service", [b"", OURS])
def test_it_serves_until_a_stop_begins(daemon, service):
    channel = grpc.insecure_channel(f"unix:{daemon.socket}", DIRECT)
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
    changes = watch(service, timeout=PATIENCE)
    assert check(service) == next(changes) == SERVING
    assert next(watch(OTHER)) == SERVICE_UNKNOWN
    with refused("NOT_FOUND", '"other"'):
        check(OTHER)

    daemon.store.create("x", 1)
    _stream, granted = daemon.lock(write=["x"])  # The stop waits for it.
    daemon.rpc.Shutdown(pb.ShutdownRequest())
    assert next(changes) == check(service) == NOT_SERVING
    daemon.unlock(granted)
    assert daemon.process.wait(PATIENCE) == 0

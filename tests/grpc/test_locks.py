"""Lock, Unlock and Wait."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import (
    DIRECT,
    MIB,
    PATIENCE,
    eventually,
    hooked,
    keeps_readers_out,
    refused,
    running,
    scalar,
)
from tensord_pb2_grpc import TensorServiceStub


@pytest.fixture
def x(daemon):
    return daemon.store.create("x", 2)


def test_a_stream_excludes_the_library_and_says_who_it_is(daemon, x):
    stream, granted = daemon.lock(write=["x"])
    assert dict(granted.versions) == {"x": 0}
    with (
        pytest.raises(tensord.Timeout, match=f'writing by pid {os.getpid()} ."gRPC client"'),
        x.read(timeout=0),
    ):
        pass
    assert daemon.unlock(granted) == {"x": 1}
    assert list(stream) == []
    assert (x.version, x.torn) == (1, False)
    with refused("FAILED_PRECONDITION", "released"):
        daemon.unlock(granted)

    stream, granted = daemon.lock(read=["x"])
    with x.read(timeout=0):
        pass
    with pytest.raises(tensord.Timeout, match="reading"), x.write(timeout=0):
        pass
    assert daemon.unlock(granted) == {"x": 1}


def test_the_library_excludes_every_call(daemon, x):
    with daemon.holder("store.open('x').write()") as holder:
        with refused("DEADLINE_EXCEEDED", f"writing by pid {holder.pid}"):
            daemon.lock(read=["x"], wait_micros=0)
        with refused("DEADLINE_EXCEEDED"):
            daemon.add("x", timeout=0.3)
        with refused("DEADLINE_EXCEEDED"):
            list(daemon.rpc.Read(pb.ReadRequest(name="x"), timeout=0.3))
        holder.communicate("\n")
    assert (x.tolist(), x.version) == ([0, 0], 1)


def test_a_token_serves_its_calls_as_one_version(daemon, x):
    daemon.store.create("y", 2, fill=5)
    daemon.store.create("z", 2, fill=3)
    _stream, granted = daemon.lock(write=["x"], read=["y", "x"])
    token = {"lock_token": granted.lock_token}
    assert daemon.write("x", np.float32([1, 2]), if_version=0, **token) == 1
    assert daemon.add("x", if_version=1, **token) == 1
    operands = [pb.Operand(tensor=pb.TensorRef(name=name)) for name in "yz"]
    daemon.rpc.Apply(pb.ApplyRequest(name="x", op=pb.OP_ADDCMUL, operands=operands, **token))
    assert daemon.read("x", **token).tolist() == [17, 18]
    with refused("PERMISSION_DENIED", "only for reading"):
        daemon.add("y", **token)
    with refused("INVALID_ARGUMENT", 'does not cover "z"'):
        daemon.add("z", **token)
    assert x.version == 0
    assert daemon.unlock(granted) == {"x": 1, "y": 0}
    with refused("FAILED_PRECONDITION"):
        daemon.add("x", **token)
    assert (x.tolist(), x.version) == ([17, 18], 1)


def test_a_bundles_name_locks_all_its_members(daemon):
    daemon.store.publish("b", {"p": np.zeros(1), "q": np.zeros(1)})
    _stream, granted = daemon.lock(write=["b"])
    with pytest.raises(tensord.Timeout), daemon.store.open("b:q").read(timeout=0):
        pass
    assert daemon.add("b:p", lock_token=granted.lock_token) == 1
    daemon.unlock(granted)
    assert [t.version for t in daemon.store.bundle("b").values()] == [1, 1]


def test_all_the_locks_are_taken_or_none(daemon, x):
    daemon.store.create("y", 1)
    with daemon.holder("store.open('y').read()"), refused("DEADLINE_EXCEEDED"):
        daemon.lock(write=["x", "y"], wait_micros=1000)
    with refused("NOT_FOUND", '"nothing"'):
        daemon.lock(write=["x", "nothing"])
    with refused("INVALID_ARGUMENT"):
        daemon.lock()
    with x.read(timeout=0):
        assert (x.version, x.torn) == (0, False)


@pytest.mark.parametrize(
    "cause", ["cancel", "deadline", "client killed", "daemon killed", "daemon stopped"]
)
def test_a_broken_stream_revokes_and_tears_only_what_was_written(daemon, x, cause):
    y = daemon.store.create("y", 1)
    if cause == "client killed":
        code = f"""if True:
            import grpc, tensord_pb2 as pb, tensord_pb2_grpc as rpc
            stub = rpc.TensorServiceStub(grpc.insecure_channel("unix:{daemon.socket}"))
            for _ in stub.Lock(pb.LockRequest(write=["x"], read=["y"])): print(flush=True)"""
        with running(sys.executable, "-c", code, stdout=subprocess.PIPE) as client:
            client.stdout.readline()
    else:
        stream = daemon.rpc.Lock(
            pb.LockRequest(write=["x"], read=["y"]), timeout=3 if cause == "deadline" else None
        )
        granted = next(stream)
        {
            "cancel": stream.cancel,
            "daemon killed": daemon.kill,
            "daemon stopped": daemon.process.terminate,
        }.get(cause, int)()
    with pytest.raises(tensord.Torn), x.read(timeout=PATIENCE):
        pass
    with y.write(timeout=PATIENCE):
        pass
    if cause.startswith("daemon"):
        daemon.process.wait(PATIENCE)
        daemon.start()
    if cause != "client killed":
        with refused("FAILED_PRECONDITION"):
            daemon.add("x", lock_token=granted.lock_token)

    _stream, granted = daemon.lock(write=["x"], repair=True)
    daemon.add("x", lock_token=granted.lock_token)
    assert x.torn
    daemon.unlock(granted)
    assert not x.torn


def test_a_cancelled_wait_for_a_lock_does_nothing_later(daemon, x):
    y = daemon.store.create("y", 1)
    with daemon.holder("store.open('y').read()") as holder:
        waiting = daemon.rpc.Lock(pb.LockRequest(write=["x", "y"]))
        eventually(lambda: keeps_readers_out(y))
        waiting.cancel()
        with x.read(timeout=PATIENCE):
            holder.communicate("\n")
    assert (x.version, y.version, x.torn, y.torn) == (0, 0, False, False)


def test_a_stalled_read_does_not_delay_its_tokens_release(daemon):
    x = daemon.store.create("x", 32 * MIB, fill=1)
    _stream, granted = daemon.lock(read=["x"])
    reading = daemon.rpc.Read(pb.ReadRequest(name="x", lock_token=granted.lock_token))
    next(reading)
    daemon.unlock(granted)
    x.zero_()
    assert all(np.frombuffer(chunk.data, "f4").min() == 1 for chunk in reading)


def test_wait(daemon, x):
    def wait(version, timeout=PATIENCE):
        return daemon.rpc.Wait.future(pb.WaitRequest(name="x", newer_than=version), timeout=timeout)

    assert daemon.rpc.Wait(pb.WaitRequest(name="x")).version == 0
    with refused("DEADLINE_EXCEEDED"):
        wait(0, 0.2).result()
    waiting = wait(1)
    x.add_(1).add_(1)
    assert waiting.result().version == 2
    waiting = wait(2)
    daemon.tear("x")
    with refused("DATA_LOSS"):
        waiting.result()
    x.zero_()
    waiting = wait(3)
    daemon.store.delete("x")
    with refused("NOT_FOUND"):
        waiting.result()


def test_500_streams_hold_one_lock_and_the_limit_spares_other_calls(launch):
    daemon = launch("--max-data-calls", "500")
    x = daemon.store.create("x", 1)
    stubs = [
        TensorServiceStub(grpc.insecure_channel(f"unix:{daemon.socket}", DIRECT)) for _ in range(5)
    ]
    streams = [stub.Lock(pb.LockRequest(read=["x"])) for stub in stubs for _ in range(100)]
    grants = [next(stream) for stream in streams]
    assert len(daemon.rpc.ListLocks(pb.ListLocksRequest()).locks) == 500
    with refused("RESOURCE_EXHAUSTED", "--max-data-calls"):
        daemon.read("x")
    daemon.store.create("y", 1)
    for granted in grants:
        daemon.unlock(granted)
    with x.write(timeout=0):
        pass


def test_calls_that_wait_on_the_holders_connection_let_its_unlock_pass(daemon, x):
    _stream, granted = daemon.lock(write=["x"])
    readers = [daemon.rpc.Read(pb.ReadRequest(name="x")) for _ in range(300)]
    daemon.rpc.Unlock(pb.UnlockRequest(lock_token=granted.lock_token), timeout=PATIENCE)
    assert [[piece.version for piece in reader] for reader in readers] == [[1]] * 300


def test_an_unlock_passes_more_calls_than_any_limit_admits(launch):
    daemon = launch("--max-data-calls", "5", "--max-waiting-calls", "4")
    daemon.store.create("x", 1)
    _stream, granted = daemon.lock(write=["x"])
    opening = pb.OpenRequest(name="y", wait_micros=PATIENCE * 10**6)
    opens = [daemon.rpc.Open.future(opening) for _ in range(200)]
    adds = [daemon.rpc.Apply.future(pb.ApplyRequest(name="x", op=pb.OP_NEG)) for _ in range(400)]
    daemon.rpc.Unlock(pb.UnlockRequest(lock_token=granted.lock_token), timeout=PATIENCE)
    daemon.store.create("y", 1)
    for calls, flag in [(opens, "--max-waiting-calls"), (adds, "--max-data-calls")]:
        errors = [call.details() for call in calls if call.exception()]
        assert 0 < len(errors) <= len(calls) - 4
        assert all(flag in error for error in errors)


def test_a_burst_of_calls_takes_turns_at_the_limit(launch):
    daemon = launch("--max-data-calls", "4")
    x = daemon.store.create("x", 10_000)
    request = pb.ApplyRequest(name="x", op=pb.OP_ADD, operands=[scalar(1)])
    calls = [daemon.rpc.Apply.future(request) for _ in range(500)]
    assert sorted(call.result().version for call in calls) == list(range(1, 501))
    assert x.numpy().min() == 500


def test_a_stop_ends_calls_that_wait(daemon, x):
    y = daemon.store.create("y", 1)
    with daemon.holder("store.open('y').read()"):
        waiting = daemon.rpc.Wait.future(pb.WaitRequest(name="x", newer_than=9))
        locking = daemon.rpc.Lock(pb.LockRequest(write=["x", "y"]))
        eventually(lambda: keeps_readers_out(y))
        daemon.process.terminate()
        assert daemon.process.wait(PATIENCE) == 0
    assert waiting.code() == locking.code() == grpc.StatusCode.UNAVAILABLE
    assert not x.torn


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "Shutdown"])
def test_a_stop_lets_the_holders_finish_and_grants_no_more(daemon, x, how):
    daemon.store.create("y", 1)
    stream, granted = daemon.lock(write=["x"])
    token = {"lock_token": granted.lock_token}
    queued = daemon.rpc.Lock(pb.LockRequest(write=["x"]))
    if how == "Shutdown":
        daemon.rpc.Shutdown(pb.ShutdownRequest())
    else:
        daemon.process.send_signal(getattr(signal, how))
    eventually(lambda: "once gRPC clients have unlocked" in daemon.log)
    with refused("UNAVAILABLE", "stopping"):
        next(queued)
    with refused("UNAVAILABLE", "stopping"):
        daemon.lock(read=["y"])
    daemon.write("x", np.float32([1, 2]), **token)
    daemon.add("x", **token)
    assert daemon.read("x", **token).tolist() == [2, 3]
    another = TensorServiceStub(grpc.insecure_channel(f"unix:{daemon.socket}", DIRECT))
    assert another.Unlock(pb.UnlockRequest(**token)).versions == {"x": 1}
    assert list(stream) == []
    assert daemon.process.wait(PATIENCE) == 0
    assert "revokes" not in daemon.log
    assert (x.tolist(), x.version, x.torn) == ([2, 3], 1, False)


def test_a_stop_waits_for_no_lock_that_has_ended(daemon, x):
    stream, granted = daemon.lock(write=["x"])
    daemon.unlock(granted)
    assert list(stream) == []
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0
    assert "gRPC clients" not in daemon.log


@pytest.mark.parametrize("call", ["Write", "Apply"])
def test_a_stop_lets_a_change_that_has_begun_finish(launch, tmp_path, call):
    hold = tmp_path / "hold"
    hold.touch()
    daemon = launch(env=hooked(wait_at="values are written", wait_file=hold))
    x = daemon.store.create("x", 1)

    def is_refusing():
        try:
            daemon.rpc.Ping(pb.PingRequest())
        except grpc.RpcError as error:
            return "stopping" in error.details()
        return False

    with ThreadPoolExecutor() as pool:
        try:
            if call == "Write":
                changing = pool.submit(daemon.write, "x", np.float32([1]))
            else:
                changing = pool.submit(daemon.add, "x")
            eventually(lambda: "waiting where" in daemon.log)
            daemon.process.terminate()
            eventually(is_refusing)
        finally:
            hold.unlink()
        assert changing.result() == 1
    assert daemon.process.wait(PATIENCE) == 0
    assert (x.item(), x.version, x.torn) == (1, 1, False)


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_keepalive_pings_revoke_nothing(launch, token_file, transport):
    """In plain HTTP/2, since gRPC's own clients ping by a timer and tell nobody."""
    data, headers, settings, ping, goaway = 0, 1, 4, 6, 7
    daemon = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    x = daemon.store.create("x", 1)
    if transport == "tcp":
        connection = socket.create_connection(daemon.address.split(":"), PATIENCE)
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(PATIENCE)
        connection.connect(str(daemon.socket))

    def send(kind, flags, stream, payload):
        head = len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, stream])
        connection.sendall(head + payload)

    def receive(wanted):
        while True:
            head = frames.read(9)
            payload = frames.read(int.from_bytes(head[:3], "big"))
            assert head[3] != goaway, payload
            if head[3] == wanted:
                return payload

    fields = {
        b":method": b"POST",
        b":scheme": b"http",
        b":authority": b"tensord",
        b":path": b"/tensord.v1.TensorService/Lock",
        b"te": b"trailers",
        b"content-type": b"application/grpc",
        b"authorization": b"Bearer open-sesame",
    }
    literals = (bytes([0, len(k), *k, len(v), *v]) for k, v in fields.items())
    request = pb.LockRequest(write=["x"]).SerializeToString()
    with connection, connection.makefile("rb") as frames:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        send(settings, 0, 0, b"")
        send(headers, 4, 1, b"".join(literals))
        send(data, 1, 1, len(request).to_bytes(5, "big") + request)
        granted = pb.LockResponse.FromString(receive(data)[5:])
        for number in range(20):
            send(ping, 0, 0, b"ping %03d" % number)
            while receive(ping) != b"ping %03d" % number:
                pass
        assert daemon.unlock(granted) == {"x": 1}
    assert not x.torn

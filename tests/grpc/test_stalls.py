"""Clients that stop reading or sending, and what they can keep from the others."""

import contextlib
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import DIRECT, MIB, PATIENCE, TOKEN, Daemon, eventually, refused
from tensord_pb2_grpc import TensorServiceStub

# Such a client takes little more than its program has asked for.
SMALL_WINDOW = [*DIRECT, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16384)]


def connect(daemon, transport="unix"):
    address = daemon.address if transport == "tcp" else f"unix:{daemon.socket}"
    return TensorServiceStub(grpc.insecure_channel(address, SMALL_WINDOW))


def begun(stream):
    next(stream)
    return stream


def pausing(stack, first, rest=()):
    """The requests of a stream that stalls after the first, until the stack is closed."""
    resume = threading.Event()
    stack.callback(resume.set)

    def requests():
        yield first
        resume.wait(PATIENCE)
        yield from rest

    return requests()


def stopped_client(stack, daemon, calls, transport="unix"):
    """Like a stopped process, it has wide windows but does not read its socket."""

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, stream]) + payload

    data, headers, settings, window_update = 0, 1, 4, 8
    window = (2**30).to_bytes(4, "big")
    out = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, 0, 0, b"\0\4" + window)
    out += frame(window_update, 0, 0, window)
    for i, request in enumerate(calls):
        method = type(request).__name__.removesuffix("Request").encode()
        fields = {
            b":method": b"POST",
            b":scheme": b"http",
            b":authority": b"tensord",
            b":path": b"/tensord.v1.TensorService/" + method,
            b"te": b"trailers",
            b"content-type": b"application/grpc",
            b"authorization": b"Bearer open-sesame",
        }
        literals = b"".join(bytes([0, len(k), *k, len(v), *v]) for k, v in fields.items())
        body = request.SerializeToString()
        out += frame(headers, 4, 2 * i + 1, literals)
        out += frame(data, 1, 2 * i + 1, len(body).to_bytes(5, "big") + body)
    if transport == "tcp":
        connection = stack.enter_context(socket.create_connection(daemon.address.split(":")))
    else:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(str(daemon.socket))
    connection.sendall(out)


def lock_count(daemon):
    return len(daemon.rpc.ListLocks(pb.ListLocksRequest()).locks)


# A call is cut off only after 8 s. So that the cases share that time, each is a generator that
# stalls its calls, yields, and then wants what they keep.


def stalled_calls_give_the_store_back(stack, launch, transport="unix"):
    daemon = launch("--memory-limit", "136MiB")
    rpc, store, size = connect(daemon, transport), daemon.store, 16 * MIB
    values = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    x = store.put("x", values)
    reading = begun(rpc.Read(pb.ReadRequest(name="x"), metadata=TOKEN))
    stopped_client(stack, daemon, [pb.ReadRequest(name="x")])
    eventually(lambda: lock_count(daemon) == 2)
    x.add_(1).sub_(1)
    harmless = rpc.Read(pb.ReadRequest(name="x"), metadata=TOKEN)
    first = next(harmless)
    store.publish("b", {"w": values})
    exporting = begun(rpc.Export(pb.ExportRequest(name="b"), metadata=TOKEN))
    store.publish("b", {})
    writing = rpc.Write.future(pausing(stack, pb.WriteRequest(name="x")), metadata=TOKEN)
    members = [pb.Member(key="w", dtype=pb.D_TYPE_UINT8, shape=[size])]
    request = pb.PublishRequest(name="new", members=members)
    publishing = rpc.Publish.future(pausing(stack, request), metadata=TOKEN)
    eventually(lambda: store.status().used_bytes > 5 * size)
    yield
    rpc.Create(pb.CreateRequest(name="other", shape=[28 * MIB]), metadata=TOKEN)
    for stream in (reading, exporting):
        with refused("ABORTED", "the client stopped reading"):
            list(stream)
    for call in (writing, publishing):
        with refused("ABORTED", "the client stopped sending"):
            call.result()
    assert first.data + b"".join(piece.data for piece in harmless) == values.tobytes()
    assert (x.version, [entry.name for entry in store.list()]) == (2, ["b", "other", "x"])
    cut = sorted(re.findall(r'cut off (\w+) of "(\w+)" by (pid \d+|127.0.0.1)', daemon.log))
    local = f"pid {os.getpid()}"
    who = "127.0.0.1" if transport == "tcp" else local
    assert cut == [
        ("Export", "b", who),
        ("Publish", "new", who),
        ("Read", "x", who),
        ("Read", "x", local),
        ("Write", "x", who),
    ]


def so_do_those_over_tcp(stack, launch):
    return stalled_calls_give_the_store_back(stack, launch, "tcp")


def so_do_those_on_tables_and_channels(stack, launch):
    daemon = launch("--memory-limit", "136MiB")
    rpc, store = connect(daemon), daemon.store
    fields, rows = {"row": (MIB, "uint8")}, {"row": np.ones((24, MIB), np.uint8)}
    store.table("deleted", fields=fields).append(rows)
    ring = store.table("ring", fields=fields, capacity=24)
    ring.append(rows)
    streams = [begun(rpc.Read(pb.ReadRequest(name=name))) for name in ("deleted", "ring")]
    ring.append(rows)  # Its reader has a copy, and no lock.
    store.channel("c", capacity=24 * MIB, slots=1).put(rows)
    streams.append(begun(rpc.Receive(pausing(stack, pb.ReceiveRequest(name="c")))))
    store.delete("deleted")
    store.delete("c")
    yield
    rpc.Create(pb.CreateRequest(name="other", shape=[24 * MIB]))
    for stream in streams:
        with refused("ABORTED", "the client stopped reading"):
            list(stream)


def a_slow_reader_keeps_its_copy(stack, launch):
    daemon = launch("--memory-limit", "136MiB")
    x = daemon.store.create("x", 64 * MIB, "uint8", fill=1)
    stream = connect(daemon).Read(pb.ReadRequest(name="x"))
    pieces, hurry = [next(stream).data], threading.Event()
    x.zero_()

    def read():
        for piece in stream:
            pieces.append(piece.data)
            hurry.wait(1)

    reading = stack.enter_context(ThreadPoolExecutor()).submit(read)
    stack.callback(hurry.set)
    yield
    while len(pieces) < 11 and not reading.done():
        with refused("RESOURCE_EXHAUSTED"):
            daemon.rpc.Create(pb.CreateRequest(name="other", shape=[25 * MIB]))
        hurry.wait(0.1)
    hurry.set()
    reading.result()
    assert b"".join(pieces) == b"\1" * (64 * MIB)
    assert "cut off" not in daemon.log


def stalled_calls_give_way_at_the_limits(stack, launch):
    daemon = launch("--max-waiting-calls", "4", "--max-data-calls", "4")
    rpc = connect(daemon)
    daemon.store.create("x", 16 * MIB, "uint8")
    reads = [begun(rpc.Read(pb.ReadRequest(name="x"))) for _ in range(4)]
    watches = [begun(rpc.Watch(pb.WatchRequest())) for _ in range(4)]
    for _ in range(300):
        daemon.store.delete(daemon.store.create("n" * 255, 1).name)
    yield

    def is_admitted(call):
        try:
            return call() is not None
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise

    eventually(lambda: is_admitted(lambda: next(rpc.Watch(pb.WatchRequest()))))
    eventually(lambda: is_admitted(lambda: rpc.Wait(pb.WaitRequest(name="x"))))
    with refused("ABORTED", "stopped reading"):
        list(reads[0])
    with refused("UNAVAILABLE", "stopped reading"):
        list(watches[0])
    assert f"cut off Watch by pid {os.getpid()}" in daemon.log


def unread_replies_give_way_but_tear_no_lock(stack, launch):
    daemon = launch()
    x, text = daemon.store.create("x", 1), "v" * (15 * MIB)
    daemon.store.publish("b", {}, {"k": text})
    stopped_client(stack, daemon, [pb.LockRequest(write=["x"]), pb.OpenRequest(name="b")])
    eventually(lambda: lock_count(daemon) == 1)
    stopped_client(stack, daemon, [pb.OpenRequest(name="b")] * 20)
    yield
    store = tensord.connect(daemon.socket, timeout=PATIENCE)
    eventually(lambda: store.bundle("b").metadata == {"k": text} and "cut" in daemon.log)
    assert f'cut off Open of "b" by pid {os.getpid()}, which had 15.0 MiB' in daemon.log
    assert (lock_count(daemon), x.torn) == (1, False)


def unread_replies_over_tcp_give_way(stack, launch):
    daemon = launch()
    text = "v" * (15 * MIB)
    daemon.store.publish("b", {}, {"k": text})
    stopped_client(stack, daemon, [pb.OpenRequest(name="b")] * 20, "tcp")
    yield
    store = tensord.connect(daemon.socket, timeout=PATIENCE)
    eventually(lambda: store.bundle("b").metadata == {"k": text} and "cut" in daemon.log)
    assert 'cut off Open of "b" by 127.0.0.1' in daemon.log


CASES = [
    stalled_calls_give_the_store_back,
    so_do_those_over_tcp,
    so_do_those_on_tables_and_channels,
    a_slow_reader_keeps_its_copy,
    stalled_calls_give_way_at_the_limits,
    unread_replies_give_way_but_tear_no_lock,
    unread_replies_over_tcp_give_way,
]


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    token_file = tmp_path_factory.mktemp("stalls") / "token"
    token_file.write_text("open-sesame")
    with contextlib.ExitStack() as stack:

        def launch(*flags):
            daemon = Daemon(*flags, "--listen", "127.0.0.1:0", "--token-file", token_file)
            daemon.start()
            stack.callback(daemon.close)
            return daemon

        yield {case: begun(case(stack, launch)) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_once_another_call_wants_it(stalled, case):
    next(stalled[case], None)


def test_many_stalled_calls_take_little_of_the_daemons_own_memory(launch):
    daemon = launch("--memory-limit", "64MiB")
    process = Path(f"/proc/{daemon.process.pid}")
    if "libasan" in (process / "maps").read_text():
        pytest.skip("the sanitizer keeps freed memory")
    rpc = connect(daemon)
    values = np.arange(4 * MIB, dtype=np.int32)
    daemon.store.put("x", values)
    y = daemon.store.create("y", MIB)
    streams = [rpc.Read(pb.ReadRequest(name="x")) for _ in range(300)]
    firsts = [next(stream).data for stream in streams]
    with contextlib.ExitStack() as stack:
        rest = [pb.WriteRequest(data=bytes(4 * MIB))]
        writes = [
            rpc.Write.future(pausing(stack, pb.WriteRequest(name="y"), rest)) for _ in range(10)
        ]
        eventually(lambda: daemon.store.status().unnamed_bytes >= 40 * MIB)
        own_kib = int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1])
        assert own_kib * 1024 < 250 * MIB
        # Neither the daemon nor the store has room for this one's buffer.
        assert daemon.write("y", np.ones(MIB, np.float32)) == 1
    assert sorted(write.result().version for write in writes) == list(range(2, 12))
    assert not y.numpy().any()
    assert firsts[-1] + b"".join(piece.data for piece in streams[-1]) == values.tobytes()


def test_large_requests_take_turns_and_small_ones_pass_them(daemon):
    daemon.store.create("x", 1)
    request = pb.WriteRequest(name="x", data=bytes(4))
    large = [("tensord-request-bytes", str(500 * MIB))]
    resume = threading.Event()

    def late():
        resume.wait(PATIENCE)
        yield request

    def has_to_wait():
        call = daemon.rpc.Write.future(iter([request]), metadata=large, timeout=0.5)
        return call.code() == grpc.StatusCode.DEADLINE_EXCEEDED

    first = daemon.rpc.Write.future(late(), metadata=large)
    try:
        eventually(has_to_wait)
        second = daemon.rpc.Write.future(iter([request]), metadata=large)
        version = daemon.add("x")
    finally:
        resume.set()
    assert {first.result().version, second.result().version} == {version + 1, version + 2}


def test_a_request_that_would_swell_is_refused_unparsed(daemon):
    channel = grpc.insecure_channel(f"unix:{daemon.socket}", DIRECT)
    publish = channel.stream_unary("/tensord.v1.TensorService/Publish")
    with refused("INVALID_ARGUMENT", "too many members; the limit is 4000000"):
        publish(iter([pb.PublishRequest(members=[pb.Member()]).SerializeToString() * 20_000_000]))
    with refused("INVALID_ARGUMENT", "not a tensord.v1.PublishRequest"):
        publish(iter([b"\x12\xff" * MIB]))

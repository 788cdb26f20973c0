import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import threading
import time

import numpy as np
import pytest
import tensord_pb2 as pb
import xxhash
from harness import MIB, PATIENCE, TENSORCTL, eventually, running


@pytest.fixture
def source(launch, token_file, monkeypatch):
    monkeypatch.setenv("TENSORD_TOKEN", token_file.read_text())
    return launch("--listen", "127.0.0.1:0", "--token-file", token_file)


@contextlib.contextmanager
def relay(address, position, act):
    """Forwards connections. `act` gets the chunk and index of that byte of the first reply."""

    def pump(incoming, outgoing, position):
        with contextlib.suppress(OSError):
            while chunk := bytearray(incoming.recv(MIB)):
                if 0 <= position < len(chunk):
                    act(chunk, position)
                position -= len(chunk)
                outgoing.sendall(chunk)
        with contextlib.suppress(OSError):
            outgoing.shutdown(socket.SHUT_RDWR)

    def serve():
        host, port = address.split(":")
        for at in (position, -1):
            with (
                contextlib.suppress(OSError),
                listener.accept()[0] as client,
                socket.create_connection((host, int(port))) as server,
            ):
                threading.Thread(target=pump, args=(client, server, -1), daemon=True).start()
                pump(server, client, at)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_bundle_keeps_its_order_ties_strides_and_metadata(source, daemon):
    base = np.random.default_rng(0).random((1500, 1001), np.float32)
    tensors = {
        "z": base,
        "empty": np.zeros((0, 3)),
        "view": base[1:].T,
        "one": np.array(7, np.int8),
        "last": np.zeros(0),
    }
    tensors |= {str(i): np.full(i, i) for i in range(300)}
    source.store.publish("m", tensors, {"step": "5"})
    assert daemon.ctl("pull", "m", "--from", source.address).stdout.startswith(
        "pulled m: 305 tensors, "
    )
    copy = daemon.store.bundle("m")
    assert (list(copy), copy.metadata) == (list(tensors), {"step": "5"})
    for key, values in tensors.items():
        np.testing.assert_array_equal(copy[key].numpy(), values, strict=True)
    assert copy["view"].shares_storage(copy["z"])
    assert copy["view"].stride() == (1, 1001)
    source.store.publish("m", {})
    report = json.loads(daemon.ctl("--json", "pull", "m", "--from", source.address).stdout)
    assert (report["member_count"], report["version"], copy.stale) == (
        0,
        daemon.store.bundle("m").version,
        True,
    )


def test_an_export_is_as_the_proto_describes_it(source):
    source.store.publish("m", {"a": np.int8([1, 2, 3]), "b": np.int16([4])})
    first, *middle, last = source.rpc.Export(pb.ExportRequest(name="m"))
    data = b"".join(response.data for response in middle)
    assert data == bytes([1, 2, 3, 4, 0])
    assert pb.Manifest.FromString(first.manifest).stamp.revision == source.store.bundle("m").version
    assert last.checksum == xxhash.xxh3_64_intdigest(first.manifest + data)


def test_refusals(source, daemon, tmp_path):
    source.store.create("torn", 1)
    source.tear("torn")
    source.store.channel("channel", 1)
    source.store.create("clash", 1)
    daemon.store.publish("clash", {})
    (tmp_path / "wrong").write_text("guess")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for text, name, address, flags, options in [
            ("nothing has this name", "missing", source.address, [], {}),
            ("is torn", "torn", source.address, [], {}),
            ("channel", "channel", source.address, [], {}),
            ("taken by a bundle", "clash", source.address, [], {}),
            ("token is wrong", "torn", source.address, ["--token-file", tmp_path / "wrong"], {}),
            (
                "token is wrong",
                "torn",
                source.address,
                ["--token-file", tmp_path / "wrong", "--follow"],
                {},
            ),
            ("needs a token", "torn", source.address, [], {"env": {}}),
            ("HOST:PORT", "torn", "nonsense", [], {}),
            ("refused", "torn", f"127.0.0.1:{closed.getsockname()[1]}", [], {}),
        ]:
            assert (
                text
                in daemon.ctl("pull", name, "--from", address, *flags, status=1, **options).stderr
            )
    assert [entry.name for entry in daemon.store.list()] == ["clash"]


def test_tls_checks_the_authority_and_the_name(launch, daemon, source, token_file, certify):
    certificate, key = certify("DNS:localhost")
    secure = launch(
        "--listen",
        "127.0.0.1:0",
        "--token-file",
        token_file,
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
    )
    values = np.arange(4 * MIB)
    secure.store.put("x", values)
    by_name = secure.address.replace("127.0.0.1", "localhost")
    for text, address, flags in [
        ("not trusted: IP address mismatch", secure.address, ["--tls-ca", certificate]),
        ("not trusted", by_name, ["--tls-ca", certify("DNS:localhost")[0]]),
        ("no certificate", by_name, ["--tls-ca", token_file]),
        ("if the daemon uses TLS", by_name, []),
        ("handshake failed", source.address, ["--tls-ca", certificate]),
    ]:
        assert text in daemon.ctl("pull", "x", "--from", address, *flags, status=1).stderr
    daemon.ctl("pull", "x", "--from", by_name, "--tls-ca", certificate)
    np.testing.assert_array_equal(daemon.store.open("x").numpy(), values)


@pytest.mark.parametrize("fault", ["flipped bit", "cut", "source killed", "puller killed"])
def test_an_interrupted_pull_leaves_the_old_version(source, daemon, fault):
    version = daemon.store.publish("m", {"w": np.ones(3)})
    source.store.publish("m", {"w": np.full(16 * MIB, 2.0)})

    def act(chunk, index):
        if fault == "flipped bit":
            chunk[index] ^= 1
        elif fault == "cut":
            raise OSError
        else:
            (source if fault == "source killed" else puller).kill()

    with (
        relay(source.address, 5_000_000, act) as address,
        running(
            TENSORCTL,
            "--socket",
            daemon.socket,
            "pull",
            "m",
            "--from",
            address,
            stderr=subprocess.PIPE,
        ) as puller,
    ):
        error = puller.communicate(timeout=PATIENCE)[1]
    assert puller.returncode == (-9 if fault == "puller killed" else 1)
    assert ("checksum is wrong" in error) == (fault == "flipped bit")
    old = daemon.store.bundle("m")
    assert (old.version, old["w"].tolist()) == (version, [1, 1, 1])
    eventually(lambda: daemon.store.status().unnamed_bytes == 0)


def test_a_pull_asks_again_if_the_source_gave_up_while_it_allocated(source, daemon):
    values = np.arange(8 * MIB)
    source.store.put("x", values)

    def stop_the_store(chunk, index):
        daemon.process.send_signal(signal.SIGSTOP)
        os.waitpid(daemon.process.pid, os.WUNTRACED)

    def give_up(chunk, index):
        time.sleep(3)  # That is what makes the allocation slow.
        daemon.process.send_signal(signal.SIGCONT)
        raise OSError

    with (
        relay(source.address, 2 * MIB, give_up) as inner,
        relay(inner, 0, stop_the_store) as address,
    ):
        daemon.ctl("pull", "x", "--from", address)
    np.testing.assert_array_equal(daemon.store.open("x").numpy(), values)


DATA, HEADERS, RST_STREAM, SETTINGS = 0, 1, 3, 4


def frame(kind, payload, flags=0, stream=1):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def headers(status, content_type, *more):
    fields = [(":status", str(status)), ("content-type", content_type), *more]
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields)
    return frame(HEADERS, block.encode(), flags=4)


def page(status, *more):
    return headers(status, "text/html", *more) + frame(DATA, b"<html>Sorry</html>", flags=1)


def reset(code):
    return frame(RST_STREAM, struct.pack(">I", code))


GRPC = headers(200, "application/grpc")


@pytest.mark.parametrize(
    ("reply", "text", "may_pass"),
    [(page(status), f"HTTP status {status}", False) for status in (401, 403, 404)]
    + [(page(status), f"HTTP status {status}", True) for status in (200, 400, 429, 500, 502, 504)]
    + [
        (page(503, ("grpc-status", "7"), ("grpc-message", "by policy")), "by policy", False),
        (GRPC + frame(DATA, b"", flags=1), "lacks its trailers", True),
        (GRPC + frame(DATA, b"\0\0\0\0\2\x12\x7f"), "corrupted on its way", True),
        (GRPC + reset(0), "reset with HTTP/2's NO_ERROR", True),
        (GRPC + reset(2), "reset with HTTP/2's INTERNAL_ERROR", True),
        (reset(7), "REFUSED_STREAM", True),
        (reset(8), "CANCEL", True),
        (reset(11), "overloaded: the call was reset with HTTP/2's ENHANCE_YOUR_CALM", True),
        (reset(12), "INADEQUATE_SECURITY", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_proxys_answer_is_named_and_ends_a_follower_only_if_it_will_not_pass(
    daemon, token_file, reply, text, may_pass
):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(PATIENCE)
        command = [TENSORCTL, "--socket", daemon.socket, "pull", "x", "--follow"]
        command += ["--from", f"127.0.0.1:{proxy.getsockname()[1]}", "--token-file", token_file]
        with running(*command, stderr=subprocess.PIPE) as follower, proxy.accept()[0] as client:
            client.recv(MIB)
            client.sendall(frame(SETTINGS, b"", stream=0) + reply)
            line = follower.stderr.readline()
            assert (text in line, "TLS" in line, "trying again" in line) == (True, False, may_pass)
            assert may_pass or follower.wait(PATIENCE) == 1


@pytest.mark.parametrize("kind", ["bundle", "members", "tensor"])
def test_follow_outlasts_deletion_and_restarts(source, daemon, token_file, kind):
    address = source.address

    def put(value):
        if kind == "members" and source.store.list():
            source.store.open("m:w").fill_(value)
        elif kind != "tensor":
            source.store.publish("m", {"unwritten": [0], "w": [value]})
        elif source.store.list():
            source.store.open("m").fill_(value)
        else:
            source.store.put("m", [value])

    def expect(value):
        assert json.loads(follower.stdout.readline())["name"] == "m"
        assert daemon.store.open("m" if kind == "tensor" else "m:w").item() == value

    command = [
        TENSORCTL,
        "--json",
        "--socket",
        daemon.socket,
        "pull",
        "m",
        "--from",
        address,
        "--follow",
    ]
    with running(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        for value in (1, 2):
            put(value)
            expect(value)
        source.store.delete("m")
        put(3)
        expect(3)
        source.kill()
        assert "trying again" in follower.stderr.readline()
        source.start("--listen", address, "--token-file", token_file)
        daemon.kill()
        daemon.start()
        put(4)
        expect(4)

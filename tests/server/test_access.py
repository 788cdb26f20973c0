"""Who gets in: other users by the files, and anyone by TCP."""

import contextlib
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import grpc
import pytest
import tensord_pb2 as pb
from harness import (
    DIRECT,
    PATIENCE,
    PROGRAMS,
    TENSORD,
    TOKEN,
    Daemon,
    eventually,
    open_files,
    refused,
    run,
)
from tensord_pb2_grpc import TensorServiceStub

STRANGER, GUESTS = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to change user")


@pytest.fixture
def remote(launch, token_file):
    daemon = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    daemon.channel = grpc.insecure_channel(daemon.address, DIRECT)
    daemon.tcp = TensorServiceStub(daemon.channel)
    return daemon


def test_tcp_is_off_by_default(daemon):
    process = Path(f"/proc/{daemon.process.pid}")
    ours = set(open_files(daemon.process.pid))
    for table in process.glob("net/tcp*"):
        assert not ours & {f"socket:[{line.split()[9]}]" for line in table.read_text().splitlines()}


@pytest.mark.parametrize(
    "value",
    [
        None,
        "",
        "Bearer ",
        "Bearer open-sesam",
        "Bearer open-sesamE",
        "Bearer open-sesame!",
        "open-sesame",
    ],
)
def test_every_call_over_tcp_needs_the_token(remote, value):
    paths = [
        f"/tensord.v1.TensorService/{m.name}"
        for m in pb.DESCRIPTOR.services_by_name["TensorService"].methods
    ]
    paths += [
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ]
    remote.tcp.Ping(pb.PingRequest(), metadata=TOKEN)  # It does not vouch for the connection.
    for path in paths:
        with refused("UNAUTHENTICATED", "token"):
            list(
                remote.channel.stream_stream(path)(
                    iter([b""]), metadata=[] if value is None else [("authorization", value)]
                )
            )
    assert remote.log.count("whose token is wrong") in (1, 2)
    assert "sesam" not in remote.log


def test_tcp_never_hands_out_local_handles(remote):
    tcp = remote.tcp
    created = tcp.Create(pb.CreateRequest(name="x", shape=[2]), metadata=TOKEN).entry
    opened = tcp.Open(pb.OpenRequest(name="x"), metadata=TOKEN).entry
    for entry in (created, opened):
        assert not entry.HasField("segment")
        assert (entry.contents.members[0].shape, entry.contents.members[0].shm_offset) == ([2], 0)
    table = {"fields": [{"key": "k", "kind": pb.FIELD_KIND_TEXT, "dtype": pb.D_TYPE_UINT8}]}
    for response in (
        tcp.CreateTable(pb.CreateTableRequest(name="t", table=table), metadata=TOKEN),
        tcp.CreateChannel(pb.CreateChannelRequest(name="c", capacity=1), metadata=TOKEN),
    ):
        assert not response.entry.HasField("segment")
    with refused("PERMISSION_DENIED", "Unix socket"):
        next(tcp.OpenMany(pb.OpenManyRequest(names=["x"]), metadata=TOKEN))
    for method in (
        "Allocate",
        "Commit",
        "CommitMany",
        "CreateChannel",
        "CreateTable",
        "GrowTable",
        "Pin",
        "Unpin",
        "Shutdown",
    ):
        with refused("PERMISSION_DENIED", "Unix socket"):
            getattr(tcp, method)(getattr(pb, method + "Request")(), metadata=TOKEN)
    stream = tcp.Lock(pb.LockRequest(write=["x"]), metadata=TOKEN)
    granted = next(stream)
    assert '"gRPC client" on "127.0.0.1:' in remote.ctl("info", "x").stdout
    assert remote.unlock(granted) == {"x": 1}


def test_tls_admits_only_tls_with_the_token(launch, token_file, certify):
    certificate, key = certify()
    daemon = launch(
        "--listen",
        "127.0.0.1:0",
        "--token-file",
        token_file,
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
    )
    secure = TensorServiceStub(
        grpc.secure_channel(
            daemon.address, grpc.ssl_channel_credentials(certificate.read_bytes()), DIRECT
        )
    )
    assert secure.Status(pb.StatusRequest(), metadata=TOKEN).pid == daemon.process.pid
    with refused("UNAUTHENTICATED"):
        secure.Status(pb.StatusRequest())
    with refused("UNAVAILABLE"):
        TensorServiceStub(grpc.insecure_channel(daemon.address, DIRECT)).Ping(
            pb.PingRequest(), metadata=TOKEN
        )


def test_an_unguarded_port_is_refused(token_file, certify, tmp_path):
    certificate, key = certify()
    (tmp_path / "blank").write_text(" \n")
    token, anywhere = ("--token-file", token_file), ("--listen", "0.0.0.0:7411")
    for text, flags in [
        ("needs a token", ["--listen", "127.0.0.1:7411"]),
        ("needs a token", [*anywhere, "--tls-cert", certificate, "--tls-key", key]),
        ("one word", [*anywhere, "--token-file", tmp_path / "blank"]),
        ("needs TLS", [*anywhere, *token]),
        ("needs TLS", ["--listen", "[::]:7411", *token]),
        ("needs both", [*anywhere, *token, "--tls-cert", certificate]),
        ("not the key", [*anywhere, *token, "--tls-cert", certificate, "--tls-key", certify()[1]]),
        ("no certificate", [*anywhere, *token, "--tls-cert", key, "--tls-key", key]),
        ("need --listen", token),
        ("HOST:PORT", ["--listen", "7411", *token]),
        ("HOST:PORT", ["--listen", "127.0.0.1:65536", *token]),
    ]:
        assert text in run(TENSORD, "--check", *flags, status=2).stderr
    run(TENSORD, "--check", *anywhere, *token, "--tls-cert", certificate, "--tls-key", key)


def test_a_taken_port_is_an_error(remote, token_file):
    remote.store.create("x", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        remote.kill()
        for flags in (["--listen", address, "--token-file", token_file], ["--metrics", address]):
            assert (
                "already in use" in run(TENSORD, "--socket", remote.socket, *flags, status=1).stderr
            )
    remote.start()
    remote.store.open("x")


def test_strangers_on_tcp_keep_out_no_local_client_and_delay_no_stop(launch, token_file):
    daemon = launch(
        "--listen", "127.0.0.1:0", "--token-file", token_file, "--max-tcp-connections", "4"
    )
    host, port = daemon.address.split(":")
    with contextlib.ExitStack() as connections:
        for _ in range(20):
            connections.enter_context(socket.create_connection((host, int(port)))).send(b"PRI")
        eventually(lambda: "--max-tcp-connections" in daemon.log)
        daemon.ctl("status")
        daemon.process.terminate()
        assert daemon.process.wait(PATIENCE) == 0


@pytest.fixture
def public():
    """A folder with the programs, which any user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(PROGRAMS / "tensorctl", folder)
        for library in PROGRAMS.parent.glob("lib*/libtensord.so*"):
            shutil.copy(library, folder)
        yield Path(folder)


@needs_root
@pytest.mark.parametrize(
    ("flags", "group", "admitted"),
    [
        ((), GUESTS, False),
        (("--group", str(GUESTS)), STRANGER, False),
        (("--group", str(GUESTS)), GUESTS, True),
    ],
)
def test_another_user_gets_in_only_through_the_group(launch, public, flags, group, admitted):
    daemon = launch(*flags)
    daemon.folder.chmod(0o755)
    file = "/dev/shm" + daemon.rpc.Create(pb.CreateRequest(name="x")).entry.segment.shm_name
    user = {
        "user": STRANGER,
        "group": group,
        "extra_groups": [],
        "env": {"LD_LIBRARY_PATH": public},
        "cwd": public,
    }
    status = 0 if admitted else 1
    result = run(
        public / "tensorctl", "--socket", daemon.socket, "op", "x", "add_", 1, status=status, **user
    )
    assert admitted or "Permission denied" in result.stderr
    run("/bin/dd", f"if={file}", "of=/dev/null", status=status, **user)
    for path in (file, daemon.socket, f"{daemon.socket}.fd"):
        run("/usr/bin/test", "-w", path, status=status, **user)
        assert stat.S_IMODE(os.stat(path).st_mode) == (0o660 if flags else 0o600)


def open_to(group, paths):
    """Those of the paths that a member of the group can read or write."""
    script = 'for path; do if [ -r "$path" ] || [ -w "$path" ]; then echo "$path"; fi; done'
    user = {"user": STRANGER, "group": group, "extra_groups": [], "cwd": "/"}
    return list(map(Path, run("/bin/sh", "-c", script, "sh", *paths, **user).stdout.split()))


@needs_root
def test_every_start_decides_anew_who_gets_in():
    daemon = Daemon()
    daemon.folder.chmod(0o755)
    daemon.socket = daemon.folder / "made/by/the/daemon.sock"
    try:
        for step, group in enumerate([None, GUESTS, STRANGER, None]):
            daemon.start(*(["--group", str(group)] if group else []))
            daemon.store.create(f"small{step}", 1)
            daemon.store.publish(f"bundle{step}", {})
            state = daemon.state
            files = [*state.parent.glob(f"{state.name}?*"), *daemon.socket.parent.iterdir()]
            assert len(files) == 2 * (step + 1) + 4
            files += [daemon.socket.parent, daemon.folder / "made"]
            for other in (GUESTS, STRANGER):
                assert open_to(other, files) == (files if other == group else [])
            assert stat.S_IMODE(state.stat().st_mode) == 0o700
            assert "warning" not in daemon.log
            daemon.kill()
            state.chmod(0o777)
    finally:
        daemon.close()


@needs_root
def test_a_start_changes_nothing_that_is_not_the_daemons(daemon, tmp_path):
    private = tmp_path / "private"
    private.touch(0o600)
    link, foreign = (Path(f"{daemon.state}-{name}") for name in ("link", "foreign"))
    link.symlink_to(private)
    foreign.touch(0o600)
    os.chown(foreign, STRANGER, STRANGER)
    daemon.kill()
    daemon.start("--group", str(GUESTS))  # Its folder also holds the test's log.
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (private, foreign, daemon.folder)]
    assert modes == [0o600, 0o600, 0o700]
    assert f'may not enter "{daemon.folder}"' in daemon.log

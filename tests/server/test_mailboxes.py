"""An Open sends a large tensor's descriptors ahead, to a mailbox that the client has asked for."""

import contextlib
import multiprocessing
import os
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensord
import tensord_pb2 as pb
from harness import DIRECT, MIB, PATIENCE, TOKEN, eventually
from tensord_pb2_grpc import TensorServiceStub

fork = multiprocessing.get_context("fork")


@contextlib.contextmanager
def fd_connection(daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"{daemon.socket}.fd")
        yield connection


def ask_for_mailbox(connection, token):
    """None if it is refused."""
    connection.send(struct.pack("<8sQ", b"mailbox", token))
    reply, fds, _, _ = socket.recv_fds(connection, 256, 1)
    assert (reply[:4] == bytes(4)) == bool(fds)
    return socket.socket(fileno=fds[0]) if fds else None


def collect(mailbox):
    """The ids of the segments in it."""
    ids = []
    mailbox.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while (delivery := socket.recv_fds(mailbox, 32, 2))[0]:
            ids.append(struct.unpack_from("<Q", delivery[0])[0])
            assert os.pread(delivery[1][0], 8, 16) == delivery[0][:8]
            for fd in delivery[1]:
                os.close(fd)
    return ids


def open_to(rpc, name, token, **options):
    request = pb.OpenRequest(name=name, mailbox=token, omit_shm_name=True, tracks_holds=True)
    return rpc.Open(request, timeout=PATIENCE, **options).entry.segment.id


def put_large(store, count):
    for i in range(count):
        store.put(str(i), np.full(MIB, i, "u1"))


def read_all(store, count):
    for i in range(count):
        assert store.open(str(i)).numpy()[-1] == i


def test_a_mailbox_has_the_last_large_segment_that_was_opened_for_it(daemon):
    put_large(daemon.store, 2)
    daemon.store.create("small", 1)
    with fd_connection(daemon) as connection, ask_for_mailbox(connection, 7) as mailbox:
        opened = [open_to(daemon.rpc, str(i % 2), 7) for i in range(500)]
        assert collect(mailbox) == opened[-1:]
        for name, token in [("small", 7), ("0", 8), ("0", 0)]:
            open_to(daemon.rpc, name, token)
        assert collect(mailbox) == []
        with pytest.raises(BrokenPipeError):
            mailbox.send(b"x")
        with fd_connection(daemon) as other:
            assert ask_for_mailbox(other, 7) is ask_for_mailbox(other, 0) is None


@pytest.mark.parametrize("hangs_up", [False, True])
def test_what_is_never_read_keeps_no_memory(daemon, hangs_up):
    put_large(daemon.store, 1)
    with fd_connection(daemon) as connection, ask_for_mailbox(connection, 7) as mailbox:
        open_to(daemon.rpc, "0", 7)
        if hangs_up:
            connection.close()
        daemon.store.delete("0")
        eventually(lambda: not [*Path("/dev/shm").glob(f"{daemon.state.name}-*")])
        assert collect(mailbox) == []


def test_what_is_never_read_gives_way_in_a_full_store(launch):
    daemon = launch("--memory-limit", "16MiB")
    daemon.store.create("x", 10 * MIB, "uint8")
    with fd_connection(daemon) as connection, ask_for_mailbox(connection, 7):
        open_to(daemon.rpc, "x", 7)
        daemon.store.delete("x")
        daemon.store.create("y", 15 * MIB, "uint8")


def test_a_call_over_tcp_brings_nothing(launch, token_file):
    daemon = launch("--listen", "127.0.0.1:0", "--token-file", token_file)
    put_large(daemon.store, 1)
    with fd_connection(daemon) as connection, ask_for_mailbox(connection, 7) as mailbox:
        with grpc.insecure_channel(daemon.address, DIRECT) as channel:
            open_to(TensorServiceStub(channel), "0", 7, metadata=TOKEN)
        assert collect(mailbox) == []


def test_the_library_opens_without_a_request_to_the_fd_socket(daemon):
    def wakes():
        """Of the threads that are not gRPC's. One of them serves the fd socket."""
        count = 0
        for task in Path(f"/proc/{daemon.process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # gRPC's come and go.
                if (status := (task / "status").read_text()).startswith("Name:\ttensord\n"):
                    count += sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status)))
        return count

    put_large(daemon.store, 4)
    before = wakes()
    for _ in range(250):
        read_all(daemon.store, 4)
    assert wakes() - before < 250


def test_a_delivery_is_mapped_as_it_was_asked_for_and_names_its_holder(daemon):
    put_large(daemon.store, 3)
    read_all(daemon.store, 3)
    tensor = daemon.store.open("1", readonly=True)
    assert tensor.readonly
    assert [(each.name, each.pid) for each in daemon.store.holders()] == [("1", os.getpid())]
    daemon.store.delete("1")
    assert daemon.store.status().deleted_bytes > MIB
    assert (tensor.numpy() == 1).all()


def test_threads_children_and_a_restart_each_get_their_own_tensors(daemon):
    def work(_=None):
        for _ in range(50):
            read_all(store, 4)

    store = daemon.store
    put_large(store, 4)
    work()
    child = fork.Process(target=work)
    child.start()
    with ThreadPoolExecutor() as threads:
        [*threads.map(work, range(3))]
    child.join(PATIENCE)
    assert child.exitcode == 0
    daemon.kill()
    daemon.start()
    work()


def test_a_client_does_without_once_the_daemon_has_no_more_mailboxes(launch):
    daemon = launch(prefix=["prlimit", "--nofile=256"])
    put_large(daemon.store, 4)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(fd_connection(daemon)) for _ in range(3)]
        mailboxes = [ask_for_mailbox(each, i + 1) for i, each in enumerate(connections)]
        assert mailboxes.pop() is None
        for mailbox in mailboxes:
            stack.enter_context(mailbox)
        read_all(tensord.connect(daemon.socket), 4)

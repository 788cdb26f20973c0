"""Mapping a segment by name, and what a client can do to one."""

import mmap
import os

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import MIB, eventually, refused


def map_by_name(daemon, name, dtype):
    entry = daemon.rpc.Open(pb.OpenRequest(name=name)).entry
    member = entry.contents.members[0]
    with open("/dev/shm" + entry.segment.shm_name, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    strides = [stride * np.dtype(dtype).itemsize for stride in member.strides]
    return np.ndarray(member.shape, dtype, memory, member.shm_offset, strides)


def test_a_view_of_a_member_is_mapped_by_name(daemon):
    base = np.arange(12).reshape(3, 4)
    daemon.store.publish("b", {"first": np.ones(3), "base": base, "view": base[1:].T})
    view = map_by_name(daemon, "b:view", "i8")
    assert view.tolist() == base[1:].T.tolist()
    view[0, 0] = -1
    assert daemon.store.open("b:base")[1, 0].item() == -1


@pytest.mark.parametrize("restart", [False, True])
def test_memory_that_was_mapped_by_name_is_never_recycled(daemon, restart):
    daemon.store.create("pooled", MIB)
    daemon.store.delete("pooled")
    assert daemon.store.status().pooled_bytes > 0
    daemon.store.create("x", MIB, fill=1)
    view = map_by_name(daemon, "x", "f4")
    if restart:
        daemon.kill()
        daemon.start()
    daemon.store.delete("x")
    assert daemon.store.status().pooled_bytes == 0
    daemon.store.create("y", MIB, fill=2)
    assert view.min() == view.max() == 1


@pytest.mark.parametrize("keep", [0, MIB])
def test_truncation_during_a_call_fails_only_that_call(daemon, keep):
    daemon.store.create("other", 1)
    entry = daemon.rpc.Create(pb.CreateRequest(name="x", shape=[32 * MIB])).entry
    reading = daemon.rpc.Read(pb.ReadRequest(name="x"))
    next(reading)
    os.truncate("/dev/shm" + entry.segment.shm_name, keep)
    with refused("UNAVAILABLE", "truncated during the call"):
        list(reading)
    with refused("UNAVAILABLE", "damaged"):
        daemon.add("x")
    assert daemon.add("other") == 1


def test_a_client_that_scribbles_and_truncates_cannot_hurt_the_daemon(daemon):
    for round in range(30):
        name = daemon.rpc.Create(
            pb.CreateRequest(name=f"x{round}", shape=[4 * MIB])
        ).entry.segment.shm_name
        request = pb.ApplyRequest(name=f"x{round}", op=pb.OP_EXP)
        calls = [daemon.rpc.Apply.future(request, timeout=2) for _ in range(4)]
        calls.append(
            daemon.rpc.Wait.future(pb.WaitRequest(name=f"x{round}", newer_than=3), timeout=2)
        )
        calls[0].exception()
        with open("/dev/shm" + name, "r+b") as file:
            file.seek(64)
            file.write(b"\xff" * 20_000)
            file.truncate([20 * MIB, MIB, 0][round % 3])
        daemon.ctl("top")
        daemon.store.delete(f"x{round}")
        for call in calls:
            call.exception()
    eventually(lambda: daemon.store.status().used_bytes == 0)

"""What versions say of a tensor or a bundle whose name is rebound."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord_pb2 as pb
from harness import MIB, PATIENCE, eventually, keeps_readers_out, refused


def stored(name, *slices):
    return pb.Operand(tensor=pb.TensorRef(name=name, slice=slices))


@pytest.mark.parametrize("size", [2, MIB])
@pytest.mark.parametrize("how", ["overwritten", "deleted", "deleted before a restart"])
@pytest.mark.parametrize("name", ["x", "b:x"])
def test_a_version_of_a_replaced_tensor_never_matches_again(daemon, name, how, size):
    ones = np.ones(size, "f4")

    def make():
        if name == "x":
            daemon.store.put("x", ones, overwrite=True)
        else:
            daemon.store.publish("b", {"unwritten": np.zeros(1), "x": ones})
        return daemon.rpc.Wait(pb.WaitRequest(name=name)).version

    seen = [make()]
    assert seen == [0]
    for _ in range(2):
        seen += [daemon.add(name), daemon.add(name)]
        if how != "overwritten":
            daemon.store.delete(name[0])
        if "restart" in how:
            daemon.kill()
            daemon.start()
        version = make()
        assert version == daemon.store.open(name).version > max(seen)
        for old in seen:
            with refused("ABORTED", "was expected"):
                daemon.write(name, ones * 5, if_version=old)
            with refused("ABORTED", "was expected"):
                daemon.add(name, if_version=old)
        waiting = pb.WaitRequest(name=name, newer_than=seen[-1])
        assert daemon.rpc.Wait(waiting, timeout=PATIENCE).version == version
        assert daemon.add(name, if_version=version) == version + 1
        assert (daemon.read(name) == 2).all()
    assert daemon.store.create("another", 1).version == 0


def test_a_name_that_only_the_libraries_have_used_starts_again_at_0(daemon):
    for _ in range(2):
        assert daemon.store.put("x", np.ones(1), overwrite=True).version == 0
        daemon.store.open("x").add_(1)
        daemon.store.publish("b", {"x": np.ones(1)})
        assert daemon.store.open("b:x").add_(1).version == 1
    daemon.store.delete("x")
    assert daemon.store.create("x", 1).version == 0


@pytest.mark.parametrize("call", ["Write", "Apply"])
def test_a_change_that_was_waiting_for_a_replaced_tensor_is_refused(daemon, call):
    old = daemon.store.create("x", 1)
    with daemon.holder("store.open('x').read()") as holder, ThreadPoolExecutor() as pool:
        if call == "Write":
            changing = pool.submit(daemon.write, "x", np.float32([1]), if_version=0)
        else:
            changing = pool.submit(daemon.add, "x", if_version=0)
        eventually(lambda: keeps_readers_out(old))
        new = daemon.store.put("x", np.float32([5]), overwrite=True)
        holder.communicate("\n")
        with refused("ABORTED", "rebound"):
            changing.result()
    assert (old.item(), old.version, new.item()) == (0, 0, 5)


def test_a_read_names_the_bundles_version_and_can_insist_on_it(daemon):
    def bundle_version(name, **fields):
        (response,) = daemon.rpc.Read(pb.ReadRequest(name=name, **fields))
        return response.bundle_version

    first = daemon.store.publish("b", {"x": [1]})
    assert bundle_version("b:x") == bundle_version("b:x", if_bundle_version=first) == first
    second = daemon.store.publish("b", {"x": [2]})
    assert bundle_version("b:x") == second
    with refused("ABORTED", f"bundle version {second} but version {first}"):
        bundle_version("b:x", if_bundle_version=first)
    daemon.store.create("x", 1)
    assert bundle_version("x") == 0


@pytest.mark.parametrize("how", ["published", "deleted"])
def test_a_lock_keeps_the_version_that_it_has_locked(daemon, how):
    total = daemon.store.create("total", 1)
    version = daemon.store.publish("b", {"x": [1.0], "y": [2.0], "z": [3.0]})
    _stream, granted = daemon.lock(read=["b"], write=["total", "b:z"])
    token = {"lock_token": granted.lock_token}
    assert (set(granted.revisions), granted.revisions["b"]) == ({"b", "total"}, version)
    if how == "published":
        daemon.store.publish("b", {"x": [10.0], "z": [30.0]})
    else:
        daemon.store.delete("b")
    assert daemon.read("b:y", if_bundle_version=version, **token).tolist() == [2]
    operands = [stored("b:x"), stored("b:y")]
    daemon.rpc.Apply(pb.ApplyRequest(name="total", op=pb.OP_ADDCMUL, operands=operands, **token))
    with refused("ABORTED" if how == "published" else "NOT_FOUND"):
        daemon.add("b:z", **token)
    daemon.unlock(granted)
    assert total.item() == 2


def test_the_operands_of_one_op_are_of_one_version(daemon):
    count = daemon.store.create("count", 1)
    daemon.store.publish("b", {"x": [1.0], "y": [1.0]})
    request = pb.ApplyRequest(
        name="count", op=pb.OP_ADDCDIV, operands=[stored("b:x"), stored("b:y")]
    )
    with ThreadPoolExecutor() as pool:
        states = ({"x": [float(i)], "y": [float(i)]} for i in range(2, 500))
        publishing = pool.submit(lambda: [daemon.store.publish("b", each) for each in states])
        while not publishing.done():
            assert daemon.rpc.Apply(request).version == count.item()
        publishing.result()

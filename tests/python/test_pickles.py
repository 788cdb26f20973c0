"""Plain pickle, torch.save and deepcopy store values, and x.reference() refers."""

import copy
import pickle
import signal

import numpy as np
import pytest
import tensord
import torch
from support import DTYPES, PATIENCE, finish, fork, run_python, tear

protocols = pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))


def bits(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def same(ours, expected):
    return (ours.dtype, ours.shape) == (expected.dtype, expected.shape) and torch.equal(
        bits(ours), bits(expected)
    )


@pytest.fixture
def state():
    table = torch.arange(12.0).reshape(3, 4)
    return {
        "table": table,
        "tied": table,
        "column": table[:, 1],
        "half": torch.tensor([0.1], dtype=torch.bfloat16),
        "empty": torch.empty(0, 2),
        "step": torch.tensor(7),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pickle_has_the_values_of_any_view(scratch, dtype):
    source = (torch.arange(24).reshape(2, 3, 4) % 5).to(getattr(torch, dtype))
    for view in (
        lambda x: x,
        lambda x: x.permute(2, 0, 1)[1::2],
        lambda x: x[1, 2, 3],
        lambda x: x[:, :0],
        lambda x: x[:1].expand(5, 3, 4),
    ):
        tensor = scratch.tensor(source)
        pickled = pickle.dumps(view(tensor))
        tensor.zero_()
        assert same(pickle.loads(pickled).torch(), view(source))


def test_a_pickle_of_a_view_has_nothing_else_and_pins_nothing(store):
    assert len(pickle.dumps(store.create(None, 2**20)[:2])) < 200
    assert store.status().used_bytes == 0


@protocols
def test_what_pickle_loads_is_read_only(store, protocol):
    store.publish("m", {"w": [1.0]})
    tensor, bundle = pickle.loads(
        pickle.dumps((store.open("m:w"), store.bundle("m", readonly=False)), protocol)
    )
    for loaded in (tensor, bundle["w"]):
        with pytest.raises(tensord.PermissionDenied, match=r"reference\(\)"):
            loaded.add_(1)
        with pytest.raises(tensord.InvalidArgument, match=r"reference\(\)"):
            loaded.wait(timeout=PATIENCE)
        assert (loaded.tolist(), loaded.numpy().flags.writeable) == ([1], False)


def test_what_pickle_loads_needs_no_daemon(store, tmp_path):
    store.publish("m", {"weight": [[1.0, 2.0]], "bias": [3.0]}, {"k": "v"})
    (tmp_path / "p").write_bytes(pickle.dumps([store.open("m:weight"), store.bundle("m")]))
    store.close()
    assert run_python(f"""
        import copy, pickle, torch
        tensor, bundle = pickle.load(open("{tmp_path}/p", "rb"))
        layer = torch.nn.Linear(2, 1)
        bundle.load_into(layer)
        print((tensor * 2).double().tolist(), layer(torch.ones(2)).item(), bundle.metadata["k"])
        print(copy.deepcopy(bundle)["bias"].add_(1).item(), pickle.loads(pickle.dumps(bundle)).name)
    """).split("\n") == ["[[2.0, 4.0]] 6.0 v", "4.0 m"]  # fmt: skip


def test_pickles_that_are_on_disk_keep_loading():
    tensor = pickle.loads(
        b"ctensord._copies\nload_tensor\n(Vint16\n(I2\nI1\ntC\x04\x01\x00\x02\x00tR."
    )
    bundle = pickle.loads(
        b"ctensord._copies\nload_bundle\n(Vm\nI9\n(C\x02\x05\x06l"
        b"((Vw\nI0\n(Vuint8\n(I1\nt(I1\ntI1\nttl(Vk\nVv\ndtR."
    )
    assert (tensor.tolist(), tensor.dtype) == ([[1], [2]], "int16")
    assert (bundle.version, bundle["w"].tolist(), bundle.metadata) == (9, [6], {"k": "v"})


def test_a_damaged_pickle_is_refused():
    with pytest.raises(tensord.InvalidArgument):
        pickle.loads(b"ctensord._copies\nload_tensor\n(Vint16\n(I3\ntC\x04\x01\x00\x02\x00tR.")


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_bundle_keeps_its_layout_and_not_its_memory(store, state, copier):
    store.publish("m", state | {"sparse": torch.eye(2).to_sparse()}, {"k": "v"})
    live = store.bundle("m", readonly=False)
    copied = copier(live)
    for member in live.values():
        member.zero_()
    assert (list(copied), copied.metadata, copied.version) == (list(live), {"k": "v"}, live.version)
    assert all(same(copied[key].torch(), state[key]) for key in state)
    assert all(copied[key].stride() == live[key].stride() for key in live)
    assert copied["column"].shares_storage(copied["tied"])
    assert torch.equal(copied.torch()["sparse"].to_dense(), torch.eye(2))


def test_a_deep_copy_of_a_bundle_is_writable_and_freed(store):
    store.publish("m", {"w": np.zeros(2**18)})
    live, used = store.bundle("m"), store.status().used_bytes
    copied = copy.deepcopy(live)
    assert (copied["w"].fill_(7)[0].item(), live["w"][0].item()) == (7, 0)
    assert copy.copy(live)["w"].shares_storage(live["w"])
    del copied
    assert store.status().used_bytes == used


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save_writes_an_ordinary_checkpoint(store, state, tmp_path, zipped):
    store.publish("m", state, {"k": "v"})
    bundle = store.bundle("m", readonly=False)
    saved = {"bundle": bundle, "members": dict(bundle)}
    torch.save(saved, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert b"tensord" not in (tmp_path / "m.pt").read_bytes()
    loaded = torch.load(tmp_path / "m.pt", weights_only=zipped)
    for part in loaded.values():
        assert list(part) == list(state)
        assert all(same(part[key], state[key]) for key in state)
    assert loaded["bundle"].metadata == {"k": "v"}
    assert loaded["bundle"]["tied"].data_ptr() == loaded["bundle"]["table"].data_ptr()


def test_torn_values_are_not_copied(store, tmp_path):
    store.publish("m", {"w": [1]})
    tear(store.open("m:w"))
    for x in (store.open("m:w"), store.bundle("m")):
        for copier in (pickle.dumps, copy.deepcopy, lambda x: torch.save(x, tmp_path / "x")):
            with pytest.raises(tensord.Torn):
                copier(x)


def test_a_pickle_of_a_bundle_is_of_one_moment(store):
    store.publish("m", {"a": np.zeros(10_000), "b": np.zeros(10_000)})
    bundle = store.bundle("m", readonly=False)

    def write():
        while True:
            with bundle.write():
                bundle["a"].add_(1), bundle["b"].add_(1)

    writer = fork.Process(target=write, daemon=True)
    writer.start()
    try:
        for _ in range(100):
            bundle["a"].wait(timeout=PATIENCE)
            loaded = pickle.loads(pickle.dumps(bundle))
            assert loaded["a"][0].item() == loaded["b"][-1].item()
    finally:
        writer.kill()
        writer.join()
    assert writer.exitcode == -signal.SIGKILL


@protocols
def test_a_reference_loads_as_what_it_is_of(store, protocol):
    store.publish("m", {"w": [0]})
    things = store.create(None, 2), store.bundle("m", readonly=False), store.channel(None, 1)
    pickled = pickle.dumps([thing.reference() for thing in things], protocol)
    tensor, bundle, channel = pickle.loads(pickled)
    tensor.add_(1), bundle["w"].add_(2), channel.close_send()
    assert (things[0].tolist(), things[1]["w"].item()) == ([1, 1], 2)
    assert things[2].status().closed


def test_multiprocessing_shares_bundles_and_passes_on_what_pickle_loaded(store):
    store.publish("m", {"w": [1]})
    loaded = pickle.loads(pickle.dumps(store.bundle("m")))
    queue = fork.SimpleQueue()

    def work():
        live, staged, bundle, tensor, view = queue.get()
        staged["w"].add_(live["w"].add_(bundle["w"]).add_(tensor).add_(view))
        assert tensor.readonly

    with store.stage("n", {"w": (1, "int64")}) as staged:
        worker = fork.Process(target=work)
        worker.start()
        live = store.bundle("m", readonly=False)
        queue.put((live, staged, loaded, loaded["w"], loaded["w"].torch()))
        finish(worker)
    assert store.open("m:w").item() == store.open("n:w").item() == 4
    # Neither side would see the other's writes.
    with pytest.raises(tensord.InvalidArgument, match="in no store"):
        queue.put(loaded["w"].clone())
    # An empty socket would stand for this user's own daemon, and start it.
    assert all(b"" not in pipe.sockets for pipe in tensord._queues._pipes.values())

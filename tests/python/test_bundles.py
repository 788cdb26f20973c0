"""Publishing, staging, electing a builder, and loading into modules."""

import contextlib
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import tensord
import torch
from support import PATIENCE, Holder, finish, fork


def network():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 5)
    )
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("scale", torch.rand(()), persistent=False)
    return model


def test_a_bundle_is_a_mapping_in_order_with_metadata(store):
    state = {"z": np.arange(3), "a": {"b": torch.ones(2).bfloat16(), "epoch": 7}, "c": [1.5]}
    version = store.publish("m", {**state, "odd": object()}, metadata={"by": "me"}, skip="odd")
    bundle = store.bundle("m")
    assert (list(bundle), bundle.version) == (["z", "a.b", "c"], version)
    assert bundle.metadata == {"a.epoch": "7", "by": "me"}
    assert bundle.numpy()["z"].tolist() == bundle.torch()["z"].tolist() == [0, 1, 2]
    assert ("q" in bundle, bundle["a.b"].dtype, bundle["z"].readonly) == (False, "bfloat16", True)
    assert not any(key in bundle for key in (0, None, "\udce9", b"z", ""))
    store.bundle("m", readonly=False)["z"].add_(1)
    assert (bundle["z"].tolist(), bundle["z"].version, bundle.stale) == ([1, 2, 3], 1, False)
    bundle.torch()["z"].zero_()
    assert bundle["z"].tolist() == [1, 2, 3]


def test_ties_survive_and_a_lone_view_brings_only_its_elements(store):
    base, large = torch.arange(12.0).reshape(3, 4), torch.zeros(10**6)
    array = np.arange(4)
    sources = {"a": base, "b": base, "c": base.t()[1:], "d": base.view(torch.uint8)[1, 1:]}
    sources |= {"small": large[::100_000], "x": array, "y": array[::-1]}
    store.publish("m", sources)
    bundle = store.bundle("m", readonly=False)
    assert {key: t.tolist() for key, t in bundle.items()} == {
        k: t.tolist() for k, t in sources.items()
    }
    assert all(bundle["a"].shares_storage(bundle[key]) for key in "bcd")
    assert store.list()[0].nbytes < 200
    store.publish("again", bundle)
    again = store.bundle("again").torch()
    assert again["a"].untyped_storage() is again["c"].untyped_storage()


def test_columns_of_a_table_bring_no_others(store, tmp_path):
    table = np.full((2_000_000, 3), 7, np.int8)
    store.publish("m", {"x": table[:, 0], "y": table[:, 2]})
    assert store.list()[0].nbytes == 2 * len(table)
    table = torch.full((100, 5), 123456.789)
    table[:, :2] = 1
    store.publish(
        "m", {"xy": table[:, :2], "y": table[:, 1], "windows": table[:, 0].unfold(0, 3, 1)}
    )
    store.save("m", tmp_path / "m.pt")
    assert store.open("m:xy").shares_storage(store.open("m:windows"))
    assert table[0, 4].numpy().tobytes() not in (tmp_path / "m.pt").read_bytes()


def test_views_are_tied_exactly_if_they_overlap_and_nothing_else_is_stored(store):
    generator = np.random.default_rng(0)

    def random_view(base):
        starts = [generator.integers(size) for size in base.shape]
        view = base[
            tuple(slice(a, a + generator.integers(1, 7), generator.integers(1, 4)) for a in starts)
        ]
        view = view.transpose(generator.permutation(3))
        return np.broadcast_to(view, (2, *view.shape)) if generator.random() < 0.2 else view

    for _ in range(300):
        base = np.arange(1, 121, dtype="int16")
        shapes = generator.choice([(4, 5, 6), (2, 3, 20), (1, 1, 120)], 4)
        views = [random_view(base.reshape(shape)) for shape in shapes]
        store.publish("m", views)
        members = list(store.bundle("m").values())
        overlaps = np.array([[np.shares_memory(a, b) for a in views] for b in views])
        ties = [[a.shares_storage(b) for a in members] for b in members]
        assert ties == np.linalg.matrix_power(overlaps, 3).tolist()
        assert [member.tolist() for member in members] == [view.tolist() for view in views]
        stored = np.concatenate([member._storage().numpy().view("int16") for member in members])
        assert set(stored) - {0} == {value for view in views for value in view.flat}


def test_readers_never_see_half_a_version_and_old_ones_are_freed(store):
    def publish():
        for value in range(1, 200):
            store.publish("m", {str(key): np.full(200_000, value) for key in range(3)})

    publisher = fork.Process(target=publish)
    publisher.start()
    first = bundle = store.bundle("m", timeout=PATIENCE)
    kept = first["0"][0].item()
    while bundle["0"][0] != 199:
        bundle = store.bundle("m", newer_than=bundle.version, timeout=PATIENCE)
        assert np.unique(list(bundle.numpy().values())).size == 1
    finish(publisher)
    assert np.unique(list(first.numpy().values())).tolist() == [kept]
    del first
    assert store.status().unnamed_bytes == 0


def test_stage_commits_on_leaving_unless_it_raises_or_loses(store):
    layout = {"w": ((2,), "int32")}
    with store.stage("m", layout, if_version=0) as staged:
        staged["w"].fill_(1)
        assert store.list() == []
    with contextlib.suppress(KeyError), store.stage("m", layout):
        raise KeyError
    assert store.bundle("m").version == staged.version
    with pytest.raises(tensord.Conflict), store.stage("m", layout, if_version=staged.version):
        store.publish("m", {"w": [5]})
    assert store.bundle("m")["w"].tolist() == [5]


def test_a_whole_bundle_locks_and_pickles(store):
    store.publish("m", {"a": [1], "b": [2]}, {"k": "v"})
    bundle = store.bundle("m", readonly=False)
    with Holder(bundle.read), pytest.raises(tensord.Timeout):
        bundle.write(timeout=0).__enter__()
    pickled, version = pickle.dumps(bundle.reference()), bundle.version
    del bundle
    store.delete("m")
    loaded = pickle.loads(pickled)
    assert (loaded.version, loaded.stale, loaded.metadata, loaded["b"].item()) == (
        version,
        True,
        {"k": "v"},
        2,
    )


def test_one_caller_builds_and_another_takes_over_if_it_fails(store):
    builds = store.create("builds", (), "int32")

    def build():
        attempt = builds.add_(1).item()
        time.sleep(0.1)  # So that the others are waiting.
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if attempt == 2:
            raise SystemExit(7)
        return {"x": [attempt]}

    def get():
        assert store.get_or_publish("data", build)["x"].item() == 3

    callers = [fork.Process(target=get) for _ in range(6)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join(PATIENCE)
    assert sorted(caller.exitcode for caller in callers) == [-9, 0, 0, 0, 0, 7]
    assert builds.item() == 3


def test_a_builder_fills_a_layout_while_others_time_out(store):
    outcomes = []

    def impatient():
        with pytest.raises(tensord.Timeout, match="still building"):
            store.get_or_publish("data", dict, timeout=0.01)
        outcomes.append("timed out")

    def build(staged):
        other = threading.Thread(target=impatient)
        other.start()
        other.join()
        staged["x"].fill_(4)

    assert store.get_or_publish("data", build, {"x": (2, "int8")})["x"].tolist() == [4, 4]
    assert outcomes == ["timed out"]


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_load_into_keeps_identity_and_ties_and_swaps_versions(store, device):
    with torch.device(device):
        model = network()
    parameters = list(model.parameters())
    model[0].weight.note = "kept"
    sources = [network(), network()]
    scale = (sources[0] if device == "meta" else model).scale.item()
    for source in sources:
        store.publish("m", source)
        store.bundle("m").load_into(model)
        assert torch.equal(model(torch.arange(5)), source(torch.arange(5)))
        assert model.scale == scale
    assert all(
        a is b and type(a) is torch.nn.Parameter
        for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert [p.requires_grad for p in parameters] == [True, True, False, True]
    assert model[2].weight.note == "kept"
    assert tensord.handle(model[2].weight).shares_storage(store.open("m:0.weight"))
    assert store.status().unnamed_bytes == 0


def test_load_into_a_recurrent_module_on_meta_that_then_trains(store):
    source, model = torch.nn.LSTM(2, 2), torch.nn.LSTM(2, 2, device="meta")
    store.publish("m", source)
    store.bundle("m", readonly=False).load_into(model)
    for each in (source, model):
        each(torch.ones(3, 2))[0].sum().backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    torch.testing.assert_close(store.bundle("m").torch(), dict(source.state_dict()))


@pytest.mark.parametrize(
    ("change", "device", "strict", "complaint"),
    [
        ({"0.weight": None}, "cpu", True, None),
        ({"scale": None}, "cpu", True, None),
        ({"1.bias": None, "extra": [1]}, "cpu", False, None),
        ({"1.bias": None}, "cpu", True, "missing: 1.bias"),
        ({"extra": [1]}, "cpu", True, "unexpected: extra"),
        ({"2.bias": [1.0]}, "cpu", False, "another shape: 2.bias"),
        ({"2.bias": [1] * 5}, "cpu", False, "gradients"),
        ({"scale": None}, "meta", False, "meta device: scale"),
    ],
)
def test_load_into_changes_everything_or_nothing(store, change, device, strict, complaint):
    state = {**network().state_dict(), "scale": torch.ones(()), **change}
    store.publish("m", {key: value for key, value in state.items() if value is not None})
    with torch.device(device):
        model = network()
    with (
        pytest.raises(tensord.InvalidArgument, match=complaint)
        if complaint
        else contextlib.nullcontext()
    ):
        store.bundle("m").load_into(model, strict=strict)
    assert (tensord.handle(model[0].weight) is None) == bool(complaint)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors_come_back_as_they_were(store, tmp_path):
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    state = {
        "coo": dense.to_sparse(),
        "repeats": torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
        "csr": dense.to_sparse_csr(),
        "plain": dense,
        "q": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "channels": torch.quantize_per_channel(
            dense, torch.tensor([0.1, 0.5]), torch.tensor([0, 1]), 0, torch.qint8
        ),
    }
    store.publish("m", state)
    for suffix in ("safetensors", "npz", "h5", "pt"):
        store.save("m", tmp_path / f"m.{suffix}")
        store.load("m", tmp_path / f"m.{suffix}")
        bundle = store.bundle("m")
        restored = bundle.torch()
        assert (list(restored), bundle.metadata) == (list(state), {})
        for key, tensor in state.items():
            torch.testing.assert_close(restored[key], tensor, rtol=0, atol=0)
        assert not restored["repeats"].is_coalesced()
        assert tensord.handle(restored["csr"].values()) is not None
        assert tensord._native.find_export(restored["q"].data_ptr()) is not None


@pytest.mark.parametrize(
    "action",
    [
        lambda s: s.publish("m", {"a.b": [1], "a": {"b": np.ones(1)}}),
        lambda s: s.publish("m", {"a": [1]}, {"k": 1}),
        lambda s: s.publish("m", torch.ones(1)),
        lambda s: s.publish("m", {"a": torch.ones(1, device="meta")}),
        lambda s: s.stage("m", {"a": (2, 3)}),
        lambda s: s.get_or_publish("m", lambda: None),
    ],
)
def test_bad_input_publishes_nothing(store, action):
    with pytest.raises(tensord.InvalidArgument):
        action(store)
    assert (store.list(), store.status().used_bytes) == ([], 0)

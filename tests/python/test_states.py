"""What goes in by publish or load comes out by state() or save, or is refused by its key."""

import collections
import copy
import enum
import pickle
import random
import re
import threading

import numpy as np
import pytest
import safetensors.torch
import tensord
import torch
from support import run_python
from trees import assert_same, random_tree

SUFFIXES = ["safetensors", "npz", "h5", "pt"]


def through(store, state, **options):
    store.publish("m", state, **options)
    return store.bundle("m").state()


def through_a_file(store, path, **options):
    store.save("m", path)
    store.load("loaded", path, **options)
    return store.bundle("loaded")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_generated_trees_come_back_from_every_format(store, tmp_path, suffix):
    for seed in range(120):
        tree = random_tree(random.Random(f"{suffix} {seed}"))
        store.publish("m", tree, {"by": "me"} if seed % 2 else None)
        ours, loaded = store.bundle("m"), through_a_file(store, tmp_path / f"m.{suffix}")
        for state in (ours.state(), ours.state(copy=False), loaded.state()):
            assert_same(state, tree, f"tree {seed}")
        assert (list(loaded), loaded.metadata) == (list(ours), ours.metadata), seed


class Trainer:
    def __init__(self, seed):
        for each in (random.seed, np.random.seed, torch.manual_seed):
            each(seed)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.generator = np.random.default_rng(seed)

    def train(self, steps):
        for _ in range(steps):
            noise = random.gauss(0, 1) + np.random.randn() + self.generator.random()
            self.optimizer.zero_grad()
            self.model(torch.randn(6, 4) + noise).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()

    def state(self):
        rng = random.getstate(), np.random.get_state(), torch.get_rng_state()
        parts = {name: getattr(self, name).state_dict() for name in ("optimizer", "scheduler")}
        generator = self.generator.bit_generator.state
        return {"model": self.model.state_dict(), **parts, "rng": rng, "generator": generator}

    def resume(self, state):
        for name in ("model", "optimizer", "scheduler"):
            getattr(self, name).load_state_dict(state[name])
        random.setstate(state["rng"][0])
        np.random.set_state(state["rng"][1])
        torch.set_rng_state(state["rng"][2])
        self.generator.bit_generator.state = state["generator"]


@pytest.mark.parametrize("suffix", [None, *SUFFIXES])
def test_training_resumes_bit_for_bit(store, tmp_path, suffix):
    unbroken = Trainer(0)
    unbroken.train(3)
    store.publish("m", unbroken.state() | {"model": unbroken.model})
    unbroken.train(4)
    expected = copy.deepcopy(unbroken.state())
    bundle = through_a_file(store, tmp_path / f"m.{suffix}") if suffix else store.bundle("m")
    resumed = Trainer(1)
    resumed.resume(bundle.state())
    resumed.train(4)
    assert_same(resumed.state(), expected)


def test_copies_are_private_and_keep_ties_and_strides_and_views_follow(store):
    weight, array = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last), np.arange(4.0)
    tied = {"w": weight, "row": weight[1], "a": array, "as torch": torch.from_numpy(array)[1:]}
    store.publish("m", tied)
    bundle = store.bundle("m", readonly=False)
    copies, views = bundle.state(), bundle.state(copy=False)
    copies["w"].zero_()
    copies["a"][1] = 9
    assert (copies["row"].sum(), copies["as torch"][0]) == (0, 9)
    assert copies["w"].stride() == weight.stride()
    assert_same(views, tied)
    bundle["a"].add_(1)
    assert (views["a"][0], copies["a"][0]) == (1, 0)
    assert tensord.handle(copies["w"]) is None


def test_a_copy_is_of_one_moment_and_never_torn(store):
    store.publish("m", {"a": np.zeros(1), "b": np.zeros(1)})
    bundle, states = store.bundle("m", readonly=False), []
    reader = threading.Thread(target=lambda: states.append(store.bundle("m").state()))
    with bundle.write():
        bundle["a"].add_(1)
        reader.start()
        reader.join(0.1)
        bundle["b"].add_(1)
    reader.join()
    assert states == [{"a": 1, "b": 1}]
    with pytest.raises(KeyboardInterrupt), bundle["a"].write():
        raise KeyboardInterrupt
    for is_copy in (True, False):
        with pytest.raises(tensord.Torn):
            bundle.state(copy=is_copy)


Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", "LOW HIGH")


def test_less_usual_values(store):
    values = {
        "counts": collections.defaultdict(list, a=[1]),
        "recent": collections.deque([1.5], maxlen=3),
        "huge": {7**9000: -(7**9000)},
        "texts": np.array([["a\0", "é" * 50]], "T"),
        "wide": np.ones(2, np.longdouble),
        "trainable": [torch.nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)],
        "sparse": torch.eye(2).to_sparse(),
        "tensord": {"state": "not ours"},
        1: "a number",
        "1": "a string",
    }
    state = through(store, values)
    assert state.pop("huge") == values.pop("huge")
    assert_same(state, values)
    assert (state["counts"]["new"], state["recent"].maxlen) == ([], 3)
    assert_same(through(store, {"level": Level.HIGH}), {"level": 2})
    assert through(store, {"at": Point(1, 2)})["at"].y == 2


def test_flat_keys_stay_and_the_callers_metadata_changes_no_value(store):
    state = {"opt": {0: {"step": 3, "m": np.ones(1)}}, "tag": "a", "names": np.array(["x"])}
    assert_same(through(store, state, metadata={"tag": "b"}), state)
    bundle = store.bundle("m")
    assert (list(bundle), bundle.metadata) == (
        ["opt.0.m", "names#bytes"],
        {"opt.0.step": "3", "tag": "b"},
    )
    assert_same(bundle.numpy(), {"opt.0.m": np.ones(1), "names": np.array(["x"])})
    assert bundle.metadata is bundle.metadata


@pytest.mark.parametrize(
    "other",
    [np.ones(1), np.array(["x"]), torch.eye(1).to_sparse()],
    ids=["dense", "strings", "sparse"],
)
def test_two_arrays_with_one_flat_key_are_refused(store, other):
    sparse = torch.eye(2).to_sparse()
    for state in ({"a.b": torch.ones(1), "a": {"b": other}}, {"s": sparse, "s#more": np.ones(1)}):
        with pytest.raises(tensord.InvalidArgument, match="two entries have the key"):
            store.publish("m", state)


def test_a_subclass_of_a_state_dict_keeps_its_versions(store):
    class Mine(collections.OrderedDict):
        pass

    theirs = torch.nn.BatchNorm1d(1).state_dict()
    mine = Mine(theirs)
    mine._metadata = theirs._metadata
    assert through(store, mine)._metadata == {"": {"version": 2}}


def test_a_list_of_numbers_is_a_tensor_and_keeps_every_digit(store):
    lists = {"losses": [0.1, 2], "ragged": [[1], [2, 3]], "mixed": [1, None], "big": [2**64]}
    assert_same(through(store, lists), lists)
    bundle = store.bundle("m", readonly=False)
    assert (list(bundle), bundle["losses"].dtype) == (["losses"], "float32")
    bundle["losses"].fill_(4)
    assert bundle.state()["losses"] == [4, 4]


def test_long_lists_and_texts_are_not_bound_by_the_limit_on_metadata(store):
    state = {"log": {"losses": [i / 7 for i in range(50_000)]}, "text": "x" * (17 << 20)}
    assert through(store, state) == state
    assert store.bundle("m").metadata == {}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_note_beyond_the_limit_on_metadata_comes_back_from_every_format(store, tmp_path, suffix):
    state = {"text": "x" * (17 << 20)}
    store.publish("m", state)
    assert through_a_file(store, tmp_path / f"m.{suffix}").state() == state


class Foreign:
    array = np.ones(4)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_other_libraries_arrays_come_back_as_numpys(store):
    assert_same(through(store, {"w": Foreign()}), {"w": Foreign.array})


@pytest.mark.parametrize(
    "value",
    [
        object(),
        print,
        np.array([{}]),
        np.ma.masked_array(["a"], [True]),
        {object(): 1},
        enum.Enum("E", "A").A,
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_key_unless_skipped(store, value):
    version = store.publish("m", {"w": np.ones(1)})
    state = {"w": np.zeros(1), "more": [1, {"odd": value, "odder": 2}]}
    with pytest.raises(tensord.Unsupported, match=re.escape("skip=['more.1.odd")):
        store.publish("m", state)
    assert store.bundle("m").version == version
    assert through(store, state, skip=["more.1.odd"]) == {"w": 0, "more": [1, {"odder": 2}]}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_skip_leaves_out_a_key_and_all_under_it_wherever_it_is_given(store, tmp_path, suffix):
    items = [torch.full((1,), float(i)) for i in range(3)]
    state = {
        "opt": {"m": items[0], "none": {}},
        "optimal": 1,
        "a.b": b"secret",
        "l": items,
        "s": "secret",
    }
    skip, left = ["opt", "a", "l.0", "s"], {"optimal": 1, "l": items[1:]}
    store.publish("m", state)
    store.publish("again", store.bundle("m"), skip=skip)
    bundles = [store.bundle("again"), through_a_file(store, tmp_path / f"m.{suffix}", skip=skip)]
    store.publish("m", state, skip=skip)
    for bundle in (*bundles, store.bundle("m"), through_a_file(store, tmp_path / f"m.{suffix}")):
        assert_same(bundle.state(), left)
        assert (list(bundle), bundle.metadata) == (["l.1", "l.2"], {"optimal": "1"})
    with pytest.raises(TypeError, match="skip must be"):
        store.publish("m", state, skip=[0])


def test_a_bundle_keeps_its_state_when_published_copied_or_pickled(store):
    state = {"w": [torch.ones(1), np.array(["a"])], "step": 3}
    store.publish("first", state)
    first = store.bundle("first")
    assert_same(through(store, first), state)
    assert_same(through(store, {"in": first}), {"in": state})
    for other in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert_same(other.state(), state)


def test_a_bundle_that_was_no_tree_gives_its_members(store, tmp_path):
    with store.stage("m", {"a.b": (2, "int8")}):
        pass
    assert_same(store.bundle("m").state(), {"a.b": torch.zeros(2, dtype=torch.int8)})
    np.savez(tmp_path / "a.npz", x=np.ones(1))
    store.load("n", tmp_path / "a.npz")
    assert_same(store.bundle("n").state(), {"x": np.ones(1)})
    assert run_python("""
        import sys, tensord
        sys.modules["torch"] = None
        print(repr(tensord.connect().bundle("m").state()))
    """) == "{'a.b': array([0, 0], dtype=int8)}"  # fmt: skip


def test_a_file_that_another_program_changed_gives_what_it_has_now(store, tmp_path):
    one, path = torch.ones(1), tmp_path / "m.safetensors"
    store.publish("m", {"d": {"x": one, "y": one + 1}, "l": [one + 2, one + 3]})
    store.save("m", path)
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()

    def without(key):
        left = {other: tensor for other, tensor in tensors.items() if other != key}
        safetensors.torch.save_file(left | {"new": one}, path, metadata)
        store.load("m", path)
        return store.bundle("m").state()

    assert without("d.x") == {"d": {"y": 2}, "l": [3, 4], "new": 1}
    with pytest.raises(tensord.InvalidArgument, match=r"lacks 'l\.0'"):
        without("l.0")


@pytest.mark.parametrize(
    "note",
    [
        "",
        "[]",
        "[" * 10**5,
        '{"tree": ["os.system", "x", null]}',
        '{"tree": ["list", []]}',
        '{"tree": []}',
    ],
    ids=len,
)
def test_a_bad_note_is_an_error(store, note):
    with store.stage("m", {"w": (1, "int8")}, metadata={"tensord.state": note}):
        pass
    with pytest.raises(tensord.InvalidArgument, match=r"tensord\.state.* is inconsistent"):
        store.bundle("m").state()

"""PyTorch's checkpoints, beside torch.save and torch.load."""

import argparse
import datetime
import json
import os
import subprocess
import sys
import types
import zipfile
from collections import defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tensord
import torch
from trees import assert_same

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")


def same_after_a_round_trip(store, path):
    """Our save of what we loaded is, to torch.load, the file that we loaded."""
    store.load("m", path)
    theirs = torch.load(path, weights_only=False)
    assert_same(store.bundle("m").state(), theirs)
    store.save("m", path.with_name("ours.pt"))
    assert_same(torch.load(path.with_name("ours.pt"), weights_only=False), theirs)
    assert not any(
        "tensord" in name for name in zipfile.ZipFile(path.with_name("ours.pt")).namelist()
    )


def test_nested_checkpoints(store, tmp_path):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    checkpoint = {"model": {"w": image}, "epoch": 3, "history": [0.1, "note", torch.ones(1)]}
    torch.save(checkpoint, tmp_path / "old", _use_new_zipfile_serialization=False)
    with pytest.raises(tensord.InvalidArgument, match="not in the zipfile format"):
        store.load("m", tmp_path / "old")  # PyTorch will not read it without running its code.
    torch.save(checkpoint, tmp_path / "c")
    same_after_a_round_trip(store, tmp_path / "c")
    assert store.bundle("m").metadata == {"epoch": "3", "history.0": "0.1", "history.1": "note"}
    assert list(store.bundle("m")) == ["model.w", "history.2"]
    tensord.share_memory_(torch.zeros(10**6)[:3], "view")
    for suffix in ("pt", "npy", "npz", "h5", "safetensors"):
        store.save("view", tmp_path / f"view.{suffix}")
        assert (tmp_path / f"view.{suffix}").stat().st_size < 5000


def test_everyday_values_load_as_torch_load_gives_them(store, tmp_path):
    values = {
        "args": argparse.Namespace(lr=0.1, out=Path("out"), sizes=np.arange(3), none=None),
        "empty": [argparse.Namespace(), b"", np.zeros((0, 2)), np.str_(""), Path()],
        "simple": types.SimpleNamespace(x=1),
        "scalars": [np.float64(0.6), np.int8(3), np.True_, np.str_("é"), np.datetime64("2020")],
        "arrays": {
            "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
            "names": np.array(["cat", "dog"]),
            "waits": np.array([1, 2], "m8[10s]"),
            "records": np.ones(2, [("a", "i1"), ("b", ">f4", (2,))]),
        },
        "labels": {np.int64(3): "three", (1, 2): Path("x")},
        "when": [datetime.datetime.now(datetime.UTC), datetime.date.today(), datetime.timedelta(1)],
        "others": [
            range(3),
            slice(1, None),
            frozenset([1]),
            {2},
            1j,
            Fraction(1, 3),
            Decimal("1.0"),
        ],
        "torch": [
            torch.int8,
            torch.Size([1]),
            torch.device("cpu"),
            torch.nn.Parameter(torch.ones(1)),
        ],
        "dtype": np.dtype("f2"),
        "rng": np.random.RandomState(0).get_state(),
    }
    torch.save(values, tmp_path / "c.pt")
    same_after_a_round_trip(store, tmp_path / "c.pt")
    assert store.bundle("m").metadata["args.lr"] == "0.1"
    assert not [item for item in torch.serialization.get_safe_globals() if "numpy" in str(item)]


class Settings(dict):
    pass


class Stack(list):
    pass


class Tracker:
    def __reduce__(self):
        return Tracker, (), (1, 2)


def test_other_classes_are_refused_by_key_and_can_be_skipped(store, tmp_path):
    containers = [Settings(a=1, b=2), Stack([1, 2]), defaultdict(list, a=[1]), deque([1, 2])]
    checkpoint = {"w": torch.ones(1), "log": {"by": Tracker()}, "in": containers}
    torch.save(checkpoint | {"objects": np.array([{}, 1])}, tmp_path / "c.pt")
    with pytest.raises(tensord.Unsupported, match=r"c\.pt.*\.Tracker at 'log\.by'.*skip="):
        store.load("m", tmp_path / "c.pt")
    with pytest.raises(tensord.Unsupported, match="dtype object at 'objects'"):
        store.load("m", tmp_path / "c.pt", skip="log")
    assert store.list() == []
    store.load("m", tmp_path / "c.pt", skip=["log.by", "objects", "w"])
    assert store.bundle("m").state() == {
        "log": {},
        "in": [{"a": 1, "b": 2}, [1, 2], {"a": [1]}, [1, 2]],
    }
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(tensord.Unsupported, match=r"Linear.*state_dict"):
        store.load("m", tmp_path / "whole.pt")
    torch.save({"w": torch.ones(1)}, tmp_path / "new.pt", pickle_protocol=5)
    with pytest.raises(tensord.InvalidArgument, match="pickle_protocol"):
        store.load("m", tmp_path / "new.pt")


def test_what_we_save_is_read_by_default_and_comes_back_whole(store, tmp_path):
    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.rand(2), persistent=False)
    state = {
        "model": module,
        "step": 7,
        "mean": np.ones(2),
        "out": Path("x"),
        "names": np.array(["a"]),
    }
    store.publish("m", state, {"by": "me"})
    store.save("m", tmp_path / "m.pt")
    plain = {"model": module.state_dict(), "step": 7, "mean": torch.ones(2).double(), "out": "x"}
    assert_same(torch.load(tmp_path / "m.pt"), plain | {"names": ["a"]})
    store.load("n", tmp_path / "m.pt")
    ours, loaded = store.bundle("m"), store.bundle("n")
    assert_same(
        (loaded.state(), loaded.metadata, loaded.torch()),
        (ours.state(), ours.metadata, ours.torch()),
    )
    torch.save(torch.load(tmp_path / "m.pt") | {"step": 8}, tmp_path / "m.pt")
    store.load("n", tmp_path / "m.pt")
    assert store.bundle("n").state()["step"] == 8


def test_views_of_one_storage_in_two_dtypes_are_refused_by_key(store, tmp_path):
    weight = torch.ones(2)
    store.publish("m", {"w": weight, "bits": weight.view(torch.int32)})
    with pytest.raises(tensord.Unsupported, match="'w' and 'bits'"):
        store.save("m", tmp_path / "m.pt")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_an_archive_that_was_packed_again(store, tmp_path, method):
    base = torch.arange(800.0)
    torch.save({"w": base, "tied": base[8:], "b": torch.ones(5).half()}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "z.pt", "w") as new:
        for i, name in enumerate(old.namelist()):
            new.writestr(name, old.read(name), method if i % 2 else zipfile.ZIP_STORED)
    same_after_a_round_trip(store, tmp_path / "z.pt")
    assert store.open("m:w").shares_storage(store.open("m:tied"))


@pytest.mark.parametrize("name", ["pickle.safetensors", os.fsdecode(b"caf\xe9.pt"), "名前.pt"])
def test_a_checkpoint_is_read_whatever_its_name(store, tmp_path, name):
    store.publish("m", {"w": torch.ones(1)}, {"k": "v"})
    store.save("m", tmp_path / name, format="pytorch")
    store.load("n", tmp_path / name)
    assert (store.open("n:w").item(), store.bundle("n").metadata) == (1, {"k": "v"})


def test_the_index_decides_between_shards(store, tmp_path):
    one, two = torch.ones(1), torch.full((1,), 2.0)
    torch.save({"x": one, "y": one, "more": one}, tmp_path / "1.bin")
    torch.save({"x": two, "y": two}, tmp_path / "2.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "1.bin", "y": "2.bin"}}))
    store.load("m", tmp_path)
    assert store.bundle("m").state() == {"x": one, "more": one, "y": two}
    torch.save({"y": two, "more": two}, tmp_path / "2.bin")
    with pytest.raises(
        tensord.InvalidArgument, match=r"'more' differs between .*2\.bin.* and another"
    ):
        store.load("m", tmp_path)


def test_an_unsafe_pytorch_reads_nothing(store, tmp_path, monkeypatch):
    torch.save({"w": torch.ones(1)}, tmp_path / "c.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(tensord.Unsupported, match=r"2\.9\.1.*2\.10"):
        store.load("m", tmp_path / "c.pt")


def test_a_files_keys_stay_text_in_messages(store, tmp_path):
    key = "\x1b[2J\nforged"
    for value in (torch.ones(1), Tracker()):
        torch.save({key: value}, tmp_path / "c.pt")
        with pytest.raises(tensord.Error, match="forged") as caught:
            store.load("m", tmp_path / "c.pt")
        assert str(caught.value).isprintable()


def test_conversion_leaves_quantized_weights_and_their_scales(store, tmp_path):
    weight = torch.ones(2).to(torch.float8_e4m3fn)
    torch.save(
        {"l.weight": weight, "l.weight_scale": torch.ones(1), "l.bias": torch.ones(2)},
        tmp_path / "c",
    )
    store.load("m", tmp_path / "c", dtype="bfloat16")
    assert [t.dtype for t in store.bundle("m").values()] == ["float8_e4m3fn", "float32", "bfloat16"]


def test_pickled_code_never_runs(store, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Payload()}, tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([Payload()]))
    with pytest.raises(tensord.InvalidArgument, match="more than weights"):
        store.load("m", tmp_path / "a.pt")
    with pytest.raises(tensord.Unsupported, match=r"\|O"):
        store.load("m", tmp_path / "b.npy")
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_save_follows_a_link_and_keeps_the_mode(store, tmp_path):
    store.put("x", [1, 2])
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link.pt").symlink_to("target")
    store.save("x", tmp_path / "link.pt")
    assert torch.load(tmp_path / "target").tolist() == [1, 2]
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600
    with pytest.raises(tensord.NotFound, match="cannot create"):
        store.save("x", tmp_path / "absent/x.pt")


def test_tensorctl_hands_pytorch_files_to_python(store, tmp_path):
    def tensorctl(python, *words):
        environment = {**os.environ, "TENSORD_PYTHON": python}
        return subprocess.run([TENSORCTL, *words], env=environment, capture_output=True, text=True)

    torch.save({"w": torch.ones(2)}, tmp_path / "in")
    assert (
        "1 tensor,"
        in tensorctl(sys.executable, "load", "m", tmp_path / "in", "--dtype", "half").stdout
    )
    assert tensorctl(sys.executable, "save", "m", tmp_path / "out.pt").returncode == 0
    assert torch.load(tmp_path / "out.pt")["w"].dtype == torch.half
    for python, name, cause in [
        (sys.executable, "absent", "nothing has"),
        ("/no/python", "m", "install"),
    ]:
        result = tensorctl(python, "save", name, tmp_path / "out.pt")
        assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (
            1,
            1,
            True,
        )

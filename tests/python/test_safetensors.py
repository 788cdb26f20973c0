"""safetensors files, shards and models' folders, beside the libraries that write them."""

import json
import os
import subprocess

import pytest
import safetensors.numpy
import safetensors.torch
import tensord
import torch
from support import DTYPES

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")


@pytest.mark.parametrize(
    ("pattern", "write"),
    [("model{}.safetensors", safetensors.torch.save_file), ("pytorch_model{}.bin", torch.save)],
)
def test_folders_and_shards(store, tmp_path, pattern, write):
    (tmp_path / "config.json").write_text("{}")
    write({"whole": torch.ones(1)}, tmp_path / pattern.format(""))
    store.load("m", tmp_path)
    assert list(store.bundle("m")) == ["whole"]

    files = {key: pattern.format(f"-0000{i}-of-00002") for i, key in enumerate("ab", 1)}
    index = tmp_path / (pattern.format("") + ".index.json")
    index.write_text(json.dumps({"metadata": {"total_size": 8}, "weight_map": files}, indent=2))
    write({"a": torch.ones(1)}, tmp_path / files["a"])
    with pytest.raises(tensord.NotFound, match=files["b"]):
        store.load("m", tmp_path)
    assert list(store.bundle("m")) == ["whole"]
    write({"b": torch.zeros(1)}, tmp_path / files["b"])
    for path in (tmp_path, index):
        store.load("m", path)
        assert {key: t.item() for key, t in store.bundle("m").items()} == {"a": 1, "b": 0}
    for weight_map, cause in [({"c": files["a"]}, "lacks it"), ({"a": "../x"}, "outside")]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(tensord.InvalidArgument, match=cause):
            store.load("m", index)


def test_safetensors_agrees_with_tensorctl_both_ways(store, tmp_path):
    def tensorctl(*words):
        return json.loads(subprocess.check_output([TENSORCTL, "--json", *words]))

    source = torch.arange(1, 8).reshape(7, 1)
    tensors = {name: source.to(getattr(torch, name)) for name in DTYPES if name != "complex128"}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(2, 0, 3), '名 "前': torch.ones(1)}
    safetensors.torch.save_file(tensors, tmp_path / "theirs", metadata={"a": "b"})
    tensorctl("load", "model", tmp_path / "theirs")
    tensorctl("save", "model", tmp_path / "ours")
    with safetensors.safe_open(tmp_path / "ours", "pt") as saved:
        assert (saved.metadata(), set(saved.keys())) == ({"a": "b"}, set(tensors))
        for key, tensor in tensors.items():
            for copied in (store.open(f"model:{key}").torch(), saved.get_tensor(key)):
                assert (copied.dtype, copied.tolist()) == (tensor.dtype, tensor.tolist())

    transposed = tensord.share_memory_(torch.rand(1500, 1001).t(), "transposed")
    tensorctl("save", "transposed", tmp_path / "strided")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "strided")["transposed"], transposed)

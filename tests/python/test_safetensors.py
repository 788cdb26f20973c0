"""safetensors files and their shards, beside the library that writes them."""

import json
import os
import resource
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensord
import torch
from support import DTYPES, finish, fork

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")


def write_raw(path, header, data=b""):
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_shards(folder, shards, weight_map, write=safetensors.torch.save_file):
    for file, values in shards.items():
        write({key: torch.tensor(value) for key, value in values.items()}, folder / file)
    (folder / "index").write_text(json.dumps({"metadata": {"n": [1]}, "weight_map": weight_map}))
    return folder / "index"


def loaded(store, path):
    store.load("m", path)
    return {key: tensor.item() for key, tensor in store.bundle("m").items()}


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
        assert saved.metadata() == {"a": "b", "format": "pt", "tensord.displaced": "{}"}
        assert set(saved.keys()) == set(tensors)
        for key, tensor in tensors.items():
            for copied in (store.open(f"model:{key}").torch(), saved.get_tensor(key)):
                assert (copied.dtype, copied.tolist()) == (tensor.dtype, tensor.tolist())

    transposed = tensord.share_memory_(torch.rand(1500, 1001).t(), "transposed")
    tensorctl("save", "transposed", tmp_path / "strided")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "strided")["transposed"], transposed)


@pytest.mark.parametrize(
    ("metadata", "written"),
    [
        ({}, "pt"),
        ({"epoch": "3", "": 'a "\\ \n\0 名', "__metadata__": "{}"}, "pt"),
        ({"format": "3"}, "pt"),
        ({"format": "pt"}, "pt"),
        ({"format": "mlx"}, "mlx"),
    ],
)
def test_loaders_find_a_format_and_a_bundle_keeps_its_own(store, tmp_path, metadata, written):
    weight = torch.ones(2, dtype=torch.int8)
    tensors = {"z": weight, "wide": torch.ones(1).double(), 'a\\"': weight, "": torch.ones(())}
    store.publish("m", tensors, metadata)
    before = store.bundle("m")._members.metadata
    for _ in range(2):
        store.save("m", tmp_path / "m")
        with safetensors.safe_open(tmp_path / "m", "pt") as saved:
            assert saved.metadata().items() >= {**metadata, "format": written}.items()
        store.load("m", tmp_path / "m")
        bundle = store.bundle("m")
        assert (list(bundle), bundle._members.metadata) == (list(tensors), before)
        assert bundle["z"].shares_storage(bundle['a\\"'])


def test_metadata_under_the_keys_of_our_notes_survives(store, tmp_path):
    theirs = {"tensord.ties": "some text", "tensord.displaced": "[]", "format": "np"}
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "m", theirs)
    for _ in range(2):
        store.load("m", tmp_path / "m")
        assert store.bundle("m")._members.metadata == theirs
        store.save("m", tmp_path / "m")


def test_a_format_that_another_tool_set_is_kept(store, tmp_path):
    metadata = {"tensord.displaced": "{}", "format": "mlx"}
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "m", metadata)
    store.load("m", tmp_path / "m")
    assert store.bundle("m").metadata == {"format": "mlx"}


def test_what_could_not_be_loaded_is_not_saved(store, tmp_path):
    store.publish("m", {"__metadata__": np.ones(1)})
    with pytest.raises(tensord.InvalidArgument, match='reserves the key "__metadata__"'):
        store.save("m", tmp_path / "m")
    # Each of these characters takes six bytes of JSON.
    keys = {f"{i:01000}": np.ones(0) for i in range(4000)}
    store.publish("m", keys, {"note": "\1" * 16_000_000})
    with pytest.raises(tensord.InvalidArgument, match="more than the 100000000 bytes"):
        store.save("m", tmp_path / "m")
    assert not any(tmp_path.iterdir())


def test_a_header_is_read_as_the_library_reads_it(store, tmp_path):
    entry = b'"x":[{"shape":[9],"dtype":1}],"shape":[2],"data_offsets":[0,2],"dtype":"U8"'
    write_raw(tmp_path / "m", b'{"\\u0061":{' + entry + b'},"__metadata__":null}\n ', b"\1\2")
    store.load("m", tmp_path / "m")
    assert store.open("m:a").tolist() == safetensors.numpy.load_file(tmp_path / "m")["a"].tolist()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (b'"dtype":"U8","shape":[' + b"1," * 40 + b"nonsense", "shape has more than 32"),
        (b'"dtype":"U8","shape":[[1]],"data_offsets":[0,1]', "whole numbers"),
        (b'"dtype":"U8","shape":1,"data_offsets":[0,1]', "whole numbers"),
        (b'"dtype":"U8","data_offsets":[0,1]', "its shape must be"),
        (b'"shape":[1],"data_offsets":[0,1]', "no dtype"),
    ],
)
def test_a_wrong_entry_is_refused_where_it_goes_wrong(store, tmp_path, entry, cause):
    sound = b'"sound":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}'
    write_raw(tmp_path / "m", b"{" + sound + b',"x":{' + entry + b"}}", b"12")
    with pytest.raises(tensord.InvalidArgument, match=f'tensor "x": .*{cause}'):
        store.load("m", tmp_path / "m")


def test_the_index_decides_between_shards(store, tmp_path):
    shards = {"1": {"a": 1, "b": 1, "c": 1}, "2": {"a": 2, "b": 2, "d": 2}}
    index = write_shards(tmp_path, shards, {"a": "2", "b": "1"})
    assert loaded(store, index) == {"a": 2, "b": 1, "c": 1, "d": 2}


def test_shards_must_agree_on_a_key_that_the_index_omits(store, tmp_path):
    shards = {"1": {"a": 1, "both": 7}, "2": {"b": 2, "both": 7}}
    index = write_shards(tmp_path, shards, {"a": "1", "b": "2"})
    assert loaded(store, index) == {"a": 1, "b": 2, "both": 7}
    write_shards(tmp_path, {"2": {"b": 2, "both": 8}}, {"a": "1", "b": "2"})
    with pytest.raises(tensord.InvalidArgument, match=r'"both" differs between ".*/1" and ".*/2"'):
        store.load("m", index)


def test_a_tie_follows_the_copy_that_the_index_chose(store, tmp_path):
    weight = torch.tensor(1)
    store.publish("m", {"old": torch.tensor(0), "a": weight, "b": weight, "c": weight})
    store.save("m", tmp_path / "1")
    index = write_shards(tmp_path, {"2": {"old": 2, "c": 2}}, {"a": "1", "old": "2", "c": "2"})
    assert loaded(store, index) == {"a": 1, "b": 1, "c": 2, "old": 2}
    assert store.open("m:a").shares_storage(store.open("m:b"))


def test_more_shards_than_descriptors(store, tmp_path):
    values = {f"k{i}": i for i in range(100)}
    shards = {key: {key: value} for key, value in values.items()}
    index = write_shards(tmp_path, shards, {key: key for key in values})

    def load():
        limit = len(os.listdir("/proc/self/fd")) + 20
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        assert loaded(store, index) == values

    child = fork.Process(target=load)
    child.start()
    finish(child)


@pytest.mark.parametrize("write", [safetensors.torch.save_file, torch.save])
def test_an_index_of_either_format_under_any_name(store, tmp_path, write):
    index = write_shards(tmp_path, {"1": {"a": 1}, "2": {"b": 2}}, {"a": "1", "b": "2"}, write)
    for name in ("weights.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"):
        index = index.rename(tmp_path / name)
        assert loaded(store, index) == {"a": 1, "b": 2}
    np.save(tmp_path / "array.npy", np.ones(1))
    torch.save({"b": torch.ones(1)}, tmp_path / "3")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "4")
    for weight_map, error, cause in [
        ({"c": "1"}, tensord.InvalidArgument, "lacks it"),
        ({"a": "absent"}, tensord.NotFound, "absent"),
        ({"a": "x/../../1"}, tensord.InvalidArgument, "outside"),
        ({"a": str(tmp_path / "1")}, tensord.InvalidArgument, "outside"),
        ({"a": 1}, tensord.InvalidArgument, 'no file.s name for "a"'),
        ({"a": "array.npy"}, tensord.InvalidArgument, "must be safetensors or PyTorch"),
        ({"a": "4", "b": "3"}, tensord.InvalidArgument, "different formats"),
        ({}, tensord.InvalidArgument, "no weight_map"),
    ]:
        with pytest.raises(error, match=cause):
            store.load("m", write_shards(tmp_path, {}, weight_map))
    assert list(store.bundle("m")) == ["a", "b"]


def test_an_index_may_be_long_but_other_json_is_given_up_on(store, tmp_path):
    index = write_shards(tmp_path, {"1": {"a": 1}}, {})
    with index.open("w") as file:
        file.write('{"weight_map":{' + ",".join(['"a":"1"' + " " * 1_000_000] * 101) + "}}")
    assert loaded(store, index) == {"a": 1}
    index.write_text('{"images":[' + '"an image",' * 2_000_000 + "this is never read")
    with pytest.raises(tensord.InvalidArgument, match="no weight_map"):
        store.load("m", index)
    index.unlink()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("model.safetensors", LFS_POINTER, "a Git LFS pointer"),
        ("pytorch_model.bin", LFS_POINTER, "a Git LFS pointer"),
        ("model.bin", b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        ("model.ONNX", b"\x08\x07\x12\x07pytorch\x1a\x052.1.0", "a .onnx file"),
        ("a.index.json", '{"weight_map": {}}'.encode("utf-16"), "text in UTF-16"),
        ("a.index.json", '{"weight_map": {}}'.encode("utf-16-le"), "text in UTF-16"),
        ("model.safetensors", b"<!doctype html>\n<html>", "a web page"),
        ("model.safetensors", b"\x1f\x8b\x08" + bytes(20), "compressed with gzip"),
        ("model.safetensors", bytes(100), "not a safetensors file"),
    ],
)
def test_another_format_is_named_beside_ours(store, tmp_path, name, content, what):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, write_shards(tmp_path, {}, {"a": name})):
        with pytest.raises(tensord.InvalidArgument, match=f"{name}.: it is {what}.*npz, HDF5"):
            store.load("m", path)


@pytest.mark.parametrize("content", [b"", b"// A note.\n{}", b'{"weight_map": {"caf\xe9": "1"}}'])
def test_a_damaged_index_is_refused_as_json(store, tmp_path, content):
    (tmp_path / "model.safetensors.index.json").write_bytes(content)
    with pytest.raises(
        tensord.InvalidArgument, match=r"index\.json.: it is not valid JSON in UTF-8"
    ):
        store.load("m", tmp_path)


def test_an_ending_gets_its_format_or_a_refusal(store, tmp_path):
    store.publish("m", {"w": torch.ones(1)})
    for name in ("a.gguf", "a.ONNX", "a.pkl", "a.mat", "a.safetensors.index.json", "a.npy.gz"):
        with pytest.raises(tensord.InvalidArgument, match=f"{name}.*format="):
            store.save("m", tmp_path / name)
        assert not (tmp_path / name).exists()
        store.save("m", tmp_path / name, format="npz")
        assert np.load(tmp_path / name)["w"] == 1
    for name in ("a.ckpt", "a.pth.tar", "A.PT.TAR"):
        store.save("m", tmp_path / name)
        assert torch.load(tmp_path / name)["w"] == 1
    for name in ("a", "a.step100", "llama-3.1", "script", "a.pt.d/b"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        store.save("m", tmp_path / name)
        assert safetensors.torch.load_file(tmp_path / name)["w"] == 1

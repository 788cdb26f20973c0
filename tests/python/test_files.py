"""Every format both ways, against its own library."""

import json
import os
import pty
import resource
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensord
import torch
from support import DTYPES, finish, fork, run_python

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")
IN_NUMPY = [name for name in DTYPES if name != "bfloat16" and "float8" not in name]
ARRAYS = {name: np.arange(-3, 3).reshape(2, 3).astype(name) for name in IN_NUMPY}
ARRAYS |= {"scalar": np.array(2.5), "none": np.zeros(0), "hollow": np.zeros((2, 0, 3))}
ARRAYS |= {
    "fortran": np.asfortranarray(np.arange(3_000_000, dtype="f4").reshape(100, 300, 100)),
    "big": np.arange(6, dtype=">i4"),
    "big complex": np.array([1 + 2j], ">c8"),
    "group/名前": np.ones(1),
}


def assert_equal(got, expected):
    assert list(got) == list(expected)
    for key, array in expected.items():
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(got[key], native, strict=True)


def test_npy(store, tmp_path):
    for key, array in ARRAYS.items():
        with open(tmp_path / "theirs", "wb") as file:
            np.lib.format.write_array(file, array, version=(1 + len(key) % 3, 0))
        store.load("x", tmp_path / "theirs")
        store.save("x", tmp_path / "ours.NPY")
        assert_equal({key: store.open("x").numpy()}, {key: array})
        assert_equal({key: np.load(tmp_path / "ours.NPY")}, {key: array})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(store, tmp_path, write):
    write(tmp_path / "theirs.npz", **ARRAYS, words=np.array(["a"]), record=np.zeros(1, "u1,f4"))
    with pytest.warns(UserWarning, match="words.*<U1|record.*structured") as warned:
        store.load("m", tmp_path / "theirs.npz")
    assert len(warned) == 2
    assert_equal(store.bundle("m").numpy(), ARRAYS)
    store.save("m", tmp_path / "ours.npz")
    assert_equal(dict(np.load(tmp_path / "ours.npz")), ARRAYS)


def test_zip64(store, tmp_path):
    """More entries than the first zip format can count."""
    store.publish("m", {str(i): np.array(i) for i in range(66_000)})
    store.save("m", tmp_path / "ours.npz")
    assert np.load(tmp_path / "ours.npz")["65999"] == 65_999
    np.savez(tmp_path / "theirs.npz", *range(66_000))
    store.load("m", tmp_path / "theirs.npz")
    assert store.open("m:arr_65999").item() == 65_999


def test_hdf5(store, tmp_path):
    with h5py.File(tmp_path / "theirs", "w", track_order=True, userblock_size=1024) as file:
        for key, array in ARRAYS.items():
            packing = {"chunks": (100, 7, 11), "compression": "gzip"} if key == "fortran" else {}
            file.create_dataset(key, data=array, **packing)
        file["alias"] = file["big"]
        file.attrs.update(title="é", epoch=3, fixed=np.bytes_("abc"), vector=[1, 2])
        file["big"].attrs["unit"] = "m"
        file["words"] = ["a", "b"]
        file["outside"] = h5py.ExternalLink("other", "/")
        file["group/loop"] = file["group"]
    with pytest.warns(UserWarning, match="vector|words|outside|loop") as warned:
        store.load("m", tmp_path / "theirs")
    bundle, expected = store.bundle("m"), {**ARRAYS, "alias": ARRAYS["big"]}
    assert len(warned) == 4
    assert_equal(bundle.numpy(), expected)
    assert bundle["alias"].shares_storage(bundle["big"])
    assert (
        bundle.metadata.items()
        >= {"title": "é", "epoch": "3", "fixed": "abc", "big@unit": "m"}.items()
    )
    store.save("m", tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert_equal({key: np.asarray(file[key]) for key in expected}, expected)
        assert dict(file.attrs) == bundle.metadata


@pytest.mark.parametrize("suffix", ["safetensors", "h5", "pt", "npz"])
def test_round_trips_keep_order_ties_and_metadata_and_convert(store, tmp_path, suffix):
    weight = torch.rand(1100, 1000)
    metadata = {} if suffix == "pt" else {"k": "v"}
    store.publish("m", {"z": weight, "n": torch.arange(3), "a": weight}, metadata)
    for _ in range(2):  # The second time over its own source.
        store.save("m", tmp_path / f"m.{suffix}")
        store.load("m", tmp_path / f"m.{suffix}")
    os.rename(tmp_path / f"m.{suffix}", tmp_path / "misleading.npy")
    store.load("m", tmp_path / "misleading.npy", dtype="bfloat16")
    bundle = store.bundle("m")
    assert (list(bundle), bundle.metadata, bundle["n"].dtype) == (
        ["z", "n", "a"],
        metadata,
        "int64",
    )
    assert bundle["a"].shares_storage(bundle["z"]) == (suffix != "npz")
    assert torch.equal(bundle["a"].torch(), weight.bfloat16())
    store.publish("empty", {}, metadata)
    store.save("empty", tmp_path / f"empty.{suffix}")
    store.load("empty", tmp_path / f"empty.{suffix}")
    assert (len(store.bundle("empty")), store.bundle("empty").metadata) == (0, metadata)


def test_a_tie_that_another_tool_broke_is_not_restored(store, tmp_path):
    tensors = {"a": np.zeros(2), "b": np.ones(2)}
    safetensors.numpy.save_file(tensors, tmp_path / "m", {"tensord.ties": '{"b": "a"}'})
    store.load("m", tmp_path / "m")
    assert_equal(store.bundle("m").numpy(), tensors)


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


def test_nested_checkpoints(store, tmp_path):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    checkpoint = {
        "model": {"w": image},
        "epoch": 3,
        "history": [0.1, "note", torch.ones(1)],
        "d": torch.int8,
    }
    torch.save(checkpoint, tmp_path / "old", _use_new_zipfile_serialization=False)
    with pytest.raises(tensord.InvalidArgument, match="not in the zipfile format"):
        store.load("m", tmp_path / "old")  # PyTorch will not read it without running its code.
    torch.save(checkpoint, tmp_path / "c")
    with pytest.warns(UserWarning, match="skipped 'd'"):
        store.load("m", tmp_path / "c")
    assert store.bundle("m").metadata == {"epoch": "3", "history.0": "0.1", "history.1": "note"}
    with pytest.warns(UserWarning, match="left out: epoch"):
        store.save("m", tmp_path / "ours.PTH")
    torch.testing.assert_close(
        torch.load(tmp_path / "ours.PTH"), {"model.w": image, "history.2": torch.ones(1)}
    )
    tensord.share_memory_(torch.zeros(10**6)[:3], "view")
    for suffix in ("pt", "npy", "npz", "h5", "safetensors"):
        store.save("view", tmp_path / f"view.{suffix}")
        assert (tmp_path / f"view.{suffix}").stat().st_size < 5000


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


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "pt", "safetensors"])
def test_a_truncated_file_is_named_and_changes_nothing(store, tmp_path, suffix):
    store.publish("m", {"x": np.arange(1000)})
    path = tmp_path / f"file.{suffix}"
    store.save("m:x", path)
    whole, before = path.read_bytes(), store.status()
    for size in [*range(0, 130, 7), *range(130, len(whole), 301), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(tensord.InvalidArgument, match=path.name):
            store.load("other", path)
    assert store.status() == before


def test_a_failed_checksum_or_a_limit_is_an_error(store, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(1000))
    damaged = bytearray((tmp_path / "a.npz").read_bytes())
    damaged[4000] = 1
    (tmp_path / "a.npz").write_bytes(damaged)
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_group("g/" * 100)
    (tmp_path / "d.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff")
    loop = []
    loop.append(loop)
    torch.save({"loop": loop}, tmp_path / "e.pt")
    causes = {
        "a.npz": "CRC",
        "b.zip": "no array",
        "c.h5": "nest",
        "d.npy": "limit",
        "e.pt": "nests",
    }
    for name, cause in causes.items():
        with pytest.raises(tensord.InvalidArgument, match=f"{name}.*{cause}"):
            store.load("m", tmp_path / name)
    assert (store.list(), store.status().used_bytes) == ([], 0)


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5"])
def test_a_refused_save_leaves_the_old_file_alone(store, tmp_path, suffix):
    store.create("x", 2, "bfloat16")
    path = tmp_path / f"x.{suffix}"
    path.write_text("old")
    with pytest.raises(tensord.Unsupported, match="bfloat16"):
        store.save("x", path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("suffix", ["npz", "h5", "pt"])
def test_a_save_that_runs_out_of_room_leaves_the_old_file_alone(store, tmp_path, suffix):
    store.create("x", 2**20)
    path = tmp_path / f"x.{suffix}"
    path.write_text("old")

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        with pytest.raises(tensord.Error, match=f"save .x.: .*{path.name}"):
            store.save("x", path)

    child = fork.Process(target=save)
    child.start()
    finish(child)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_pytorch_save_follows_a_link_and_keeps_the_mode(store, tmp_path):
    store.put("x", [1, 2])
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link.pt").symlink_to("target")
    store.save("x", tmp_path / "link.pt")
    assert torch.load(tmp_path / "target").tolist() == [1, 2]
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600
    with pytest.raises(tensord.NotFound, match="cannot create"):
        store.save("x", tmp_path / "absent/x.pt")


def test_loading_streams(store, tmp_path):
    """It needs no more than 64 MiB of private memory, however large the file."""
    array = np.ones((8192, 8192), "f4")
    np.save(tmp_path / "a.npy", array.T)
    np.savez_compressed(tmp_path / "b.npz", x=array)
    safetensors.numpy.save_file({"x": array}, tmp_path / "c.safetensors")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", data=array, chunks=(8192, 16), compression="gzip")
    for path in tmp_path.iterdir():
        command = ["prlimit", f"--data={64 * 2**20}", TENSORCTL, "load", path.name, path]
        subprocess.run(
            [*command, "--dtype", "half"],
            check=True,
            env={**os.environ, "TENSORD_NUM_THREADS": "2"},
        )
    assert [entry.nbytes for entry in store.list()] == [2**27] * 4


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


def test_a_long_load_shows_progress_on_a_terminal(store, tmp_path):
    safetensors.numpy.save_file({"x": np.ones(2**26, "f4")}, tmp_path / "m")
    ours, theirs = pty.openpty()
    subprocess.run([TENSORCTL, "load", "m", tmp_path / "m"], stderr=theirs, check=True)
    os.write(theirs, b".")
    assert b"of 256.0 MiB" in os.read(ours, 4096)


def test_hdf5_is_loaded_on_first_use_and_beside_h5py(store, tmp_path):
    assert run_python(f"""
        import tensord
        store = tensord.connect()
        store.put("x", [1, 2])
        assert "hdf5" not in open("/proc/self/maps").read()
        store.save("x", "{tmp_path}/x.h5")
        import h5py
        print(h5py.File("{tmp_path}/x.h5")["x"][:])
    """) == "[1 2]"  # fmt: skip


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

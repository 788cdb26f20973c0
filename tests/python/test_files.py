"""Every format both ways, against its own library."""

import os
import pty
import resource
import subprocess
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

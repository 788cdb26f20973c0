"""What all formats share: ties, skipping, any bundle, and replacing a file."""

import json
import os
import pty
import random
import resource
import signal
import struct
import subprocess
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensord
import torch
from file_samples import assert_equal, load_raw, metadata_of, plain_metadata, snapshot
from support import finish, fork

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")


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
    assert (list(bundle), plain_metadata(bundle), bundle["n"].dtype) == (
        ["z", "n", "a"],
        metadata,
        "int64",
    )
    assert bundle["a"].shares_storage(bundle["z"])
    assert torch.equal(bundle["a"].torch(), weight.bfloat16())
    store.publish("empty", {}, metadata)
    store.save("empty", tmp_path / f"empty.{suffix}")
    store.load("empty", tmp_path / f"empty.{suffix}")
    assert (len(store.bundle("empty")), plain_metadata(store.bundle("empty"))) == (0, metadata)


def test_a_tie_that_another_tool_broke_is_not_restored(store, tmp_path):
    tensors = {"a": np.zeros(2), "b": np.ones(2)}
    safetensors.numpy.save_file(tensors, tmp_path / "m", {"tensord.ties": '{"b": "a"}'})
    store.load("m", tmp_path / "m")
    assert_equal(store.bundle("m").numpy(), tensors)


every_format = pytest.mark.parametrize("suffix", ["safetensors", "npz", "h5"])


def read_with_its_library(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {key: file[key][()] for key in file}
    return dict(np.load(path)) if path.suffix == ".npz" else safetensors.numpy.load_file(path)


def tied_views():
    table = torch.arange(120.0).reshape(10, 12)
    return {
        "rows": table[2:5],
        "windows": table.view(-1).unfold(0, 7, 2),
        "table": table,
        "apart": torch.ones(3),
        "turned": table.T,
        "again": table.T,
        "column": table[:, 3],
        "repeated": table[1].expand(5, 12),
        "one": table[9, 11],
        "bits": table.view(torch.int32)[4:],
    }


@every_format
def test_partial_ties_survive_and_others_read_each_in_full(store, tmp_path, suffix):
    views, path = tied_views(), tmp_path / f"m.{suffix}"
    store.publish("m", views)
    before = snapshot(store.bundle("m"))
    store.save("m", path)
    theirs = dict(sorted(read_with_its_library(path).items()))
    assert_equal(theirs, {key: views[key].numpy() for key in sorted(views)})
    store.load("m", path)
    assert snapshot(store.bundle("m")) == before
    store.open("m:table").add_(1)
    views["table"].add_(1)
    assert_equal(store.bundle("m").numpy(), {key: view.numpy() for key, view in views.items()})


@every_format
def test_ties_hold_among_what_is_converted_alike_and_not_skipped(store, tmp_path, suffix):
    views, path = tied_views(), tmp_path / f"m.{suffix}"
    store.publish("m", views)
    store.save("m", path)
    store.load("m", path, dtype="float64", skip=["table", "turned", "windows"])
    bundle = store.bundle("m")
    kept = [key for key in views if key not in ("table", "turned", "windows")]
    converted = {key: views[key] if key == "bits" else views[key].double() for key in kept}
    assert_equal(bundle.numpy(), {key: view.numpy() for key, view in converted.items()})
    assert [key for key in kept if not bundle[key].shares_storage(bundle["again"])] == [
        "apart",
        "bits",
    ]
    store.open("m:rows").fill_(-1)
    assert bundle["column"].tolist()[1:6] == [15, -1, -1, -1, 63]


@pytest.mark.parametrize(
    ("b", "view", "tied"),
    [
        ([1, 2], "0 1 2 1 ", True),
        ([1, 9], "0 1 2 1 ", False),  # Another tool has changed it,
        ([1, 2, 3], "0 1 2 1 ", False),  # or its shape.
        ([1, 1], "0 1 2 0 ", True),
        ([9, 1], "0 1 2 0 ", False),  # It disagrees with itself.
        ([7, 8], f"0 {2**50} 2 1 ", True),  # The gap takes no memory.
        ([1, 2], f"0 1 2 {2**62} ", False),
        ([1, 0], "0 1 2 -1 ", False),
        ([1, 2], "0 -1 2 1 ", False),
        ([1, 2], "0 1 2 ", False),
        ([1, 2], "words", False),
    ],
)
def test_the_values_have_the_last_word_on_a_tie(store, tmp_path, b, view, tied):
    tensors = {"a": np.arange(4), "b": np.array(b), "c": np.ones(2), "d": np.ones(2)}
    note = {"a": "0 0 4 1 ", "b": view, "c": "1 0 2 1 ", "d": "1 0 2 1 ", "gone": "0 0 "}
    bundle = load_raw(store, tmp_path, tensors, {"tensord.views": json.dumps(note)})
    assert_equal({key: bundle[key].numpy() for key in tensors}, tensors)
    assert bundle["b"].shares_storage(bundle["a"]) == tied
    assert bundle["d"].shares_storage(bundle["c"])
    assert "tensord.views" not in metadata_of(bundle)


def test_ties_of_earlier_safetensors_files_load(store, tmp_path):
    tensors = {key: np.ones(2) for key in "abc"}
    ties = {"tensord.ties": '{"b": "a", "c": "a"}'}
    bundle = load_raw(store, tmp_path, tensors, ties, skip=["a"])
    assert_equal(bundle.numpy(), {"b": np.ones(2), "c": np.ones(2)})
    assert bundle["b"].shares_storage(bundle["c"])


@every_format
def test_skip_leaves_out_a_key_and_all_under_it(store, tmp_path, suffix):
    under, beside = ["a", "a.w", "a/x", "a#y", "a@z"], ["ab", "b.a", "a_1"]
    tensors = {key: np.ones(1) for key in under + beside} | {"a.s#bytes": np.ones((1, 2), "u1")}
    metadata = dict.fromkeys(under + beside, "") | {"tensord.arrays": '{"a.s": "\'|S2\'"}'}
    load_raw(store, tmp_path, tensors, metadata | {"tensord.state": "{}"})
    store.save("raw", tmp_path / f"m.{suffix}")
    store.load("m", tmp_path / f"m.{suffix}", skip=["a", "absent", "tensord"])
    assert sorted(store.bundle("m")) == sorted(beside)
    assert metadata_of(store.bundle("m")) == dict.fromkeys(beside, "") | {
        "tensord.state": "{}",
        "tensord.skipped": '{"a":"","absent":"","tensord":""}',
    }


def test_a_dtype_that_tensord_lacks_can_be_skipped(store, tmp_path):
    tensors = {"odd": np.ones(2, np.longdouble), "x": np.ones(2)}
    with pytest.raises(tensord.Unsupported, match=r'"F128".*skip=\["odd"\]'):
        load_raw(store, tmp_path, tensors, {})
    assert_equal(load_raw(store, tmp_path, tensors, {}, skip=["odd"]).numpy(), {"x": np.ones(2)})


@every_format
def test_any_bundle_survives(store, tmp_path, suffix):
    rng = random.Random(5)
    parts = ["a", "b", "/", "/", ".", "..", "@", "%", "%2F", ".npy", "#bytes", "é", " ", "\\"]
    descrs = ["'|S2'", "'|V2'", "'<U1'", "'<i2'", "'|O'", "[('x', '|u1'), ('y', '|b1')]", "["]
    notes = ["tensord.bundle", "tensord.metadata", "tensord.files", "tensord.hdf5", "comment"]

    def texts(count, more=()):
        return ["".join(rng.choices([*parts, *more], k=rng.randrange(4))) for _ in range(count)]

    for _ in range(40):
        keys = list(dict.fromkeys(texts(12) + [f"{key}#bytes" for key in texts(4)] + ["g/" * 70]))
        rng.shuffle(keys)
        tensors = {key: np.full((2, 2), rng.randrange(2), "u1") for key in keys}
        metadata = dict(zip(texts(12, "\0") + rng.sample(notes, 2), texts(14, "\0"), strict=True))
        metadata |= {f"{key}@{name}": name for key, name in zip(keys, texts(4), strict=False)}
        arrays = {key[:-6]: rng.choice(descrs) for key in keys if key.endswith("#bytes")}
        metadata["tensord.arrays"] = json.dumps(arrays)
        metadata["tensord.views"] = json.dumps(dict.fromkeys(rng.sample(keys, 3), "0 0 2 2 2 1 "))
        before = snapshot(load_raw(store, tmp_path, tensors, metadata))
        store.save("raw", tmp_path / f"m.{suffix}")
        store.load("m", tmp_path / f"m.{suffix}")
        assert snapshot(store.bundle("m")) == before


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize("keys", ["", "x"])
def test_large_metadata_survives_unseen(store, tmp_path, suffix, keys):
    tensors, path = {key: np.ones(2) for key in keys}, tmp_path / f"m.{suffix}"
    metadata = {"tensord.state": json.dumps(["é"] * 300_000), "k" * 70_000: "v"}
    load_raw(store, tmp_path, tensors, metadata)
    store.save("raw", path)
    assert_equal(read_with_its_library(path), tensors)
    store.load("m", path)
    assert metadata_of(store.bundle("m")) == metadata


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_a_dtype_that_the_format_lacks_is_refused_by_its_key(store, tmp_path, suffix):
    store.publish("m", {"fine": torch.ones(1), "odd": torch.ones(1, dtype=torch.float8_e5m2)})
    with pytest.raises(tensord.Unsupported, match=r'"odd".*float8_e5m2'):
        store.save("m", tmp_path / f"m.{suffix}")


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "safetensors"])
def test_a_path_need_not_be_utf8(store, tmp_path, suffix):
    path = tmp_path / os.fsdecode(b"caf\xe9\x1b." + suffix.encode())
    store.put("x", [1, 2])
    store.save("x", path)
    store.load("m", path)
    assert store.open("m" if suffix == "npy" else "m:x").tolist() == [1, 2]
    os.truncate(path, 60)
    with pytest.raises(tensord.InvalidArgument, match=r"caf\\xe9\\x1b") as refused:
        store.load("m", path)
    assert str(refused.value).isprintable()


@every_format
def test_a_killed_save_leaves_nothing(store, tmp_path, suffix):
    store.create("x", 2**20)
    command = ["prlimit", "--fsize=65536", "--core=0", TENSORCTL, "save", "x", f"x.{suffix}"]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == -signal.SIGXFSZ
    assert list(tmp_path.iterdir()) == []


ACL = "system.posix_acl_access"


def acl_with_a_reader(uid):
    entries = [(1, 6, 0), (2, 4, uid), (4, 0, 0), (16, 4, 0), (32, 0, 0)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def test_a_save_keeps_a_files_acl_and_takes_none_from_its_folder(store, tmp_path):
    store.put("x", [1])
    with_acl, without = tmp_path / "a.npz", tmp_path / "b.npz"
    with_acl.touch()
    without.touch(0o640)
    try:
        os.setxattr(with_acl, ACL, acl_with_a_reader(1234))
    except OSError:
        pytest.skip("the file system has no ACLs")
    os.setxattr(tmp_path, "system.posix_acl_default", acl_with_a_reader(4321))
    before = os.getxattr(with_acl, ACL)
    store.save("x", with_acl)
    store.save("x", without)
    assert os.getxattr(with_acl, ACL) == before
    assert (ACL in os.listxattr(without), without.stat().st_mode & 0o777) == (False, 0o640)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(
    ("may_chown", "old", "new"),
    [(True, 0o640, 0o640), (False, 0o640, 0o600), (False, 0o604, 0o600), (False, 0o664, 0o644)],
)
def test_a_save_keeps_owner_and_group_or_narrows_access(store, tmp_path, may_chown, old, new):
    store.put("x", [1])
    path = tmp_path / "x.h5"
    path.touch()
    os.chown(path, 1234, 4321)
    path.chmod(old)
    drop = [] if may_chown else ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown"]
    subprocess.run([*drop, TENSORCTL, "save", "x", path], check=True)
    status = path.stat()
    assert (status.st_uid, status.st_gid) == ((1234, 4321) if may_chown else (0, os.getegid()))
    assert status.st_mode & 0o777 == new


@every_format
def test_saving_and_loading_ties_streams(store, tmp_path, suffix):
    """Neither a transposed member nor a tie is copied whole."""
    weight = torch.ones(4096, 4608)
    store.publish("m", {"turned": weight.T, "rest": weight[1:]})
    for verb in ("save", "load"):
        subprocess.run(
            ["prlimit", f"--data={64 * 2**20}", TENSORCTL, verb, "m", tmp_path / f"m.{suffix}"],
            check=True,
            env={**os.environ, "TENSORD_NUM_THREADS": "2"},
        )
    assert store.open("m:turned").shares_storage(store.open("m:rest"))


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

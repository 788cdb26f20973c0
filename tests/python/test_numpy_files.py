""".npy and .npz both ways, against NumPy."""

import io
import zipfile

import numpy as np
import pytest
import tensord
from file_samples import (
    ARRAYS,
    RECORDS,
    WORDS_AND_DATES,
    array_in,
    assert_equal,
    assert_identical,
    load_raw,
    metadata_of,
    snapshot,
)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npy_with_header(text, data=b""):
    return b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text.encode() + data


def write_zip(path, entries, comment=b""):
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, contents in entries.items():
            archive.writestr(name, contents)


def test_npy(store, tmp_path):
    for key, array in ARRAYS.items():
        with open(tmp_path / "theirs", "wb") as file:
            np.lib.format.write_array(file, array, version=(1 + len(key) % 3, 0))
        store.load("x", tmp_path / "theirs")
        store.save("x", tmp_path / "ours.NPY")
        assert_equal({key: store.open("x").numpy()}, {key: array})
        assert_equal({key: np.load(tmp_path / "ours.NPY")}, {key: array})
    np.save(tmp_path / "words.npy", ["a"])
    with pytest.raises(tensord.Unsupported, match=r"<U1.*\.npz"):
        store.load("x", tmp_path / "words.npy")


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(store, tmp_path, write):
    write(tmp_path / "theirs.npz", **ARRAYS)
    store.load("m", tmp_path / "theirs.npz")
    assert_equal(store.bundle("m").numpy(), ARRAYS)
    assert store.bundle("m")._members.metadata == {"tensord.state": '{"rest":"array"}'}
    store.save("m", tmp_path / "ours.npz")
    assert_equal(dict(np.load(tmp_path / "ours.npz")), ARRAYS)
    with zipfile.ZipFile(tmp_path / "ours.npz") as archive:
        assert (archive.testzip(), archive.comment) == (None, b"")


def test_zip64(store, tmp_path):
    """More entries than the first zip format can count."""
    write_zip(
        tmp_path / "theirs.npz", {"first.npy": npy(1)} | {str(i): str(i) for i in range(66_000)}
    )
    store.load("m", tmp_path / "theirs.npz")
    assert store.open("m:65999").numpy().tobytes() == b"65999"
    store.save("m", tmp_path / "ours.npz")
    assert np.load(tmp_path / "ours.npz")["65999"] == b"65999"


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("by_way_of", ["npz", "h5", "safetensors"])
def test_arrays_of_any_type_survive_every_format(store, tmp_path, by_way_of):
    arrays = RECORDS | WORDS_AND_DATES | {"wide": np.zeros(1, "u1," * 6000)}
    np.savez(tmp_path / "theirs.npz", **arrays)
    store.load("m", tmp_path / "theirs.npz", dtype="float16")
    before = snapshot(store.bundle("m"))
    assert list(store.bundle("m")) == [f"{key}#bytes" for key in arrays]
    for key, array in arrays.items():
        assert_identical(array_in(store.bundle("m"), key), array)
    store.save("m", tmp_path / f"m.{by_way_of}")
    store.load("m", tmp_path / f"m.{by_way_of}")
    assert snapshot(store.bundle("m")) == before
    store.save("m", tmp_path / "ours.npz")
    with np.load(tmp_path / "ours.npz", max_header_size=2**20) as ours:
        assert list(ours) == list(arrays)
        for key, array in arrays.items():
            assert_identical(ours[key], array)


def test_a_note_cannot_put_other_text_in_a_header(store, tmp_path):
    note = """{"x": "'|S2', 'shape': (9,)", "y": "'|S3'"}"""
    tensors = {"x#bytes": np.ones((1, 2), "u1"), "y#bytes": np.ones((1, 2), "u1")}
    load_raw(store, tmp_path, tensors, {"tensord.arrays": note})
    store.save("raw", tmp_path / "m.npz")
    assert_equal(dict(np.load(tmp_path / "m.npz")), tensors)


def test_what_cannot_be_kept_is_refused_by_its_key(store, tmp_path):
    odd = {"objects": np.array([{}]), "fields": np.zeros(1, "u1,O"), "deep": np.ones([1] * 33)}
    odd["new\nline\x1b"] = np.ones(1)
    np.savez(tmp_path / "m.npz", x=np.ones(2), **odd)
    causes = r'"objects": .*objects.*"fields".*"deep": .*33 dimensions.*"new\\x0aline\\x1b".*skip='
    with pytest.raises(tensord.Unsupported, match=causes):
        store.load("m", tmp_path / "m.npz")
    assert store.list() == []
    store.load("m", tmp_path / "m.npz", skip=odd)
    assert_equal(store.bundle("m").numpy(), {"x": np.ones(2)})


def test_entries_are_read_as_numpy_reads_them(store, tmp_path):
    entries = {"a.npy": npy([1]), "folder/": "", "folder/b": npy([2.0]), "notes.txt": "words"}
    entries |= {"empty": "", "__MACOSX/._a.npy": "\0\5\x16\7 Mac OS X"}
    write_zip(tmp_path / "theirs.npz", entries, b"made by hand")
    with pytest.warns(UserWarning, match="__MACOSX") as warned:
        store.load("m", tmp_path / "theirs.npz")
    assert len(warned) == 1
    assert list(store.bundle("m")) == ["a", "folder/b", "notes.txt", "empty"]
    assert store.bundle("m").metadata["comment"] == "made by hand"
    store.save("m", tmp_path / "ours.npz")
    with np.load(tmp_path / "theirs.npz") as theirs, np.load(tmp_path / "ours.npz") as ours:
        for key in store.bundle("m"):
            assert (type(ours[key]), ours[key]) == (type(theirs[key]), theirs[key])


def test_metadata_is_read_from_the_comment(store, tmp_path):
    write_zip(tmp_path / "m.npz", {"a.npy": npy(1)}, b'{"k":"v"}')
    store.load("m", tmp_path / "m.npz")
    assert metadata_of(store.bundle("m")) == {"k": "v"}


def test_large_metadata_that_is_damaged_or_lost_is_refused(store, tmp_path):
    load_raw(store, tmp_path, {"a": np.ones(1)}, {"k": "v" * 70_000})
    store.save("raw", tmp_path / "m.npz")
    (tmp_path / "damaged.npz").write_bytes(
        (tmp_path / "m.npz").read_bytes().replace(b"vv", b"vw", 1)
    )
    with zipfile.ZipFile(tmp_path / "m.npz") as archive:
        write_zip(tmp_path / "lost.npz", {"a.npy": archive.read("a.npy")}, archive.comment)
    for name in ("damaged.npz", "lost.npz"):
        with pytest.raises(tensord.Unsupported, match=r'skip=\["tensord.metadata"\]'):
            store.load("m", tmp_path / name)
        store.load("m", tmp_path / name, skip=["tensord.metadata"])
        assert (list(store.bundle("m")), metadata_of(store.bundle("m"))) == (["a"], {})


@pytest.mark.parametrize(
    ("descr", "shape", "cause"),
    [
        ("'<f4'", "1," * 400_000, "more than 64 dimensions"),
        ("[('a'," * 100_000, "", "nests"),
        ("[('a', '|S9', (2000000000,))]", "", "malformed"),
        ("'|S2000000000'", "2000000000,", "overflows"),
        ("'|S2'", "1,", "truncated"),
    ],
    ids=range(5),
)
def test_a_hostile_header_is_refused(store, tmp_path, descr, shape, cause):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': ({shape})}}"
    write_zip(tmp_path / "m.npz", {"x.npy": npy_with_header(header, b"1"), "y.npy": npy(1)})
    with pytest.raises(tensord.InvalidArgument, match=f"x.npy.*{cause}"):
        store.load("m", tmp_path / "m.npz")
    store.load("m", tmp_path / "m.npz", skip=["x"])
    assert list(store.bundle("m")) == ["y"]

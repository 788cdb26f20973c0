"""HDF5 both ways, against h5py."""

import json

import h5py
import numpy as np
import pytest
import tensord
from file_samples import (
    ARRAYS,
    RECORDS,
    array_in,
    assert_equal,
    assert_identical,
    load_raw,
    metadata_of,
    plain_metadata,
    snapshot,
)
from support import run_python

COLOURS = h5py.enum_dtype({"RED": 0, "GREEN": -1, "BLUE": 42}, basetype="i2")


def view_of(path):
    """All that h5py sees in a file, by path."""

    def shown(value, file):
        if isinstance(value, h5py.Reference):
            return file[value].name if value else None
        if isinstance(value, np.ndarray | np.void):
            return shown(value.tolist(), file)
        if isinstance(value, list | tuple):
            return [shown(item, file) for item in value]
        return repr(value)

    def typed(thing, value):
        return thing.get_type(), thing.shape, shown(value, file)

    def add(name, link):
        if isinstance(link, h5py.SoftLink):
            seen[name] = link.path
            return
        item = file[name]
        seen[name] = [type(item), item.dtype if isinstance(item, h5py.Datatype) else None]
        if isinstance(item, h5py.Dataset):
            seen[name].append(typed(item.id, item[()]))
        for key, value in item.attrs.items():
            seen[name, key] = typed(item.attrs.get_id(key), value)

    seen = {}
    with h5py.File(path) as file:
        add("/", None)
        file.visititems_links(add)
    return seen


@pytest.fixture
def theirs(tmp_path):
    return tmp_path / "theirs.h5"


@pytest.fixture
def round_trip(store, tmp_path, theirs):
    """Loads `theirs`, and checks that it is saved as it was, even by way of another format."""

    def run():
        store.load("m", theirs)
        before = snapshot(store.bundle("m"))
        for name in ("m.npz", "ours.h5"):
            store.save("m", tmp_path / name)
            store.load("m", tmp_path / name)
            assert snapshot(store.bundle("m")) == before
        assert view_of(tmp_path / "ours.h5") == view_of(theirs)
        return store.bundle("m")

    return run


def test_numbers(store, tmp_path, theirs):
    with h5py.File(theirs, "w", track_order=True, userblock_size=1024) as file:
        for key, array in ARRAYS.items():
            packing = {"chunks": (100, 7, 11), "compression": "gzip"} if key == "fortran" else {}
            file.create_dataset(key, data=array, **packing)
    store.load("m", theirs)
    assert_equal(store.bundle("m").numpy(), ARRAYS)
    assert store.bundle("m")._members.metadata == {"tensord.state": '{"rest":"array"}'}
    store.save("m", tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert_equal({key: np.asarray(file[key]) for key in ARRAYS}, ARRAYS)
        assert dict(file.attrs) == {}


def test_attributes_go_back_where_they_were(theirs, round_trip):
    values = {key: array for key, array in (ARRAYS | RECORDS).items() if array.size < 100}
    values |= {
        "title": "é",
        "epoch": 3,
        "tenth": np.float32(0.1),
        "flag": True,
        "phase": complex(np.inf, -2.5),
        "fixed": np.bytes_("abc"),
        "degrees": np.bytes_(b"\xb0C"),
        "names": ["a", "名\n"],
        "limits": [[np.nan, -np.inf], [-0.0, 5e-324]],
        "missing": np.array([np.nan], "f4"),
        "most": np.uint64(2**64 - 1),
        "colour": np.array([42, -1], COLOURS),
        "absent": h5py.Empty("f2"),
        "me@home": "",
        "y@unit": 1,
    }
    with h5py.File(theirs, "w") as file:
        file["g/x"] = file["g/x@y"] = np.ones(2)
        file["type"] = np.dtype("u2,f4")
        file.create_group("empty/below").attrs["unit"] = "m"
        for owner in ("/", "g", "g/x", "type"):
            file[owner].attrs.update(values)
        file["g/x@y"].attrs["other"] = 2
        file.attrs["g@own"] = "the root's"
    assert plain_metadata(round_trip()).items() >= {
        "title": "é",
        "g@epoch": "3",
        "g/x@flag": "true",
        "g/x@fixed": "abc",
        "degrees": "°C",
        "missing": "nan",
        "phase": "inf-2.5j",
        "int8": "[[-3,-2,-1],[0,1,2]]",
        "empty/below@unit": "m",
    }.items()  # fmt: skip


def test_dimension_scales_survive(store, tmp_path, theirs, round_trip):
    with h5py.File(theirs, "w") as file:
        file["heat"], file["time"] = np.ones((3, 2)), np.arange(3)
        file["time"].make_scale("seconds")
        file["heat"].dims[0].attach_scale(file["time"])
    assert round_trip().metadata["heat@DIMENSION_LIST"] == '[["/time"],[]]'
    with h5py.File(tmp_path / "ours.h5") as file:
        assert file["heat"].dims[0]["seconds"][:].tolist() == [0, 1, 2]


def test_metadata_goes_to_what_its_key_names(store, tmp_path):
    metadata = {"g/x@unit": "m", "g@": "a", "y@unit": "b", "plain": "c"}
    load_raw(store, tmp_path, {"g/x": np.ones(1)}, metadata)
    store.save("raw", tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert dict(file["g/x"].attrs) == {"unit": "m"}
        assert dict(file.attrs) == {"g@": "a", "y@unit": "b", "plain": "c"}


def test_strings_and_records_survive(theirs, round_trip):
    many = np.array([[f"名{i}".encode() for i in range(5000)]] * 2)
    with h5py.File(theirs, "w") as file:
        for key, array in RECORDS.items():
            file[key] = array
        file["words"], file["text"], file["blank"] = ["cat", "", "名前"], "one", [""]
        file.create_dataset(
            "many", data=many.astype(object), dtype=h5py.string_dtype(), chunks=(1, 70)
        )
        file["utf8"] = np.array(["é".encode()], h5py.string_dtype(length=4))
        file["coloured"] = np.array([(42, 1.5)], [("colour", COLOURS), ("size", "f4")])
    bundle = round_trip()
    expected = {"words": np.array([b"cat", b"", "名前".encode()]), "text": np.array(b"one")}
    for key, array in (RECORDS | expected | {"many": many}).items():
        assert_identical(array_in(bundle, key), array)


def test_numpys_strings_and_records_become_ordinary_datasets(store, tmp_path):
    arrays = {key: RECORDS[key] for key in ("bytes", "opaque", "long", "record", "padded")}
    np.savez(tmp_path / "m.npz", **arrays)
    store.load("m", tmp_path / "m.npz")
    store.save("m", tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert (list(file), dict(file.attrs)) == (list(arrays), {})
        for key, array in arrays.items():
            assert_identical(file[key][()], array)


def create(file, name, kind, data):
    dataset = h5py.h5d.create(file.id, name.encode(), kind, h5py.h5s.create_simple(data.shape[:1]))
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, data, kind)


def test_enums_bitfields_and_matlabs_complex_are_numbers(theirs, round_trip):
    with h5py.File(theirs, "w") as file:
        create(file, "bits", h5py.h5t.STD_B16LE, np.array([1, 258], "u2"))
        file["colours"] = np.array([42, -1, 7], COLOURS)
        file["matlab"] = np.array([(1, 2)], [("real", "f8"), ("imag", "f8")])
    expected = {"bits": np.array([1, 258], "u2"), "colours": np.array([42, -1, 7], "i2")}
    assert_equal(round_trip().numpy(), expected | {"matlab": np.array([1 + 2j])})


def test_matlabs_header_survives(tmp_path, theirs, round_trip):
    with h5py.File(theirs, "w", userblock_size=512) as file:
        file["x"] = np.arange(3)
    with open(theirs, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file \xe9\0\0\2IM")
    round_trip()
    assert (tmp_path / "ours.h5").read_bytes()[:516] == theirs.read_bytes()[:516]


def test_types_that_are_saved_otherwise_keep_their_values(store, tmp_path, theirs):
    spaced = h5py.h5t.FORTRAN_S1.copy()
    spaced.set_size(3)
    with h5py.File(theirs, "w") as file:
        create(file, "bits", h5py.h5t.STD_B16BE, np.array([1, 258], ">u2"))
        create(file, "points", h5py.h5t.py_create(np.dtype("(3,)f4")), np.eye(3, dtype="f4"))
        create(file, "spaced", spaced, np.array([b"a  ", b"b c"]))
    store.load("m", theirs)
    store.save("m", tmp_path / "ours.h5")
    with h5py.File(theirs) as file, h5py.File(tmp_path / "ours.h5") as ours:
        assert [ours[key][()].tolist() for key in file] == [file[key][()].tolist() for key in file]


def test_links_are_ties_and_stay_links(theirs, round_trip):
    with h5py.File(theirs, "w") as file:
        file["g/x"] = np.arange(3)
        file["g/x"].attrs["unit"] = "m"
        file["hard"], file["g/loop"] = file["g/x"], file["g"]
        for name, target in {"a": "/g/x", "g/near": "x", "broken": "/no/such", "g/up": "/"}.items():
            file[name] = h5py.SoftLink(target)
    bundle = round_trip()
    assert list(bundle) == ["a", "g/near", "g/x", "hard"]
    assert all(bundle[key].shares_storage(bundle["g/x"]) for key in bundle)


def test_a_link_to_a_group_gives_its_members_again(store, theirs):
    with h5py.File(theirs, "w") as file:
        file["g/x"] = np.arange(3)
        file["hard"], file["soft"] = file["g"], h5py.SoftLink("g")
    store.load("m", theirs, skip=["g"])
    assert_equal(store.bundle("m").numpy(), {"hard/x": np.arange(3), "soft/x": np.arange(3)})
    assert store.open("m:hard/x").shares_storage(store.open("m:soft/x"))


def test_what_cannot_be_kept_is_refused_by_its_key(store, tmp_path, theirs):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["secret"] = 1
    with h5py.File(theirs, "w") as file:
        file["x"] = np.ones(2)
        file["x"].attrs["part"] = file["x"].regionref[:1]
        file["outside"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["through"] = h5py.SoftLink("/outside/secret")
        file.create_dataset("elsewhere", (1,), "u1", external=tmp_path / "other.h5")
        file.create_dataset("ragged", (1,), h5py.vlen_dtype("i4"))
        file.create_dataset("cells", (1,), h5py.ref_dtype)
        file.create_dataset("lz4", (9,), "u1", compression=32004, allow_unknown_filter=True)
        file["null"] = h5py.Empty("f4")
    causes = {
        "x@part": "regions",
        "outside": "another file",
        "through": "another file",
        "elsewhere": "other files",
        "ragged": "vary in length",
        "cells": "references",
        "lz4": "filter 32004",
        "null": "null dataspace",
    }
    for key, cause in causes.items():
        with pytest.raises(tensord.Unsupported, match=rf'"{key}": .*{cause}.*skip=\["{key}"\]'):
            store.load("m", theirs, skip=causes.keys() - {key})
    store.load("m", theirs, skip=causes)
    assert (list(store.bundle("m")), metadata_of(store.bundle("m"))) == (["x"], {})


def test_lzf(store, theirs):
    rng = np.random.default_rng(0)
    arrays = {
        "noise": rng.integers(256, size=9000, dtype="u1"),
        "phrases": rng.integers(256, size=(50, 300), dtype="u1")[rng.integers(50, size=400)],
        "ramp": np.arange(100_000),
        "zeros": np.zeros(70_000),
    }
    with h5py.File(theirs, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression="lzf", shuffle=key == "ramp")
        start = file["zeros"].id.get_chunk_info(0).byte_offset
    store.load("m", theirs)
    assert_equal(store.bundle("m").numpy(), arrays)
    with open(theirs, "r+b") as file:
        file.seek(start)
        file.write(b"\xff")  # A run that repeats what is before the start.
    with pytest.raises(tensord.InvalidArgument, match="zeros"):
        store.load("m", theirs)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip", "maxshape": [None]}, {"dtype": "c8"}]
)
def test_the_latest_format_loads_or_is_named(store, theirs, options):
    with h5py.File(theirs, "w", libver="latest") as file:
        array = file.create_dataset(
            "x", data=np.arange(9.0).astype(options.get("dtype")), **options
        )[()]
    try:
        store.load("m", theirs)
        outcome = store.open("m:x").tolist()
    except tensord.Unsupported as error:
        outcome = str(error)
    assert outcome == array.tolist() or (options and "earlier libver" in outcome)


@pytest.mark.parametrize(
    "note",
    [
        {"attributes": [[["<i1", [], False], ["x@a"]]]},  # The text does not fit,
        {"attributes": [[["<i8", [2**40], False], ["x@a"]]]},
        {"attributes": [[[["string", 2, 0, 1], [], False], ["x@a"]]]},
        {"attributes": [[[["reference"], [], False], ["x@a"]]]},
        {"attributes": [[[["record", 1, [["f", 9, "<i8"]]], [], False], ["x@a"]]]},
        {"attributes": [[7, ["x@a"]]], "names": {"x@a": 99}},
        {"datasets": [[["bits", "|u1"], ["x"]]], "aliases": {"x": "x"}},  # or the member.
        {"datasets": [[["array", "<f8", [2**31] * 3], ["x"]]]},
        {"groups": ["x", "x/y", "", "a//b"], "links": {"x": ["/", True]}, "types": {"t": "?"}},
    ],
)
def test_a_note_that_does_not_fit_changes_nothing(store, tmp_path, note):
    load_raw(store, tmp_path, {"x": np.ones(2)}, {"x@a": "300", "tensord.hdf5": json.dumps(note)})
    store.save("raw", tmp_path / "ours.h5")
    with h5py.File(tmp_path / "ours.h5") as file:
        assert_equal({key: file[key][()] for key in file}, {"x": np.ones(2)})
        assert (dict(file["x"].attrs), dict(file.attrs)) == ({"a": "300"}, {})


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

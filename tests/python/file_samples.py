"""Arrays and comparisons for the tests of file formats."""

import ast
import json

import numpy as np
from support import DTYPES

IN_NUMPY = [name for name in DTYPES if name in np.sctypeDict]
ARRAYS = {name: np.arange(-3, 3).reshape(2, 3).astype(name) for name in IN_NUMPY}
ARRAYS |= {"scalar": np.array(2.5), "none": np.zeros(0), "hollow": np.zeros((2, 0, 3))}
ARRAYS |= {
    "fortran": np.asfortranarray(np.arange(3_000_000, dtype="f4").reshape(100, 300, 100)),
    "big": np.arange(6, dtype=">i4"),
    "big complex": np.array([1 + 2j], ">c8"),
    "group/名前": np.ones(1),
}


def filled(dtype, shape=(2, 3)):
    """An array whose every field is different, and whose padding is zeros."""
    array = np.zeros(shape, dtype)
    for name in array.dtype.names:
        field = array[name]
        values = filled(field.dtype, field.shape) if field.dtype.names else np.arange(field.size)
        field[...] = values.reshape(field.shape).astype(field.dtype)
    return array


# Of no dtype of tensord's. HDF5 has types for these,
RECORDS = {
    "bytes": np.array([[b"a", b"b\0c"], [b"", b"\xff\xfe"]]),
    "one": np.array(b"word"),
    "no bytes": np.zeros((0, 2), "S3"),
    "opaque": np.frombuffer(b"abcdef", "V3"),
    "long": np.array([1, 2], np.longdouble) / 3,
    "long complex": np.array([1j], np.clongdouble) / 3,
    "record": filled([("a", "<i4"), ("b", ">f8"), ("c", "?"), ("d", "c8"), ("e", "S2")]),
    "padded": filled(np.dtype([("a", "u1"), ("b", "f8"), ("c", "f2")], align=True)),
    "nested": filled([("名", [("x", "u2", (2, 3)), ("y", "i1", (2,))], (2,)), ("é", "f4")]),
    "quoted": filled([("it's", "u1"), ('"]\\\n', "u1")]),
}
# and not for these.
WORDS_AND_DATES = {
    "words": np.asfortranarray([["cat", "dog", "名前"], ["", "a", "bb"]]),
    "big words": np.array(["ab"], ">U2"),
    "days": np.array(["2020-01-02", "NaT"], "M8[D]"),
    "waits": np.array(5, "m8[25ms]"),
    "dated": filled([(("title", "when"), "M8[s]"), ("é", "U3")]),
    "nothing": np.zeros(2, []),
}


def assert_equal(got, expected):
    assert list(got) == list(expected)
    for key, array in expected.items():
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(got[key], native, strict=True)


def assert_identical(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert (got == expected).all() or got.tobytes() == expected.tobytes()


def metadata_of(bundle):
    """With tensord's own notes, but without what a format adds to every file."""
    added = {"tensord.state": '{"rest":"array"}', "format": "pt"}
    return dict(bundle._members.metadata.items() - added.items())


def plain_metadata(bundle):
    return {key: text for key, text in metadata_of(bundle).items() if "tensord." not in key}


def array_in(bundle, key):
    """Reads an array of any type by the documented convention."""
    descr = ast.literal_eval(json.loads(metadata_of(bundle)["tensord.arrays"])[key])
    raw = bundle[f"{key}#bytes"].numpy()
    return np.ndarray(raw.shape[:-1], np.lib.format.descr_to_dtype(descr), raw.tobytes())


def snapshot(bundle):
    """The members in order, each with the first that it is tied to, and the metadata."""
    members = [
        (
            key,
            str(bundle[key].dtype),
            bundle[key].shape,
            bundle[key].numpy().tobytes(),
            next(other for other in bundle if bundle[other].shares_storage(bundle[key])),
        )
        for key in bundle
    ]
    return members, metadata_of(bundle)


def load_raw(store, folder, tensors, metadata, **options):
    """The bundle "raw" of exactly these keys and notes, by way of a safetensors file."""
    header, data = {"__metadata__": metadata}, b""
    for key, array in tensors.items():
        offsets = [len(data), len(data := data + array.tobytes())]
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (folder / "raw").write_bytes(len(text).to_bytes(8, "little") + text + data)
    store.load("raw", folder / "raw", **options)
    return store.bundle("raw")

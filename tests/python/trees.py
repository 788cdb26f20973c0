"""Generated states, and a comparison that tells every type and bit apart."""

import argparse
import collections
import types
from pathlib import Path

import numpy as np
import torch

TORCH_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.half, torch.float, torch.complex64]
NUMPY_DTYPES = ["?", "i1", "u4", "f2", "f8", "c8", ">i4", "U3", "S2", "M8[D]", "m8[ns]", "i2,f4"]
WORDS = ["w", "bias", "a b", "名前", "x/y", "p@q", "0x", "format", "Z", "w#1", "tensord", "é"]
SCALARS = [None, True, False, 0, -7, 2**63, -(10**30), 0.1, -0.0, 1e300, float("inf"), float("nan")]
SCALARS += ["", "text", "1", "null", "nul\0\n", "\udce9", "😀", b"", b"\0\xff", 1 - 2j]


def random_array(random):
    shape = random.choice([(), (0,), (3,), (2, 3), (2, 0, 2), (2, 1, 2)])
    values = np.array([random.randrange(100) for _ in range(int(np.prod(shape)))]).reshape(shape)
    if random.random() < 0.5:
        array = torch.tensor(values).to(random.choice(TORCH_DTYPES))
        return array.transpose(0, -1) if array.ndim > 1 and random.random() < 0.3 else array
    array = values.astype("i8").astype(random.choice(NUMPY_DTYPES))
    return array[()] if random.random() < 0.5 else array.T


def random_tree(random, depth=0):
    if depth > 0 and random.random() < 0.25 * depth + 0.2:
        return random_array(random) if random.random() < 0.5 else random.choice(SCALARS)
    items = [random_tree(random, depth + 1) for _ in range(random.choice([0, 1, 2, 3, 5]))]
    keys = random.sample([*WORDS, 0, 1, -5, 2**70, None, 0.5, (1, "t")], len(items))
    mapping = dict(zip(keys, items, strict=True))
    others = [collections.OrderedDict(mapping), items, tuple(items)]
    if depth > 0:
        others += [[random.random() for _ in items], [Path("a/b"), {1, 2}, range(4)]]
    return mapping if random.random() < 0.5 else random.choice(others)


def assert_same(got, expected, path="the root"):
    assert type(got) is type(expected), path
    if isinstance(expected, torch.Tensor):
        assert got.requires_grad == expected.requires_grad, path
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=path)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        assert repr(got.tolist()) == repr(expected.tolist()), path
    elif isinstance(expected, argparse.Namespace | types.SimpleNamespace):
        assert_same(vars(got), vars(expected), path)
    elif isinstance(expected, dict):
        assert_same(list(got), list(expected), f"the keys of {path}")
        for key, item in expected.items():
            assert_same(got[key], item, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(got) == len(expected), path
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    elif isinstance(expected, set | frozenset):
        assert got == expected, path
    else:
        assert repr(got) == repr(expected), path

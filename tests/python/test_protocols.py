"""Python's protocols on Tensor and Bundle, beside the same calls on .numpy() and .torch()."""

import array
import collections
import copy
import fractions
import itertools
import math
import operator

import numpy as np
import pytest
import tensord
import torch
from support import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore")

COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
ARITHMETIC = ["add", "sub", "mul", "truediv"]
OTHERS = ["floordiv", "pow", "mod", "matmul", "and", "or", "xor", "lshift", "rshift"]
VALUES = [[0.1, 1, 2], [3, 0, 100], [7, 2, 1]]

CONVERSIONS = {
    **{f.__name__: f for f in (bool, int, float, complex, bytes, bytearray, len, abs, list, sum)},
    **{f.__name__: f for f in (operator.index, operator.neg, copy.copy, copy.deepcopy)},
    **{f.__name__: f for f in (min, max, any, all, sorted, np.array, np.sum, np.transpose)},
    "reversed": lambda x: list(reversed(x)),
    "memoryview": lambda x: memoryview(x).tobytes(),
    "format": lambda x: f"{x:.3f}",
    "floor": math.floor,
    "range": lambda x: list(range(x)),
    "subscript": lambda x: "abcd"[x],
    "unpack": lambda x: [*x],
    "array of": lambda x: np.array([x, x]),
    "NumPy's index": lambda x: np.arange(101)[x],
    "PyTorch's index": lambda x: torch.arange(101)[x],
}


class Refused:
    def __init__(self, error):
        self.error = error

    def __repr__(self):
        return repr(self.error)

    def __eq__(self, other):
        return isinstance(other, Refused) and isinstance(self.error, type(other.error))


class Answer:
    """What a result of any of the three libraries says."""

    def __init__(self, result):
        is_array = hasattr(result, "tolist")
        self.type = str(result.dtype).removeprefix("torch.") if is_array else type(result).__name__
        self.values = result.tolist() if is_array else result
        if isinstance(result, list):
            self.values = [Answer(item) for item in result]

    def __repr__(self):
        return f"{self.type} {self.values}"

    def __eq__(self, other):
        return repr(self) == repr(other)  # As text, NaN equals itself.


def agree(name, ours, theirs):
    """Quotients may differ in the last places: PyTorch multiplies by a reciprocal for some."""
    if name != "truediv" or isinstance(theirs, Refused) or ours.type != theirs.type:
        return ours == theirs
    tolerance = 2 * torch.finfo(getattr(torch, ours.type)).eps
    return np.allclose(ours.values, theirs.values, rtol=tolerance, atol=0, equal_nan=True)


def outcome(function, *arguments):
    try:
        return Answer(function(*arguments))
    except Exception as error:
        return Refused(error)


def make(store, dtype, index=...):
    return store.tensor(torch.tensor(VALUES).to(getattr(torch, dtype)))[index]


def operands(store, dtype):
    """Every kind, with values that compare equal to some of the tensor's."""
    row = [1, 1, 2]
    yield from (True, 2, -1, 300, 0.1, 2.0, 2 + 0j, math.nan, fractions.Fraction(2))
    yield from (np.bool_(True), np.int16(2), np.float32(0.1), np.float64(2))
    yield from (row, tuple(row), [[0.5], [2.0], [3.0]], range(1, 4), array.array("b", row))
    yield from (None, "a", object())
    for own in {dtype, "int64", "float32"}:
        theirs = torch.tensor(row).to(getattr(torch, own))
        yield from (theirs, theirs[2], store.tensor(theirs), store.tensor(theirs[2]))
        yield from (store.tensor(theirs).numpy().copy(), store.tensor(theirs[2]).numpy().copy())
    yield torch.nn.Parameter(torch.tensor([1.0, 1.0, 2.0]))


def as_numpy(value):
    return value.numpy().copy() if isinstance(value, tensord.Tensor) else value


def as_torch(value):
    if isinstance(value, tensord.Tensor):
        return value.torch().clone()
    return value


def as_torch_with_arrays(value):
    """PyTorch has no operators for lists, so there the reference is its tensor of them."""
    if isinstance(value, list | tuple | range | array.array | np.ndarray):
        name = None if isinstance(value, list | tuple | range) else np.asarray(value).dtype.name
        listed = value.tolist() if name else value
        return torch.tensor(listed, dtype=name and getattr(torch, name))
    return value.item() if isinstance(value, np.generic) else as_torch(value)


def references(function, *arguments):
    ways = as_numpy, as_torch, as_torch_with_arrays
    return [outcome(function, *map(way, arguments)) for way in ways]


def beyond_pytorch(function, arguments, dtype):
    """Its answer in wider dtypes, where it lacks the ops of uint16 and so on, or has complex32."""
    wider = dict.fromkeys([torch.uint16, torch.uint32, torch.uint64], torch.int64)
    if dtype == "complex64":
        wider[torch.float16] = torch.float32
    arguments = [as_torch_with_arrays(x) for x in arguments]
    assert any(getattr(x, "dtype", None) in wider for x in arguments), (function, arguments)
    arguments = [x.to(wider.get(x.dtype, x.dtype)) if torch.is_tensor(x) else x for x in arguments]
    return Answer(function(*arguments).to(getattr(torch, dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions(scratch, dtype):
    compared = 0
    for index in (..., 0, (slice(None), 0), (1, 0), (1, slice(1)), (0, 0)):
        for name, convert in CONVERSIONS.items():
            tensor = make(scratch, dtype, index)
            ours, theirs = outcome(convert, tensor), references(convert, tensor)[:2]
            if isinstance(ours, Refused):  # Then so does one of the two.
                excused = "float8" in dtype or "complex" in dtype or dtype == "bfloat16"
                assert excused or any(isinstance(t, Refused) for t in theirs), (name, index, ours)
                continue
            if name in ("bytes", "bytearray"):  # PyTorch's tensor is no buffer.
                theirs = theirs[:1]
            assert ours in theirs, (name, index)
            compared += 1
    assert compared >= 60


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_on_either_side(scratch, dtype):
    compared = collections.Counter()
    tensor = make(scratch, dtype)
    others = list(operands(scratch, dtype))
    for name, other in itertools.product(COMPARISONS + ARITHMETIC + OTHERS, others):
        for pair in ((tensor, other), (other, tensor)):
            function = getattr(operator, f"__{name}__")
            ours, theirs = outcome(function, *pair), references(function, *pair)
            if isinstance(ours, Refused):
                assert isinstance(ours.error, TypeError | ValueError | RuntimeError), (name, pair)
                continue
            if name in COMPARISONS and not (other is None or type(other) in (str, object)):
                assert isinstance(ours.values, list), (name, pair)  # Never a plain False.
            if not any(agree(name, ours, answer) for answer in theirs):
                assert agree(name, ours, beyond_pytorch(function, pair, ours.type)), (name, pair)
            compared[name] += 1
    assert tensor.version == 0
    assert compared["eq"] >= len(others), compared
    assert "float8" in dtype or compared["mul"] >= len(others), compared


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_place_operators_change_the_store_or_nothing(scratch, dtype):
    compared = 0
    for name, other in itertools.product(ARITHMETIC + OTHERS, list(operands(scratch, dtype))):
        function = getattr(operator, f"i{name}")
        tensor = make(scratch, dtype)
        before = Answer(tensor)
        with torch.no_grad():
            theirs = references(function, tensor, other)
        try:
            result = function(tensor, other)
        except tensord.Error:
            assert (Answer(tensor), tensor.version) == (before, 0), (name, other)
            continue
        assert result is tensor, (name, other)
        assert tensor.version == 1
        ours, pair = Answer(tensor), (make(scratch, dtype), other)
        if not any(agree(name, ours, answer) for answer in theirs):
            assert agree(name, ours, beyond_pytorch(function, pair, dtype)), (name, other)
        compared += 1
    assert "float8" in dtype or compared >= 8


@pytest.mark.parametrize("dtype", DTYPES)
def test_membership(scratch, dtype):
    tensor = make(scratch, dtype)
    for other in operands(scratch, dtype):
        ours = outcome(operator.contains, tensor, other)
        theirs = references(operator.contains, tensor, other)
        assert ours in ([Answer(False)] if isinstance(other, str) else theirs), other
    assert (1 in tensor, 5 in tensor, None in tensor) == (True, False, False)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if "float" in d or "complex" in d])
def test_a_tensor_equals_the_number_that_filled_it(scratch, dtype):
    for shape in ((), (2,)):
        tensor = scratch.create(None, shape, dtype, fill=0.1)
        assert np.all(tensor == 0.1)
        assert not np.any((tensor != 0.1) | (tensor > 0.1) | (tensor < 0.1) | (tensor == 1e300))


def test_bytes_are_the_elements(scratch):
    assert bytes(scratch.tensor([3], "uint8")) == bytearray(scratch.tensor([3], "uint8")) == b"\3"


def test_an_array_on_the_left_is_updated_in_place(scratch):
    for mine in (np.ones(3, "float32"), torch.ones(3)):
        same = mine
        mine += scratch.tensor([1.0, 2.0, 3.0])
        assert mine is same
        assert mine.tolist() == [2, 3, 4]


def test_a_bundle_acts_as_a_dict_of_its_members(store):
    store.publish("b", {"w": [1.0, 2.0], "n": [3]})
    bundle = store.bundle("b", readonly=False)
    theirs = bundle.numpy()
    for use in (len, bool, list, sorted, lambda b: list(b.values()), lambda b: [*{**b}.values()]):
        assert outcome(use, bundle) == outcome(use, theirs)
    for key in ("w", "absent", "", 0, None):
        for use in (operator.contains, operator.getitem, lambda b, key: b.get(key)):
            assert outcome(use, bundle, key) == outcome(use, theirs, key)


@pytest.mark.parametrize("readonly", [False, True])
def test_an_in_place_operator_on_a_member_happens_or_raises(store, readonly):
    store.publish("b", {"w": np.array(VALUES, "float32")})
    bundle = store.bundle("b", readonly=readonly)
    applied = set()
    for name, other in itertools.product(ARITHMETIC + OTHERS, [2, np.full(3, 2.0), torch.ones(3)]):
        function = getattr(operator, f"i{name}")
        expected = bundle["w"].torch().clone()
        try:
            bundle["w"] = function(bundle["w"], other)
        except tensord.Error:
            pass
        else:
            function(expected, torch.as_tensor(other))
            applied.add(name)
        torch.testing.assert_close(bundle["w"].torch(), expected)
    assert applied == (set() if readonly else {*ARITHMETIC, "floordiv", "pow"})
    for value in (bundle["w"].clone(), bundle["w"].T, 0):
        with pytest.raises(TypeError, match="cannot be replaced"):
            bundle["w"] = value

"""Generated values through every way into a store: PyTorch's or NumPy's result, or an error."""

# Each lambda is called in the round of the loop that makes it.
# ruff: noqa: B023

import array
import cmath
import collections
import enum
import functools
import itertools
import math
import os
import random
import subprocess

import ml_dtypes
import numpy as np
import pytest
import tensord
import torch
from support import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EDGES = [s * 2**bits + by for s in (1, -1) for bits in (7, 8, 16, 31, 53, 63, 64) for by in (-1, 1)]
ROUGH = [0.1, -0.5, 255.9, 470.0, 7e4, 1700000000.25, 1e39, math.inf, math.nan]
ARITHMETIC = [d for d in DTYPES if not d.startswith(("float8", "uint16", "uint32", "uint64"))]


class Level(enum.IntEnum):
    HIGH = 300


class Tagged(np.ndarray):
    pass


class Wrapped(torch.Tensor):
    pass


class OnlyArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy().copy()
    return tensor.float().numpy().astype(getattr(ml_dtypes, name))


def python_number(rng, kind, wild):
    if kind is bool:
        return rng.random() < 0.5
    if kind is int:
        return rng.choice([*EDGES, -1, Level.HIGH]) if wild else rng.randrange(100)
    real = rng.choice(ROUGH) if wild else rng.uniform(0, 100)
    return real if kind is float else complex(real, rng.choice([0, 0.1]))


def values_of(rng, shape, dtype, wild):
    """A contiguous torch tensor."""
    dtype = getattr(torch, dtype)
    count = math.prod(shape)
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        kind = bool if dtype == torch.bool else complex if dtype.is_complex else float
        numbers = [python_number(rng, kind, wild and rng.random() < 0.3) for _ in range(count)]
    else:
        limits = torch.iinfo(dtype)
        choices = [limits.min, limits.max, limits.max // 3] * wild + [0, 1, 7, 99]
        numbers = rng.choices(choices, k=count)
    return torch.tensor(numbers, dtype=dtype).reshape(shape)


def spread(values):
    """The same array with gaps, and with its dimensions reversed in memory."""
    wide = np.zeros([2 * n for n in values.shape[::-1]], values.dtype)
    view = wide[(..., *[slice(None, None, -2)] * values.ndim)].T
    view[...] = values
    return view


def misaligned(values):
    view = np.zeros(values.shape, [("pad", "u1"), ("values", values.dtype)])["values"]
    view[...] = values
    return view


def forms_of(store, values):
    """Arrays of every library, layout and subclass that equal the torch tensor."""
    plain = to_numpy(values)
    turned = values.permute(list(range(values.ndim))[::-1]).contiguous()
    back = list(range(values.ndim))[::-1]
    forms = {
        "ndarray": lambda: plain,
        "spread": lambda: spread(plain),
        "misaligned": lambda: misaligned(plain),
        "ndarray subclass": lambda: plain.view(Tagged),
        "nothing masked": lambda: np.ma.array(plain, mask=False, fill_value=plain.dtype.type(0)),
        "__array__": lambda: OnlyArray(plain),
        "torch": lambda: values,
        "torch, transposed": lambda: turned.permute(back),
        "torch subclass": lambda: values.as_subclass(Wrapped),
        "parameter": lambda: torch.nn.Parameter(values, values.dtype == torch.float32),
        "ours": lambda: store.tensor(values),
        "ours, transposed": lambda: store.tensor(turned).permute(back),
    }
    if not hasattr(ml_dtypes, plain.dtype.name):
        forms["big-endian"] = lambda: plain.astype(plain.dtype.newbyteorder(">"))
        forms["memoryview"] = lambda: memoryview(plain)
        forms["__dlpack__"] = lambda: OnlyDLPack(plain)
    if values.is_complex():
        forms["conjugate view"] = lambda: values.conj().resolve_conj().conj()
    if values.ndim == 2:
        forms["matrix"] = lambda: plain.view(np.matrix)
    return forms


def nested(store, rng, shape, kinds, wild, dtypes):
    """A list of that shape, and the same as Python's numbers. `dtypes` gets those of its leaves."""
    kind = rng.choice(kinds)
    if not shape and not isinstance(kind, str):
        dtypes.append(torch.tensor(kind()).dtype)
        number = python_number(rng, kind, wild and rng.random() < 0.3)
        return number, kind(number)
    if isinstance(kind, str) and (not shape or rng.random() < 0.4):
        values = values_of(rng, shape, kind, wild)
        dtypes.append(values.dtype)
        if not shape and rng.random() < 0.6:
            return to_numpy(values)[()], values.item()
        return rng.choice(list(forms_of(store, values).values()))(), values.tolist()
    return listed(store, rng, shape, kinds, wild, dtypes)


def listed(store, rng, shape, kinds, wild, dtypes):
    pairs = [nested(store, rng, shape[1:], kinds, wild, dtypes) for _ in range(shape[0])]
    return rng.choice([list, tuple])(pair[0] for pair in pairs), [pair[1] for pair in pairs]


def random_list(store, rng):
    """A list, its values, and PyTorch's dtype for it, or None if PyTorch has none."""
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    kinds = rng.sample([bool, int, float, complex] * 4 + DTYPES, rng.randint(1, 2))
    dtypes = []
    value, exact = listed(store, rng, shape, kinds, rng.random() < 0.5, dtypes)
    try:
        dtype = functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        dtype = None
    return value, np.array(exact, object), dtype and str(dtype).removeprefix("torch.")


def stored_as(exact, dtype):
    """What PyTorch makes of those numbers, or None if that is another number than was given."""
    dtype = getattr(torch, dtype)
    try:
        result = torch.tensor(exact.tolist(), dtype=dtype)
    except (RuntimeError, ValueError, TypeError, OverflowError):
        if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return None
        try:  # PyTorch takes no floats for the wider unsigned dtypes.
            result = torch.tensor(np.frompyfunc(int, 1, 1)(exact).tolist(), dtype=dtype)
        except (RuntimeError, ValueError, TypeError, OverflowError):
            return None
    for given, got in zip(exact.flat, result.flatten().tolist(), strict=True):
        if dtype.is_floating_point or dtype.is_complex:
            saturated = dtype == torch.float8_e4m3fn and abs(given) > 464
            if saturated or cmath.isfinite(given) != cmath.isfinite(got):
                return None
        elif dtype != torch.bool and got != int(given):
            return None
    return result


def assert_same(ours, theirs, what):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
    assert str(ours.tolist()) == str(theirs.tolist()), what  # As text, NaN equals itself.


def check(way, expected, what):
    """The way gives the tensor, or if that is None, it refuses."""
    if expected is None:
        with pytest.raises(tensord.InvalidArgument):
            pytest.fail(f"{what} gave {way()}")
        return "refused"
    assert_same(way(), expected, what)
    return "compared"


def published(store, value):
    store.publish("bundle", {"x": value})
    return store.open("bundle:x")


def assigned(target, value):
    target[...] = value
    return target


def sent(store, shape, dtype, value):
    channel = store.channel(None, shape, dtype, slots=1)
    with channel.send() as slot:
        slot.copy_(value)
    with channel.receive() as message:
        return message.tensor.clone()


def kind_of(dtype):
    return next(i for i, word in enumerate(["bool", "int", "float", "complex"]) if word in dtype)


def test_lists_get_pytorchs_dtype_and_values(scratch):
    outcomes = collections.Counter()
    for seed in range(1500):
        value, exact, dtype = random_list(scratch, random.Random(seed))
        expected = dtype and stored_as(exact, dtype)
        if expected is None:  # A dtype that holds every value will do as well as a refusal.
            try:
                got = scratch.put(None, value)
            except tensord.InvalidArgument:
                outcomes["refused"] += 1
                continue
            expected = stored_as(exact, got.dtype)
            assert dtype is None or (dtype, got.dtype) == ("int64", "uint64"), seed
        outcomes[check(lambda: scratch.put(None, value), expected, seed)] += 1
    assert outcomes["compared"] > 1200, outcomes
    assert outcomes["refused"] > 20, outcomes


@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_bound_for_a_dtype_keep_their_values_or_are_refused(scratch, dtype):
    outcomes = collections.Counter()
    for seed in range(120):
        value, exact, own = random_list(scratch, random.Random(f"{dtype}{seed}"))
        expected = stored_as(exact, dtype)
        target = scratch.create(None, exact.shape, dtype)
        ways = [
            lambda: scratch.tensor(value, dtype),
            lambda: target.copy_(value),
            lambda: assigned(target, value),
        ]
        outcomes.update(check(way, expected, seed) for way in ways)
        assert target.version == (0 if expected is None else 2)
        if own is not None:  # These two convert nothing to a lower kind.
            expected = expected if kind_of(own) <= kind_of(dtype) else None
            check(lambda: sent(scratch, exact.shape, dtype, value), expected, seed)
            check(lambda: target.index_copy_(0, range(len(value)), value), expected, seed)
    assert outcomes["compared"] > 120, outcomes


@pytest.mark.parametrize("dtype", DTYPES)
def test_single_numbers_keep_their_values_or_are_refused(scratch, dtype):
    numbers = [True, 0, -1, 100, Level.HIGH, *EDGES, *ROUGH, 0.5j]
    numbers += [np.int64(300), np.int8(-1), np.uint64(2**63), np.float32("nan"), np.float64(0.1)]
    target = scratch.create(None, (), dtype)
    compared = 0
    for number in numbers:
        exact = np.array([number.item() if isinstance(number, np.generic) else number], object)
        expected = stored_as(exact, dtype)
        for way in (
            lambda: scratch.tensor(number, dtype),
            lambda: scratch.create(None, (), dtype, fill=number),
            lambda: target.fill_(number),
            lambda: target.copy_(number),
            lambda: assigned(target, number),
            lambda: target.masked_fill_(np.array(True), number),
        ):
            try:
                got = way()
            except tensord.InvalidArgument:
                assert number not in (0, 1, 100)
                continue
            assert expected is not None, (number, got)
            assert_same(got, expected[0], number)
            compared += 1
    assert compared >= 24


@pytest.mark.parametrize("dtype", ARITHMETIC)
def test_a_list_computes_as_pytorchs_tensor_of_it(scratch, dtype):
    outcomes = collections.Counter()
    for seed in range(150):
        rng = random.Random(f"{dtype}{seed}")
        value, exact, own = random_list(scratch, rng)
        if own not in ARITHMETIC or "complex" in own + dtype:
            continue  # The conformance tests have the roundings of complex arithmetic.
        if own == "float32" and (dtype == "float64" or kind_of(dtype) < 2):
            continue  # Python's floats then keep more precision than in PyTorch.
        theirs = values_of(rng, exact.shape, dtype, False)
        operand = stored_as(exact, own)
        if operand is None:
            continue
        ours = scratch.tensor(theirs)
        outcomes[check(lambda: ours * value, theirs * operand, seed)] += 1
        wraps = kind_of(own) == kind_of(dtype) == 1 and (
            stored_as(abs(exact) if dtype == "uint8" else exact, dtype) is None
        )
        refused = wraps or kind_of(own) > kind_of(dtype)
        check(lambda: ours.add_(value), None if refused else theirs.add_(operand), seed)
    assert "complex" in dtype or outcomes["compared"] > 20, outcomes


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_of_every_form_keep_their_dtype_and_values(store, dtype):
    rng = random.Random(dtype)
    for shape in [(), (3,), (2, 3), (2, 0), (2, 1, 3)]:
        values = values_of(rng, shape, dtype, True)
        for name, make in forms_of(store, values).items():
            value, what = make(), (name, shape)
            assert_same(store.put(None, value), values, what)
            assert_same(store.as_tensor(value), values, what)
            assert_same(assigned(store.create(None, shape, dtype), value), values, what)
            assert_same(store.put(None, [value, value]), torch.stack([values] * 2), what)
            if values.numel():
                assert_same(sent(store, shape, dtype, value), values, what)
            if isinstance(value, np.ndarray | torch.Tensor | tensord.Tensor):
                assert_same(published(store, value), values, what)
            if dtype in ARITHMETIC:
                assert_same(store.create(None, shape, dtype).add_(value), values + False, what)


def test_arrays_convert_as_in_pytorch_unless_that_gives_an_arbitrary_integer(scratch):
    rng = random.Random(0)
    outcomes = collections.Counter()
    for source, dtype, wild in itertools.product(DTYPES, DTYPES, [False, True]):
        values = values_of(rng, (2, 3), source, wild)
        expected = values.to(getattr(torch, dtype))
        if kind_of(source) > kind_of(dtype) == 1:
            expected = stored_as(values.to(torch.complex128).real.numpy().astype(object), dtype)
        value = rng.choice(list(forms_of(scratch, values).values()))()
        target = scratch.create(None, (2, 3), dtype)
        for way in (
            lambda: scratch.tensor(value, dtype),
            lambda: target.copy_(value),
            lambda: scratch.tensor(value).to(dtype),
        ):
            outcomes[check(way, expected, (source, dtype, values))] += 1
        assert target.version == (expected is not None)
    assert outcomes["refused"] > 100, outcomes


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyArray, list, lambda x: x[1], lambda x: [x][0:1]])
def test_masked_elements_are_refused(store, wrap):
    target = store.create(None, 3, "float64")
    value = wrap(np.ma.masked_equal([1.0, -999.0, 3.0], -999.0))
    ways = [store.tensor, store.as_tensor, target.copy_, target.add_, target.__mul__]
    ways += [lambda x: assigned(target, x), lambda x: sent(store, 3, "float64", x)]
    if not isinstance(value, OnlyArray):
        ways.append(lambda x: published(store, x))
    for way in ways:
        with pytest.raises(tensord.InvalidArgument, match="masked"):
            way(value)
    assert target.version == 0


def test_a_mask_is_not_dropped_from_a_number_or_from_a_view_of_the_store(store):
    with pytest.raises(tensord.InvalidArgument, match="masked"):
        store.create(None, 1, fill=np.ma.masked)
    with pytest.raises(tensord.InvalidArgument, match="masked"):
        store.as_tensor(np.ma.array(store.tensor([1, 2]).numpy(), mask=[0, 1]))


def test_timestamps_keep_their_precision(store):
    times = np.array([1700000000.25, 1700000030.5])
    for value in (list(times), collections.deque(times.tolist()), array.array("d", times)):
        assert store.put(None, value).tolist() == times.tolist()
    assert published(store, list(times)).tolist() == times.tolist()
    torch.set_default_dtype(torch.float64)
    try:
        assert store.put(None, times.tolist()).tolist() == times.tolist()
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_is_not_numbers_is_refused(scratch):
    cycle = []
    cycle += [cycle, cycle]
    dates = [np.datetime64(1, "s"), np.timedelta64(1, "s")]
    for value in (cycle, [[1], 2], [[], [1]], [1, None], ["1"], b"1", {1}, *dates, dates[1:]):
        for way in (scratch.tensor, scratch.create(None, 1).copy_):
            with pytest.raises(tensord.InvalidArgument):
                way(value)
    with pytest.raises(tensord.InvalidArgument, match="index is bool"):
        scratch.create(None, 2).index_add_(0, [True, False], [1, 2])


def test_an_integer_operand_never_wraps_on_its_way_in(scratch):
    small, large = scratch.tensor([200], "uint8"), scratch.tensor([2**63 + 2], "uint64")
    signed = scratch.tensor([2])
    for misuse in (
        lambda: small.add_(300),
        lambda: small * -256,
        lambda: 300 - small,
        lambda: small.addcmul_(1, 256),
        lambda: small.div_(300, rounding_mode="floor"),
        lambda: small.div_(-1, rounding_mode="trunc"),
        lambda: small.clamp_(min=[300]),
        lambda: signed.add_(2**63),
        lambda: large + signed,
        lambda: large.div_(signed, rounding_mode="floor"),
        lambda: large.clamp_(min=signed),
        lambda: signed.clamp_(max=large),
        lambda: tensord.cat([large, signed]),
    ):
        with pytest.raises(tensord.InvalidArgument, match="does not fit"):
            misuse()
    assert small.add_(-1).add_([-2]).add_(1, alpha=-3).tolist() == [194]
    assert large.sub_(signed).div_([2], rounding_mode="floor").tolist() == [2**62]
    assert (large + signed).tolist() == [2**62 + 2]


@pytest.mark.parametrize(
    "words",
    ["copy_ 300", "copy_ nan", "fill_ -1", "add_ 300", "div_ 300 floor", "copy_ @floats"],
)
def test_tensorctl_refuses_the_same(store, words):
    target = store.create("x", 2, "uint8", fill=7)
    store.put("floats", [1, math.nan])
    program = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")
    result = subprocess.run([program, "op", "x", *words.split()], capture_output=True, text=True)
    assert "does not fit in uint8" in result.stderr
    assert (target.tolist(), target.version) == ([7, 7], 0)

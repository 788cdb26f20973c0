"""Every op, view and dtype pair against PyTorch and NumPy: bit for bit, but for TOLERANT."""

import collections
import itertools
import operator
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import DTYPES, Holder, finish, fork, run_python, tear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL = [getattr(torch, name) for name in DTYPES]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]  # PyTorch has few ops for these.
UNSIGNED = [torch.uint8, *WIDE_UNSIGNED]
ARITHMETIC = [d for d in ALL if d not in WIDE_UNSIGNED and "float8" not in str(d)]
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 88.5, 465.0, 65520.0, 3e38]

# name: (the number of operands, how to call it)
OPS = {
    "add_": (1, lambda t, x: t.add_(x)),
    "sub_": (1, lambda t, x: t.sub_(x)),
    "add_ alpha": (1, lambda t, x: t.add_(x, alpha=3)),
    "sub_ alpha": (1, lambda t, x: t.sub_(x, alpha=0.3)),
    "mul_": (1, lambda t, x: t.mul_(x)),
    "div_": (1, lambda t, x: t.div_(x)),
    "div_ trunc": (1, lambda t, x: t.div_(x, rounding_mode="trunc")),
    "div_ floor": (1, lambda t, x: t.div_(x, rounding_mode="floor")),
    "pow_": (1, lambda t, x: t.pow_(x)),
    "copy_": (1, lambda t, x: t.copy_(x)),
    "clamp_ min": (1, lambda t, x: t.clamp_(min=x)),
    "clamp_ max": (1, lambda t, x: t.clamp_(max=x)),
    "clamp_": (2, lambda t, x, y: t.clamp_(x, y)),
    "lerp_": (2, lambda t, x, y: t.lerp_(x, y)),
    "addcmul_": (2, lambda t, x, y: t.addcmul_(x, y, value=3)),
    "addcdiv_": (2, lambda t, x, y: t.addcdiv_(x, y, value=0.3)),
    **{
        name: (0, operator.methodcaller(name))
        for name in ("zero_", "neg_", "abs_", "sqrt_", "exp_", "log_", "relu_")
    },
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (1, operator.mul),
    "/": (1, operator.truediv),
}

INTEGER_DIVISIONS = {"div_ trunc", "div_ floor"}

# These, and all complex arithmetic, may differ by 4 units in the last place of the result, or where
# a fused multiply-add may be used, of the largest term. They get values of moderate size.
FUSED = {"add_ alpha", "sub_ alpha", "lerp_", "addcmul_"}
TOLERANT = FUSED | {"pow_", "exp_", "log_", "sqrt_"}  # Our sqrt_ is exact, and PyTorch's is not.

# Where PyTorch refuses and tensord does not, by PyTorch's words. docs/ops.md lists them.
EXTENSIONS = (
    "received an invalid combination of arguments",  # A number for a tensor, or one of each.
    "must be Tensor, not",
    "expected dtype",  # lerp_ on mixed dtypes.
    "Found dtype",
    "Integer division with addcdiv",
    "not implemented for 'Bool'",
    "ComplexHalf",  # We have no complex32, and use complex64.
    "without overflow",  # A bound that bounds nothing.
)

# For how many pairs of dtypes PyTorch gives values to compare with. With fewer, something has
# turned comparisons into refusals, or EXTENSIONS hides too much.
PAIRS_WITH_VALUES = {
    name: count
    for count, names in {
        289: ["copy_"],
        144: ["+", "*", "/"],
        121: ["-"],
        95: ["add_", "add_ alpha", "mul_"],
        94: ["pow_", "addcmul_"],
        83: ["sub_"],
        71: ["clamp_ min", "clamp_ max"],
        70: ["clamp_"],
        64: ["div_"],
        60: ["div_ trunc", "div_ floor"],
        58: ["sub_ alpha"],
        28: ["addcdiv_"],
        17: ["zero_"],
        11: ["neg_"],
        9: ["abs_", "relu_"],
        6: ["lerp_", "sqrt_", "exp_", "log_"],
    }.items()
    for name in names
}


def values(rng, shape, dtype, tame):
    if dtype == torch.bool:
        return torch.as_tensor(rng.integers(0, 2, shape)).bool()
    if not (dtype.is_floating_point or dtype.is_complex):
        small = rng.integers(1, 5, shape) * rng.choice([-1, 1] if dtype.is_signed else [1], shape)
        large = rng.integers(-(2**63), 2**63 - 1, shape)
        return torch.as_tensor(np.where(tame | (rng.random(shape) < 0.5), small, large)).to(dtype)
    parts = rng.uniform(0.25, 4, (2, *shape)) * rng.choice([-1, 1], (2, *shape))
    if dtype.is_complex:
        return torch.as_tensor(parts[0] + 1j * parts[1]).to(dtype)
    special = (rng.random(shape) < 0.2) & (not tame)
    return torch.as_tensor(np.where(special, rng.choice(SPECIAL, shape), parts[0])).to(dtype)


def pair(store, rng, shape, dtype, tame=False):
    """Equal tensors of PyTorch's and ours, with random gaps and order of dimensions."""
    order = [int(d) for d in rng.permutation(len(shape))]
    step = int(rng.choice([1, 1, 2]))
    base = values(rng, [shape[d] * step for d in order], dtype, tame)
    back = [order.index(d) for d in range(len(shape))]
    thin = (slice(None, None, step),) * len(shape)
    return base[thin].permute(back), store.tensor(base)[thin].permute(back)


def assert_same(ours, theirs, tolerance=0, scale=0):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    got = ours.torch()
    if got.is_floating_point():
        got, theirs = got.double(), theirs.double()
    if tolerance:
        bound = {"rtol": tolerance, "atol": tolerance * scale, "equal_nan": True}
        return torch.testing.assert_close(got, theirs, **bound)
    np.testing.assert_array_equal(got.numpy(), theirs.numpy())
    if got.is_floating_point():
        assert torch.equal(got.signbit() | got.isnan(), theirs.signbit() | theirs.isnan())


def would_change_a_number(name, tensor, operands):
    """Whether PyTorch wraps a negative number that it stores or divides by, or drops a part."""
    number = operands[0][0] if operands else None
    if name == "copy_" and isinstance(number, complex):
        return not (tensor.is_complex() or tensor.dtype == torch.bool)
    if torch.is_tensor(number) or tensor.dtype != torch.uint8:
        return False
    return (name == "copy_" and number < 0) or (
        name in INTEGER_DIVISIONS and tensor.numel() and number == -1
    )


def check_op(store, rng, name, dtype, shape, others):
    """`others` has a number, or a dtype and a shape, for each operand.

    Returns "compared" if both gave values, "refused" if both refused, and otherwise "unlike".
    """
    call = OPS[name][1]
    dtypes = [dtype, *(other[0] for other in others if isinstance(other, tuple))]
    is_complex = any(d.is_complex for d in dtypes) or any(isinstance(o, complex) for o in others)
    inexact = name in TOLERANT or (is_complex and name != "copy_")
    # Floats beyond an integer's range convert to no particular value.
    tame = inexact or (name == "copy_" and not dtype.is_floating_point)
    theirs, ours = pair(store, rng, shape, dtype, tame)
    operands = [
        pair(store, rng, o[1], o[0], tame) if isinstance(o, tuple) else (o, o) for o in others
    ]
    before = theirs.clone()
    if (
        name == "copy_"
        and dtype in UNSIGNED
        and (dtypes[-1].is_floating_point or dtypes[-1].is_complex)
    ):
        for source in (operands[0][0], operands[0][1].torch()):  # A negative float is refused.
            source.copy_(source.to(torch.complex128).abs())
    try:
        if would_change_a_number(name, theirs, operands):
            raise RuntimeError("PyTorch goes on with another number")
        expected = call(theirs, *(operand[0] for operand in operands))
    except (RuntimeError, TypeError) as error:
        if any(words in str(error) for words in EXTENSIONS):
            return "unlike"
        with pytest.raises(tensord.InvalidArgument):
            call(ours, *(operand[1] for operand in operands))
        assert ours.version == 0
        assert_same(ours, before)
        return "refused"
    if expected.dtype == torch.complex32:
        assert call(ours, *(operand[1] for operand in operands)).dtype == "complex64"
        return "unlike"
    got = call(ours, *(operand[1] for operand in operands))
    if name.startswith(("clamp_", "relu_")) and dtype.is_floating_point:
        got, expected = got.add_(0), expected + 0  # Which of two zeros wins varies within PyTorch.
    floats = [d for d in [*dtypes, expected.dtype] if d.is_floating_point or d.is_complex]
    inexact = inexact and expected.dtype in floats
    tolerance = 4 * max(torch.finfo(d).eps for d in floats) if inexact else 0
    scale = 16 if name in FUSED or is_complex else 0
    assert_same(got, expected, tolerance * (4 if is_complex else 1), scale)
    return "compared"


@pytest.mark.parametrize("name", OPS)
def test_every_pair_of_dtypes(scratch, name):
    rng = np.random.default_rng(0)
    dtypes = ALL if name in ("copy_", "zero_") else ARITHMETIC
    outcomes = collections.Counter(
        check_op(scratch, rng, name, dtype, (5, 37), [(other, (5, 37))] * OPS[name][0])
        for dtype, other in itertools.product(dtypes, dtypes if OPS[name][0] else [None])
    )
    assert outcomes["compared"] >= PAIRS_WITH_VALUES[name], outcomes


@pytest.mark.parametrize("name", OPS)
def test_broadcasting_and_scalars(scratch, name):
    outcomes = collections.Counter()

    @given(st.data())
    def check(data):
        dtypes = st.sampled_from(ARITHMETIC)
        dtype = data.draw(dtypes)
        shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=20))
        keep = st.lists(st.booleans(), max_size=len(shape))
        shapes = keep.map(
            lambda kept: tuple(n if k else 1 for n, k in zip(shape[::-1], kept, strict=False))[::-1]
        )
        numbers = st.sampled_from([2, 3, -1, 1, 0, 0.5, -0.5, 0.1, -2.7, True, 1.5 - 2j])
        operand = st.tuples(st.just(dtype) | dtypes, shapes)
        # PyTorch's ops of two operands take few numbers, and lerp_ takes only one dtype.
        if OPS[name][0] == 2 and data.draw(st.booleans()):
            operand = st.tuples(st.just(dtype), shapes)
        else:
            operand = numbers | operand
        others = [data.draw(operand) for _ in range(OPS[name][0])]
        rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
        outcome = check_op(scratch, rng, name, dtype, shape, others)
        outcomes["empty" if 0 in shape else outcome] += 1

    check()
    assert outcomes["compared"] >= outcomes.total() / 10 > 0, outcomes


@pytest.mark.parametrize("dtype", ALL, ids=DTYPES)
def test_fill_accepts_what_pytorch_does_unless_it_wraps(scratch, dtype):
    ours = scratch.create(None, 3, dtype)
    edges = [
        sign * 2**bits + by for sign in (1, -1) for bits in (7, 8, 16, 31, 32) for by in (-1, 0)
    ]
    compared = []
    for value in [*edges, 2**63, True, 0.1, -1.5, 1e39, np.inf, np.nan, 2 + 0j, 1j]:
        try:
            expected = torch.empty(3, dtype=dtype).fill_(value)
            if dtype in UNSIGNED and value.real < 0:
                raise RuntimeError("PyTorch stores another number")
        except RuntimeError:
            with pytest.raises(tensord.InvalidArgument, match="does not fit"):
                ours.fill_(value)
        else:
            assert_same(ours.fill_(value), expected)
            compared.append(value)
    assert {127, True, 0.1} <= set(compared)


@given(st.sampled_from(ARITHMETIC), hnp.array_shapes(max_dims=3, max_side=6), st.integers(0, 2**32))
def test_masks_and_indices(scratch, dtype, shape, seed):
    rng = np.random.default_rng(seed)
    theirs, ours = pair(scratch, rng, shape, dtype)
    mask = values(rng, shape[int(rng.integers(len(shape))) :], torch.bool, False)
    assert_same(ours.masked_fill_(mask, 1), theirs.masked_fill_(mask, 1))
    dim = int(rng.integers(-len(shape), len(shape)))
    index = torch.as_tensor(rng.integers(0, shape[dim], 5))
    if dtype in (torch.float16, torch.bfloat16):
        index = index.unique()  # For some shapes, PyTorch sums repeats in float32.
    source = values(rng, theirs.index_select(dim, index).shape, dtype, False)
    assert_same(ours.index_add_(dim, index, source), theirs.index_add_(dim, index, source))
    assert_same(ours.index_copy_(dim, index, source), theirs.index_copy_(dim, index, source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((300,), 0), ((300, 3), 0), ((300, 70), 0), ((70, 300), 1), ((3, 300, 20), 1)],
)
def test_long_indices_with_repeats(scratch, dtype, shape, dim):
    rng = np.random.default_rng(0)
    theirs = values(rng, shape, dtype, True)
    ours = scratch.tensor(theirs)
    index = torch.as_tensor(rng.integers(0, 300, 5000))
    source = values(rng, theirs.index_select(dim, index).shape, dtype, True)
    assert_same(ours.index_add_(dim, index, source), theirs.index_add_(dim, index, source))
    # With repeats, PyTorch keeps any one of the slices, and NumPy the last.
    theirs.numpy()[(slice(None),) * dim + (index.numpy(),)] = source.numpy()
    assert_same(ours.index_copy_(dim, scratch.tensor(index), scratch.tensor(source)), theirs)


@pytest.mark.parametrize("name", [name for name, (operands, _) in OPS.items() if operands])
def test_rows_and_columns_broadcast_over_long_rows(scratch, name):
    rng = np.random.default_rng(0)
    # In half precision, PyTorch's floor division rounds after each step.
    uneven = (torch.float16, torch.bfloat16) if name == "div_ floor" else ()
    outcomes = [
        check_op(scratch, rng, name, dtype, (9, 70), [(dtype, shape)] * OPS[name][0])
        for dtype in ARITHMETIC
        if dtype not in uneven
        for shape in [(9, 1), (70,), (1,)]
    ]
    assert outcomes.count("compared") >= 12, outcomes


@pytest.mark.parametrize("name", [n for n in DTYPES if "int" in n])
def test_integers_against_numpy(scratch, name):
    rng = np.random.default_rng(0)
    a, b = (values(rng, [500], getattr(torch, name), False).numpy() for _ in range(2))
    b[b == 0] = 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy remarks on wrapping.
        for ours, expected in [
            (scratch.tensor(a).add_(b, alpha=3), a + b * b.dtype.type(3)),
            (scratch.tensor(a).sub_(b), a - b),
            (scratch.tensor(a).addcmul_(a, b), a + a * b),
            (scratch.tensor(a).div_(b, rounding_mode="floor"), a // b),
            (scratch.tensor(a).pow_(5), a**5),
            (scratch.tensor(a).neg_().abs_(), np.abs(-a)),
            (scratch.tensor(a).clamp_(b, 100), np.minimum(np.maximum(a, b), 100)),
        ]:
            np.testing.assert_array_equal(ours.numpy(), expected, strict=True)


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
def test_square_roots_against_numpy(scratch, name):
    array = values(np.random.default_rng(0), [5000], getattr(torch, name), False).abs().numpy()
    np.testing.assert_array_equal(
        scratch.tensor(array).sqrt_().numpy(), np.sqrt(array), strict=True
    )


RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
COMPARED_NATIVELY = [d for d in ALL if not d.is_complex and "float8" not in str(d)]


def as_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_same_bools(got, expected):
    assert type(got) is type(expected)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert got.flags.writeable == expected.flags.writeable


@pytest.mark.parametrize("dtype", COMPARED_NATIVELY, ids=str)
def test_comparisons_of_tensors_against_numpy(scratch, dtype):
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (70,), (9, 1), (9, 70), (0, 70), (1, 9, 70)]
    for first, second in [*itertools.product(shapes, repeat=2), [(600, 500)] * 2]:
        a, b = values(rng, first, dtype, False), values(rng, second, dtype, False)
        if first == second:
            b = torch.where(values(rng, first, torch.bool, False), a, b)
        x, y = scratch.tensor(a), scratch.tensor(b)
        try:
            is_native = np.broadcast_shapes(first, second) == first
        except ValueError:
            with pytest.raises(ValueError, match="broadcast"):
                operator.lt(x, y)
            continue
        for relation in RELATIONS:
            expected = relation(as_numpy(a), as_numpy(b))
            assert_same_bools(relation(x, y), expected)
            native = x._compare_alike(y, relation.__name__)
            assert (native is not None) == is_native
            if is_native:
                assert_same_bools(native, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("dtype", COMPARED_NATIVELY, ids=str)
def test_a_number_compares_alike_with_and_without_numpy(scratch, dtype):
    """A tensor with gaps is left to NumPy."""
    edges = [
        s * 2**bits + by for s in (1, -1) for bits in (0, 7, 8, 24, 31, 63) for by in (-1, 0, 1)
    ]
    numbers = [*edges, *SPECIAL, 0.1, 65519.0, 1 + 2**-11 + 2**-30, 3.4e38, 1e300, 2**70, True]
    held = torch.tensor(numbers[:-2], dtype=torch.float64).to(dtype)
    dense, sparse = scratch.tensor(held), scratch.tensor(torch.stack([held, held], 1))[:, 0]
    assert sparse._compare_alike(1, "eq") is None
    natives = 0
    for number, relation in itertools.product(numbers, RELATIONS):
        native = dense._compare_alike(number, relation.__name__)
        if native is not None:
            assert_same_bools(native, relation(sparse, number))
            assert_same_bools(relation(dense, number), native)
            natives += 1
    assert natives >= 40 or dtype == torch.bool


def test_any_byte_but_zero_compares_as_true(scratch):
    a, b = (scratch.tensor([first] * 70, "uint8").view("bool") for first in (1, 2))
    assert (a == b).all()
    assert not (a < b).any()


def test_a_comparison_takes_both_read_locks(store):
    a, b = store.put("a", [1.0, 2.0]), store.put("b", [1.0, 3.0])
    with Holder(a.read), b.write():
        assert (a == b).tolist() == [True, False]
    tear(b)
    for left, right in [(a, b), (b, a), (b, 1)]:
        with pytest.raises(tensord.Torn, match='"b"'):
            operator.eq(left, right)


def test_no_call_thread_or_forked_child_repeats_random_numbers(scratch):
    rows = scratch.create(None, (6, 8), "float64")
    rows[0].normal_()
    for row in (1, 2):
        child = fork.Process(target=rows[row].normal_)
        child.start()
        finish(child)
    for row in (3, 4):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(rows[row].normal_).result()
    rows[5].normal_()
    assert len(set(rows.numpy().flat)) == rows.numel()


def test_a_torch_operand_is_read_without_the_c_functions_of_dlpack(store):
    """As in PyTorch's earlier versions."""
    assert run_python("""
        import tensord, torch
        torch.Tensor.__dlpack_c_exchange_api__ = None
        source = torch.arange(12.0).reshape(3, 4)[1:, ::2].t()
        print(tensord.connect().create(None, (2, 2)).add_(source).tolist())
    """) == "[[4.0, 8.0], [6.0, 10.0]]"  # fmt: skip


small = st.integers(-4, 4)
sizes = st.lists(st.sampled_from([-1, 0, 1, 2, 3, 4, 6, 12]), min_size=1, max_size=4)
bound = st.none() | st.integers(-7, 7)
item = small | st.builds(slice, bound, bound, st.none() | st.integers(-1, 3)) | st.none()
keys = st.tuples(st.lists(item, max_size=2), st.booleans(), st.lists(item, max_size=2))
view_calls = st.one_of(
    st.tuples(st.sampled_from(["select", "transpose", "flatten", "chunk", "split"]), small, small),
    st.tuples(st.just("narrow"), small, small, small),
    st.tuples(st.sampled_from(["squeeze", "unsqueeze"]), small),
    st.tuples(st.sampled_from(["squeeze", "t", "contiguous", "flatten"])),
    st.tuples(st.sampled_from(["view", "reshape", "expand"]), sizes),
    st.tuples(st.just("view"), st.sampled_from([torch.int16, torch.float32, torch.int64])),
    st.tuples(st.just("permute"), st.integers(0, 4).flatmap(lambda n: st.permutations(range(n)))),
    st.tuples(st.just("__getitem__"), keys.map(lambda k: (*k[0], *[...] * k[1], *k[2]))),
)


@pytest.mark.parametrize("shape", [(), (6,), (4, 3), (2, 3, 4), (2, 1, 3, 2), (2, 0, 3)], ids=str)
def test_chains_of_views(scratch, shape):
    compared = set()

    @given(st.lists(view_calls, min_size=5, max_size=20))
    def check(calls):
        compared.update(compare_chain(scratch, shape, calls))

    check()
    assert len(compared) >= 10, compared


def compare_chain(scratch, shape, calls):
    """Yields the name of each call that gave a view to compare."""
    theirs = torch.arange(int(np.prod(shape)), dtype=torch.int32).reshape(shape)
    ours = scratch.tensor(theirs)
    for name, *arguments in calls:
        try:
            expected = getattr(theirs, name)(*arguments)
            if name == "expand" and min(expected.shape) < 0:
                raise ValueError("PyTorch lets a 0-d tensor expand to a negative size")
        except (RuntimeError, IndexError, ValueError):
            with pytest.raises(tensord.InvalidArgument):
                getattr(ours, name)(*arguments)
            continue
        got = getattr(ours, name)(*arguments)
        if isinstance(expected, tuple):
            assert [part.shape for part in got] == [part.shape for part in expected]
            got, expected = got[-1], expected[-1]
        assert_same(got, expected)
        yield name
        if expected.numel() == 0:
            continue  # Its strides mean nothing, and PyTorch's are arbitrary.
        shared = expected.untyped_storage().data_ptr() == theirs.untyped_storage().data_ptr()
        assert got.shares_storage(ours) == shared
        assert got.storage_offset() == expected.storage_offset()
        assert got.is_contiguous() == expected.is_contiguous()
        for size, stride, their_stride in zip(
            got.shape, got.stride(), expected.stride(), strict=True
        ):
            assert size == 1 or stride == their_stride
        ours, theirs = got, expected.as_strided(got.shape, got.stride())


def test_indexing_and_assignment_against_numpy(scratch):
    outcomes = collections.Counter()

    @given(hnp.basic_indices((3, 4, 5), allow_newaxis=True))
    def check(key):
        outcomes[compare_indexing(scratch, key)] += 1

    check()
    assert outcomes["compared"] >= outcomes.total() / 10 > 0, outcomes


def compare_indexing(scratch, key):
    expected = np.arange(60).reshape(3, 4, 5)
    ours = scratch.tensor(expected)
    if any(isinstance(k, slice) and (k.step or 1) < 0 for k in np.index_exp[key]):
        with pytest.raises(tensord.InvalidArgument, match="positive"):
            ours[key]
        return "refused"
    for array in (expected, ours):
        array[key] += 100
        array[key] = array[key] * 2
        array[0, :, 1] = [9, 8, 7, 6]
    assert ours[key].tolist() == expected[key].tolist()
    assert ours.tolist() == expected.tolist()
    return "compared"


def test_cat_promotes_as_pytorch_does(scratch):
    rng = np.random.default_rng(0)
    for first, second in itertools.product(ARITHMETIC, repeat=2):
        theirs, ours = zip(
            pair(scratch, rng, (2, 3), first), pair(scratch, rng, (2, 1), second), strict=True
        )
        assert_same(tensord.cat(ours, dim=-1), torch.cat(theirs, dim=-1))


@pytest.mark.parametrize("dim", range(3))
def test_cat_places_each_part_as_pytorch_does(scratch, dim):
    rng = np.random.default_rng(0)
    shapes = [(*(2, 3, 4)[:dim], size, *(2, 3, 4)[dim + 1 :]) for size in (2, 0, 1, 5, 0)]
    theirs, ours = zip(*(pair(scratch, rng, shape, torch.int16) for shape in shapes), strict=True)
    assert_same(tensord.cat(ours, dim), torch.cat(theirs, dim))


@pytest.mark.parametrize(
    "method", ["half", "bfloat16", "float", "double", "short", "int", "long", "bool"]
)
def test_the_short_names_convert_as_in_pytorch(scratch, method):
    theirs, ours = pair(scratch, np.random.default_rng(0), (2, 3), torch.uint8)
    converted = getattr(ours, method)()
    assert_same(converted, getattr(theirs, method)())
    assert getattr(converted, method)() is converted


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_narrow_float_converts_as_in_pytorch(scratch, name):
    floats = (torch.arange(2**20) << 12).to(torch.int32).view(torch.float32)
    narrow = floats.to(getattr(torch, name))
    assert_same(scratch.tensor(floats).to(name), narrow)
    assert_same(scratch.tensor(narrow).float(), narrow.float())


def test_every_thread_flushes_subnormals_if_the_caller_does(scratch):
    tensor, threads = scratch.create(None, 4 << 20), tensord.get_num_threads()
    tensord.set_num_threads(4)
    try:
        for flush in (False, True, False):
            if not torch.set_flush_denormal(flush):
                pytest.skip("this CPU cannot flush them")
            bits = tensor.fill_(1e-30).mul_(1e-10).numpy().view("int32")
            assert np.count_nonzero(bits) == (0 if flush else bits.size)
    finally:
        torch.set_flush_denormal(False)
        tensord.set_num_threads(threads)

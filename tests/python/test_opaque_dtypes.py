"""The dtypes that are stored, viewed and saved without arithmetic."""

import copy
import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import tensord
import torch
from support import OPAQUE_DTYPES

IN_PYTORCH = OPAQUE_DTYPES[:4]
BYTES = np.arange(0, 252, 14, dtype=np.uint8).reshape(6, 3)


def opaque(store, dtype):
    return store.put(None, BYTES).view(dtype)


def assert_holds(tensor, dtype, expected=BYTES):
    """For one of ours, or a torch tensor."""
    assert str(tensor.dtype).removeprefix("torch.") == dtype
    assert tensor.view(torch.uint8).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", OPAQUE_DTYPES)
def test_copies_keep_the_bytes(store, dtype):
    x = opaque(store, dtype)
    store.publish("m", {"x": x, "t": x.T})
    channel = store.channel("c", x.shape, dtype)
    with channel.send() as slot:
        slot.tensor.copy_(x)
    with channel.receive() as message:
        assert_holds(message.tensor, dtype)
    for same in (x.clone(), store.put("x", x), store.open("m:x"), pickle.loads(pickle.dumps(x))):
        assert_holds(same, dtype)
    assert_holds(copy.deepcopy(store.bundle("m"))["t"].contiguous(), dtype, BYTES.T)
    assert_holds(tensord.cat([x, x[::2]]), dtype, np.concatenate([BYTES, BYTES[::2]]))

    y, expected = store.create("y", x.shape, dtype), np.zeros_like(BYTES)
    assert_holds(y, dtype, expected)
    y[1:5], expected[1:5] = x[2], BYTES[2]
    y.index_copy_(0, [5, 0], x[:2])
    expected[[5, 0]] = BYTES[:2]
    y.masked_fill_([False, True, False], 0)[3].zero_()
    expected[:, 1] = expected[3] = 0
    assert_holds(y, dtype, expected)
    assert repr(x[1]) == f"tensord.Tensor([0x2a, 0x38, 0x46], dtype={dtype})"


@pytest.mark.parametrize("dtype", OPAQUE_DTYPES)
def test_whatever_needs_their_values_is_refused_and_changes_nothing(store, dtype):
    x, floats = opaque(store, dtype), store.create(None, (6, 3), fill=2)
    integers = floats.int()
    other = opaque(store, OPAQUE_DTYPES[OPAQUE_DTYPES.index(dtype) - 1])
    calls = [
        *(f"x.{op}_()" for op in ("neg", "abs", "sqrt", "exp", "log", "relu", "uniform", "normal")),
        *(
            f"{tensor}.{op}_({operand})"
            for op in ("add", "sub", "mul", "pow", "clamp", "copy")
            for tensor, operand in [("x", "1"), ("x", "floats"), ("floats", "x"), ("integers", "x")]
        ),
        *("x.add_(0)", "x.add_(x)", "x.div_(x)", "x.lerp_(x, 0)", "x.addcmul_(x, x, value=0)"),
        *("floats.addcdiv_(floats, x)", "x.index_add_(0, [0], x[:1], alpha=0)", "x.copy_(other)"),
        *("x.fill_(1)", "x.fill_(-0.0)", "x.masked_fill_([True], 1)", "floats.fill_(x[0, 0])"),
        *("x + x", "2 * x", "floats / x", "-x", "x == x", "x < 1", "x.copy_([1, 2, 3])"),
        *("x.float()", "floats.to(dtype)", "x.tolist()", "x[0, 0].item()", "store.tensor([x])"),
        *("tensord.cat([x, floats])", "store.create('y', 1, dtype, fill=1)"),
        *("store.tensor([1.0], dtype=dtype)", "store.tensor(np.ones(1), dtype=dtype)"),
    ]
    names = {**globals(), **locals()}
    for call in calls:
        with pytest.raises(tensord.Unsupported, match="only stored"):
            eval(call, names)
    assert_holds(x, dtype)
    assert [(t.version, t.torn) for t in (x, floats, integers)] == [(0, False)] * 3
    assert store.list() == []


@pytest.mark.parametrize("dtype", IN_PYTORCH)
def test_pytorch_has_the_same_memory(store, tmp_path, dtype):
    theirs = torch.from_numpy(BYTES).view(getattr(torch, dtype))
    x = store.put("x", theirs)
    for view in (x.torch(), torch.from_dlpack(x)):
        assert_holds(view, dtype)
        assert view.data_ptr() == x.data_ptr()
    assert_holds(torch.from_dlpack(x.T, copy=True), dtype, BYTES.T)
    assert_holds(tensord.handle(x.torch()[1:]), dtype, BYTES[1:])
    torch.save(x[1:], file := io.BytesIO())
    assert_holds(torch.load(io.BytesIO(file.getvalue())), dtype, BYTES[1:])

    def module(weight):
        result = torch.nn.Module()
        result.weight = torch.nn.Parameter(weight, requires_grad=False)
        return result

    store.publish("m", module(theirs))
    store.save("m", tmp_path / "m.pt")
    assert_holds(torch.load(tmp_path / "m.pt")["weight"], dtype)
    store.load("m", tmp_path / "m.pt")
    for device in ("cpu", "meta"):
        target = module(torch.empty_like(theirs, device=device))
        store.bundle("m").load_into(target)
        assert_holds(target.weight, dtype)


@pytest.mark.parametrize("dtype", OPAQUE_DTYPES)
def test_a_library_has_the_dtype_or_it_is_refused(store, tmp_path, dtype):
    x = store.put("x", opaque(store, dtype))
    if dtype.startswith("float8"):
        assert (x.numpy().dtype, x.numpy().tobytes()) == (
            getattr(ml_dtypes, dtype),
            BYTES.tobytes(),
        )
        assert_holds(store.put(None, x.numpy()), dtype)
    else:
        with pytest.raises(tensord.Unsupported, match=f"NumPy has no {dtype}"):
            x.numpy()
    if dtype not in IN_PYTORCH:
        with pytest.raises(tensord.Unsupported, match=f"PyTorch .* has no {dtype}"):
            x.torch()
        with pytest.raises(BufferError, match=dtype):
            x.__dlpack__()
    for suffix in ["npy", "npz", "h5"] + ["pt"] * (dtype not in IN_PYTORCH):
        with pytest.raises(tensord.Unsupported, match=dtype):
            store.save("x", tmp_path / f"x.{suffix}")


def test_safetensors_has_them_both_ways(store, tmp_path):
    theirs = {d: torch.from_numpy(BYTES.copy()).view(getattr(torch, d)) for d in IN_PYTORCH}
    safetensors.torch.save_file(theirs, tmp_path / "theirs")
    store.load("m", tmp_path / "theirs")
    store.save("m", tmp_path / "ours")
    for dtype in IN_PYTORCH:
        assert_holds(store.open(f"m:{dtype}"), dtype)
        assert_holds(safetensors.torch.load_file(tmp_path / "ours")[dtype], dtype)

    for dtype, code in [("float6_e2m3fn_packed", "F6_E2M3"), ("float6_e3m2fn_packed", "F6_E3M2")]:
        store.put("x", opaque(store, dtype), overwrite=True)
        store.save("x", tmp_path / "ours")
        assert safetensors.deserialize((tmp_path / "ours").read_bytes()) == [
            ("x", {"dtype": code, "shape": [6, 4], "data": BYTES.tobytes()})
        ]
        store.load("m", tmp_path / "ours")
        assert_holds(store.open("m:x"), dtype)


def test_packed_rows_must_be_whole(store, tmp_path):
    for shape, dtype in [((), "float4_e2m1fn_x2"), ((3, 2), "float6_e2m3fn_packed")]:
        store.create(dtype, shape, dtype)
        with pytest.raises(tensord.Unsupported, match=f'tensor "{dtype}": .*whole values'):
            store.save(dtype, tmp_path / "m")
    header = json.dumps({"x": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(tensord.Unsupported, match=r'"x": .*whole bytes'):
        store.load("m", tmp_path / "m")

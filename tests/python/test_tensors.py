"""Stores and tensors as Python objects: conversions, protocols and errors."""

import ast
import copy
import gc
import hashlib
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensord
import torch
from support import DTYPES, eventually, run_python


def test_names(store):
    made = store.create("w", (2, 3), dtype=np.int16, fill=7)
    assert store.open("w").tolist() == [[7] * 3] * 2
    assert store.create("w", [2, 3], torch.int16, exist_ok=True).shares_storage(made)
    assert store.list() == [tensord.Entry("w", "tensor", 12, "int16", (2, 3))]
    assert store.put("w", [1.5], overwrite=True).item() == 1.5
    assert made[0, 0] == 7
    assert (store.status().tensor_count, store.status().limit_bytes) == (1, 2**31)
    store.delete("w")
    assert store.list() == []


def test_a_temporary_store_is_purged_on_leaving_but_its_tensors_stay_valid():
    with tensord.temporary(memory_limit=2**20) as store:
        kept = store.create("x", 2, fill=1)
        with tensord.connect(store.socket) as other:
            other.open("x").add_(1)
        assert len(store.list()) == 1
    assert not os.path.exists(os.path.dirname(store.socket))
    assert kept.add_(1).tolist() == [3, 3]
    with pytest.raises(tensord.Unavailable):
        store.list()


@pytest.mark.parametrize(
    ("action", "errors"),
    [
        (lambda s, t: s.open("absent"), (tensord.NotFound, KeyError)),
        (lambda s, t: s.open("absent", timeout=0.01), (tensord.Timeout, TimeoutError)),
        (lambda s, t: s.create("t", 1), (tensord.AlreadyExists,)),
        (lambda s, t: s.create("x", 2**40), (tensord.OutOfMemory, MemoryError)),
        (lambda s, t: s.create("x", 1, device="cuda"), (tensord.Unsupported, NotImplementedError)),
        (lambda s, t: t.cuda(), (tensord.Unsupported,)),
        (lambda s, t: t[[0, 1]], (tensord.Unsupported,)),
        (lambda s, t: t[np.array([True, False, True])], (tensord.Unsupported,)),
        (lambda s, t: t.add_(torch.eye(3).to_sparse()), (tensord.Unsupported,)),
        (
            lambda s, t: s.open("t", readonly=True).write(),
            (tensord.PermissionDenied, PermissionError),
        ),
        (lambda s, t: tensord.connect(s.socket + "2"), (tensord.Unavailable, ConnectionError)),
        (lambda s, t: t[3], (tensord.InvalidArgument, IndexError)),
        (lambda s, t: t.add_("1"), (tensord.InvalidArgument, TypeError)),
        (lambda s, t: t.add_([1, 2]), (tensord.InvalidArgument, ValueError)),
        (lambda s, t: t.add_(0.5), (tensord.InvalidArgument,)),
        (lambda s, t: t.add_(2**64), (tensord.InvalidArgument,)),
        (lambda s, t: t.copy_(torch.empty(3, device="meta")), (tensord.InvalidArgument,)),
        (lambda s, t: t.resize_(4), (tensord.InvalidArgument,)),
        (lambda s, t: s.put("x", [[1], [2, 3]]), (tensord.InvalidArgument,)),
        (lambda s, t: s.put("x", np.array(["a"])), (tensord.InvalidArgument,)),
        (lambda s, t: s.put("x", np.zeros(1, np.longdouble)), (tensord.InvalidArgument,)),
        (lambda s, t: s.create("\udc80", 1), (tensord.InvalidArgument,)),
    ],
)
def test_errors_have_both_classes_and_change_nothing(store, action, errors):
    tensor = store.put("t", [1, 2, 3])
    with pytest.raises(tensord.Error) as caught:
        action(store, tensor)
    assert all(isinstance(caught.value, error) for error in errors)
    assert not str(caught.value).startswith("'")
    assert (tensor.tolist(), tensor.version, len(store.list())) == ([1, 2, 3], 0, 1)


def test_no_misuse_crashes_the_interpreter(store):
    """Calls every public method and function with every pair of hostile arguments."""
    assert run_python("""
        import itertools, warnings, numpy as np, tensord
        warnings.simplefilter("ignore")
        store = tensord.connect()
        blank = tensord.Tensor.__new__(tensord.Tensor)
        odd = [None, -1, 0, 2**63 - 1, -2**63, 2**70, float("nan"), 1j, "x", b"x", object(), (),
               [[]], [2**62, 2**62], {"a": 1}, slice(None, None, 0), ..., np.float16(2),
               np.zeros((0, 2)), store.create(None, (), "bool"), blank]
        calls = [(), *zip(odd), *itertools.product(odd, repeat=2), *((0, a, a) for a in odd)]
        skipped = {"wait", "torch", "shutdown", "close", "__exit__", "connect", "temporary", "open",
                   "bundle", "save", "channel",
                   "__class__", "__setattr__", "__delattr__", "__getattribute__", "__init__",
                   "__new__", "__subclasshook__", "__init_subclass__", "__format__",
                   "__reduce_ex__"}
        count = 0
        tensors = store.create(None, (2, 2)), store.create(None, (0, 2), "int8")
        staged = store.stage("staged", {"x": (2, "int8")})
        for subject in (*tensors, staged, store, tensord):
            for name in getattr(subject, "__all__", dir(subject)):
                method = getattr(subject, name, None)
                private = name.startswith("_") and not name.startswith("__")
                if name in skipped or private or not callable(method) or isinstance(method, type):
                    continue
                for arguments in calls:
                    count += 1
                    try:
                        method(*arguments)
                    except (tensord.Error, TypeError):
                        pass
                    except (ValueError, BufferError):  # NumPy's and Python's own protocols.
                        assert name.startswith("__"), (name, arguments)
        for use in (memoryview, repr, len, np.asarray):
            try:
                use(blank)
            except TypeError:
                pass
        print(count > 50_000)
    """) == "True"  # fmt: skip


@pytest.mark.parametrize("name", DTYPES)
def test_every_export_is_zero_copy(scratch, name):
    tensor = scratch.create(None, (4, 6), name)[1:, ::2].t()
    array = tensor.numpy()
    assert tensor.dtype == name == array.dtype.name
    assert tensor.dtype == array.dtype
    assert tensor.dtype != "half" or name == "float16"
    exports = [array, np.asarray(tensor), tensor.torch(), torch.from_dlpack(tensor)]
    exports.append(torch.from_dlpack(tensor.__dlpack__()))  # The older, unversioned capsule.
    if not hasattr(ml_dtypes, name):
        exports += [np.from_dlpack(tensor), np.asarray(memoryview(tensor))]
    for export in exports:
        tensor.zero_()
        export[2, 1] = 1
        assert tensor.tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
        behind = tensord.handle(export)
        assert (behind.data_ptr(), behind.stride(), behind.dtype) == (
            tensor.data_ptr(),
            (2, 6),
            name,
        )
    assert not np.shares_memory(np.array(tensor), array)
    assert torch.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr() != tensor.data_ptr()


def test_the_buffer_protocol_keeps_its_promises(scratch):
    tensor = scratch.tensor([[1, 2], [3, 4]], "uint8")
    assert bytes(tensor) == b"\1\2\3\4"
    assert memoryview(tensor.t()).tobytes() == b"\1\3\2\4"
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha256(tensor.t())
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(tensor.bfloat16())
    view = memoryview(tensor)
    tensor.resize_(3)
    assert view.tolist() == [[1, 2], [3, 4]]


def test_without_the_optional_packages_errors_say_what_to_do(store):
    assert run_python("""
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np, tensord
        tensor = tensord.connect().create(None, 2, "bfloat16", fill=1.5)
        assert not {"torch", "grpc", "google.protobuf"} & set(sys.modules)
        sys.modules["torch"] = None
        for convert, advice in [(tensor.numpy, "no bfloat16"), (tensor.torch, "PyTorch"),
                                (lambda: np.asarray(tensor), "ml_dtypes")]:
            try:
                convert()
                sys.exit("no error")
            except tensord.Unsupported as error:
                assert advice in str(error)
        print(tensor, tensor.tolist(), tensor.float().add_([1, 2]).numpy())
    """) == "tensord.Tensor([1.5, 1.5], dtype=bfloat16) [1.5, 1.5] [2.5 3.5]"  # fmt: skip


def test_a_view_keeps_its_memory(store):
    tensor = store.create("x", 2**20, fill=3)
    views = [tensor.numpy()[5:7], tensor.torch()[5:7], np.from_dlpack(tensor[5:7])]
    store.delete("x")
    del tensor
    while views:
        store.create(None, 2**20, fill=9)
        assert views.pop().tolist() == [3, 3]
    assert store.status().used_bytes == 0


def test_memory_returns_without_the_collector(store):
    gc.disable()
    try:
        for _ in range(20):  # Twice the limit.
            tensor = store.create(None, 200 * 2**20, "uint8")
            with tensor.write():
                tensor.torch()[:1].add_(1).numpy()
    finally:
        gc.enable()
    del tensor
    eventually(lambda: store.status().used_bytes == 0)


def test_read_only_views_cannot_change_the_store(store):
    writable = store.create("x", 4096, fill=1)
    store.create("neighbour", 4, fill=1)
    tensor = store.open("x", readonly=True)
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[0] = 2
    with pytest.raises(tensord.PermissionDenied):
        tensor[0] = 2
    view, neighbour = tensor.torch(), store.open("neighbour", readonly=True).torch()
    view[-1] = 5
    torch.from_dlpack(tensor)[-2] = 6
    assert writable[-2:].tolist() == [1, 1]
    writable.fill_(2)
    store.open("neighbour").fill_(3)
    assert (view[0], view[-1], neighbour[0]) == (2, 5, 3)
    assert tensord.handle(view[:1]).readonly


@pytest.mark.parametrize(
    "source",
    [
        np.arange(6.0).reshape(2, 3).astype(">f8"),
        np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
        np.arange(12, dtype=np.float32).reshape(2, 6)[::-1, ::-2],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array([[(0, n + 3 * m) for n in range(3)] for m in range(2)], "u1,i4")["f1"],
        np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16),
        torch.arange(6.0, requires_grad=True).reshape(3, 2).t(),
        torch.tensor([[1j, 2, 3], [4, 5, 6j]]).conj(),
        torch.tensor([[1j, 2j, 3j], [4j, 5j, 6j]]).conj().imag,
        [[1, 2.5, 3], [4, 5, True]],
        memoryview(bytes(range(6))).cast("B", (2, 3)),
    ],
    ids=lambda source: type(source).__name__,
)
def test_sources_of_any_strides_and_byte_order(scratch, source):
    expected = source if isinstance(source, list) else source.tolist()
    assert scratch.put(None, source).tolist() == expected
    assert scratch.create(None, (2, 3), "complex128").add_(source).tolist() == expected


def test_lists_get_pytorchs_dtypes_without_losing_precision(scratch):
    for source in (1, [1.0], [True], [1j], [], [[1, 2.0]]):
        assert scratch.tensor(source).dtype == torch.tensor(source).dtype
    assert scratch.tensor(np.float16(1)).dtype == "float16"
    assert scratch.tensor([0.1], dtype=float).item() == 0.1
    assert scratch.create(None, 1, "double").add_([0.1]).item() == 0.1
    assert scratch.tensor([2**64 - 1, 1], "uint64").tolist() == [2**64 - 1, 1]
    assert scratch.create(None, 3, "half").index_add_(0, [2, 2], [1, 0.5]).tolist() == [0, 0, 1.5]


def test_an_operand_that_overlaps_through_another_mapping_is_copied_first(store):
    tensor = store.put("x", np.arange(100_000))
    tensor.copy_(store.open("x", readonly=True).numpy()[::-1])
    assert tensor.tolist() == list(range(100_000))[::-1]


def test_python_operators(scratch):
    tensor = same = scratch.tensor([1.0, 2.0, 4.0])
    tensor *= 2
    tensor **= 2
    tensor //= 3
    tensor[1:] -= 1
    assert (tensor is same, tensor.tolist(), tensor.version) == (True, [1, 4, 20], 4)
    assert (10 - abs(-tensor) / 2).tolist() == [9.5, 8, 0]
    assert tensor.mul(2).tolist() == [2, 8, 40]
    assert [float(x) for x in tensor] == [1, 4, 20]
    assert (tensor > 2).tolist() == [False, True, True]
    assert (len(tensor), f"{tensor[2]:.1f}", "ab"[tensor.long()[0]]) == (3, "20.0", "b")
    assert tensor in {tensor}
    assert tensor.float() is tensor.to("cpu").contiguous() is tensor
    assert copy.copy(tensor).shares_storage(tensor)
    assert not copy.deepcopy(tensor).shares_storage(tensor)


def test_repr(store):
    store.put("w", [[1.5, 2], [3, 4]])
    assert repr(store.open("w", readonly=True)) == (
        "tensord.Tensor([[1.5, 2. ],\n"
        "                [3. , 4. ]], dtype=float32, name='w', readonly=True)"
    )
    long = store.tensor(torch.arange(2000) % 100, "bfloat16")
    assert (
        repr(long)
        == "tensord.Tensor([ 0.,  1.,  2., ..., 97., 98., 99.], shape=(2000,), dtype=bfloat16)"
    )


def test_everything_public_has_a_docstring():
    for owner in (tensord, tensord.Tensor, tensord.Store, tensord.StagedBundle):
        for name in getattr(owner, "__all__", dir(owner)):
            text = getattr(owner, name).__doc__ or ""
            assert name.startswith("_") or not text.strip().splitlines()[-1].startswith(
                name + "("
            ), name


def test_the_stubs_have_the_names_of_the_bindings():
    """mypy's stubtest does not take nanobind's functions for functions."""

    def compare(stub, runtime):
        declared = {getattr(node, "name", None): node for node in stub.body}
        fields = (node for node in stub.body if isinstance(node, ast.AnnAssign) and not node.value)
        declared |= {node.target.id: node for node in fields}
        for name in declared.keys() - {None, "__buffer__"}:  # That is a method from Python 3.12 on.
            assert hasattr(runtime, name), (runtime, name)
            if isinstance(declared[name], ast.ClassDef):
                compare(declared[name], getattr(runtime, name))
        assert {name for name in vars(runtime) if not name.startswith("_")} <= declared.keys()

    stubs = Path(tensord.__file__).with_name("_native.pyi").read_text()
    compare(ast.parse(stubs), tensord._native)


@pytest.mark.parametrize("position", range(3))
def test_imports_work_in_any_order(store, position):
    modules = ["grpc", "google.protobuf.descriptor_pb2", "h5py", "torch"][:: 1 if position else -1]
    modules.insert(2 * position, "tensord")
    assert run_python(f"""
        import {", ".join(modules)}
        channel = grpc.insecure_channel("unix:" + tensord.connect().socket)
        channel.unary_unary("/tensord.v1.TensorService/Ping")(b"")
        print(tensord.connect().create("x", (), fill=2).torch().item())
    """) == "2.0"  # fmt: skip

"""The Python package on a GPU, real or simulated, with no other library."""

import ctypes
import gc
import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
import tensord

spawn = multiprocessing.get_context("spawn")


class Foreign:
    """Another library's array on the GPU."""

    def __init__(self, tensor, **changes):
        self.owner = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changes


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def count(tensor):
    for _ in range(100):
        tensor.add_(1)


def test_workers_share_an_unnamed_tensor(store, sharing):
    tensor = store.create(None, 3, "int32", device="cuda", fill=1, cuda_sharing=sharing)
    workers = [spawn.Process(target=count, args=(tensor[1:],)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (tensor.tolist(), tensor.version) == ([1, 201, 201], 200)


def test_many_tensors_go_each_to_its_sources_device(store):
    there = store.tensor([1, 2], device="cuda")
    store.put_many({"a": there, "b": [3], "c": [4], "d": there[1:]})
    store.put_many({"e": [5], "f": there}, device="cuda")
    opened = store.open_many([*"abcdef"]).values()
    assert [tensor.tolist() for tensor in opened] == [[1, 2], [3], [4], [2], [5], [1, 2]]
    assert [tensor.is_cuda for tensor in opened] == [True, False, False, True, True, True]


def test_devices_follow_the_source_unless_given(store):
    there = store.put("x", np.arange(4.0), device="cuda")
    assert (there.device, there.is_cuda, there.dtype) == ("cuda:0", True, "float64")
    assert there.cuda() is there.to("cuda:0") is there
    assert store.as_tensor(there).shares_storage(there)
    for derived in (store.put("y", there), store.tensor(there), there * 2, there.half()):
        assert derived.device == "cuda:0"
    here = there.to("cpu", "int8")
    assert (here.device, here.dtype, here.numpy().tolist()) == ("cpu", "int8", [0, 1, 2, 3])
    assert here.to(there).device == store.as_tensor([1], device="cuda").device == "cuda:0"
    (gpu, *_) = store.status().gpus
    assert (store.list("x")[0].device, store.list("x")[0].lost) == (gpu.uuid, False)
    assert 0 < gpu.used_bytes <= gpu.limit_bytes


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float64", "complex128"])
def test_values_can_be_read_and_assigned(store, dtype):
    tensor = store.create(None, (2, 3), dtype, device="cuda")
    tensor[0] = [1, 0, 1]
    tensor[1, 1] = 1
    assert tensor.t().tolist() == [[1, 0], [0, 1], [1, 0]]
    assert (tensor == 1).sum() == 3
    assert tensor[0, 2].item() == 1
    assert repr(tensor) == repr(tensor.cpu())[:-1] + ", device='cuda:0')"


def test_numpy_says_to_copy_first(store):
    tensor = store.create(None, 2000, device="cuda")
    for convert in (tensord.Tensor.numpy, np.asarray, memoryview):
        with pytest.raises((tensord.InvalidArgument, BufferError), match=r"call \.cpu\(\) first"):
            convert(tensor)
    assert repr(tensor) == "tensord.Tensor(..., shape=(2000,), dtype=float32, device='cuda:0')"
    assert not hasattr(tensor.cpu(), "__cuda_array_interface__")


def test_dlpack_describes_the_devices_memory(store):
    store.create("x", (4, 6), device="cuda")
    view = store.open("x", readonly=True)[1:, ::2]
    assert view.__dlpack_device__() == (2, 0)
    capsule = view.__dlpack__(stream=1)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    described = DLTensor.from_address(
        pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )
    assert (described.data, described.byte_offset) == (view.data_ptr(), 0)
    assert (described.device[:], described.shape[:2], described.strides[:2]) == (
        [2, 0],
        [3, 3],
        [6, 2],
    )
    store.delete("x")
    del view
    assert store.status().gpus[0].used_bytes > 0  # The capsule keeps it.
    assert np.from_dlpack(store.tensor([1, 2], device="cuda"), device="cpu").tolist() == [1, 2]


def test_a_torn_tensor_is_lent_by_no_protocol(store):
    tensor = store.create(None, 2, device="cuda")
    address = tensor.__cuda_array_interface__["data"][0]
    with pytest.raises(KeyboardInterrupt), tensor.write():
        raise KeyboardInterrupt
    for lend in (lambda: tensor.__cuda_array_interface__, tensor.__dlpack__):
        with pytest.raises(tensord.Torn):
            lend()
    with tensor.read(allow_torn=True):
        assert tensor.__cuda_array_interface__["data"][0] == address


def test_the_array_interface_works_both_ways(store):
    tensor = store.put("x", np.arange(6, dtype=np.int32).reshape(2, 3), device="cuda")
    assert tensor[1].__cuda_array_interface__ == {
        "version": 3,
        "typestr": "<i4",
        "shape": (3,),
        "strides": None,
        "data": (tensor.data_ptr() + 12, False),
        "stream": None,
    }
    foreign = Foreign(tensor.t())
    assert tensord.handle(foreign).shares_storage(tensor)
    assert store.put("y", foreign).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert tensor.add_(Foreign(tensor[0])).tolist() == [[0, 2, 4], [3, 5, 7]]
    store.publish("m", {"a": foreign})
    assert store.bundle("m")["a"].device == "cuda:0"
    with pytest.raises(tensord.InvalidArgument, match="not in a GPU's memory"):
        store.put("z", Foreign(tensor, data=(4096, False)))
    with pytest.raises(tensord.Unsupported, match="bfloat16"):
        Foreign(tensor.bfloat16())
    owner = weakref.ref(foreign.owner)
    del foreign
    gc.collect()
    assert owner() is None


def test_bundles(store, sharing, tmp_path):
    store.publish("m", {"a": np.ones(3, np.float32)}, device="cuda", cuda_sharing=sharing)
    with store.stage("n", {"a": (3, "int8")}, device="cuda", cuda_sharing=sharing) as staged:
        staged["a"].copy_(store.bundle("m")["a"]).mul_(2)
    store.save("n", tmp_path / "n.safetensors")
    store.load("o", tmp_path / "n.safetensors", device="cuda", cuda_sharing=sharing)
    bundle = pickle.loads(pickle.dumps(store.bundle("o").reference()))
    with bundle.read():
        assert (bundle["a"].device, bundle["a"].tolist()) == ("cuda:0", [2, 2, 2])
    assert store.get_or_publish("p", lambda: {"a": [1]}, device="cuda")["a"].is_cuda
    with pytest.raises(tensord.InvalidArgument, match="a bundle is on one device"):
        store.publish("m", {"a": bundle["a"], "b": np.ones(1)})


def test_locks_and_streams(store):
    tensor = store.create(None, 1, device="cuda")
    with tensord.stream(0), tensor.write(), tensor.write():
        tensor.add_(1)
    with pytest.raises(KeyError), tensord.lock(write=[tensor]):
        raise KeyError
    assert (tensor.item(), tensor.version, tensor.torn) == (1, 2, False)
    with pytest.raises(TypeError, match="CUDA stream"), tensord.stream("default"):
        pass
    with pytest.raises(tensord.InvalidArgument, match="use vmm or ipc"):
        store.create(None, 1, device="cuda", cuda_sharing="fast")


def test_a_dtype_without_arithmetic_is_moved_as_bytes(store, tmp_path):
    data = np.arange(60, dtype=np.uint8).reshape(3, 20)
    store.put("x", store.put(None, data).view("float4_e2m1fn_x2"), device="cuda")
    store.save("x", tmp_path / "x")
    store.load("m", tmp_path / "x", device="cuda")
    x = store.open("m:x").T.contiguous()
    x.index_copy_(0, [0], x[5:6])[1].zero_()
    floats = store.create(None, x.shape, device="cuda")
    for op, operand in [(x.add_, x), (floats.mul_, x), (x.copy_, floats.cpu()), (floats.copy_, x)]:
        with pytest.raises(tensord.Unsupported, match="only stored"):
            op(operand)
    data[:, 0], data[:, 1] = data[:, 5], 0
    assert (x.dtype, x.is_cuda, x.version, x.torn) == ("float4_e2m1fn_x2", True, 2, False)
    assert x.cpu().view("uint8").tolist() == data.T.tolist()


def test_a_misaligned_array_is_refused(store):
    tensor = store.create(None, 4, device="cuda")
    with pytest.raises(tensord.Unsupported, match="misaligned"):
        tensor[:2].add_(Foreign(tensor[2:], data=(tensor.data_ptr() + 6, False)))


def test_an_operand_may_be_a_read_only_view_of_the_target(store):
    tensor = store.put("x", np.arange(4), device="cuda")
    tensor[1:].add_(Foreign(store.open("x", readonly=True)[:-1]))
    assert tensor.tolist() == [0, 1, 3, 5]


def test_a_state_on_a_gpu_has_its_arrays_as_private_copies(store):
    table = np.arange(6.0).reshape(2, 3)
    state = {"table": table, "turned": table.T, "words": np.array(["a", "bc"]), "blob": b"xy"}
    store.publish("m", state | {"none": np.ones((0, 2)), "step": np.int8(3)}, device="cuda")
    again = store.bundle("m").state()
    for key, value in state.items():
        np.testing.assert_array_equal(again[key], value, strict=True)
    assert (again["none"].shape, repr(again["step"])) == ((0, 2), repr(np.int8(3)))
    again["table"][0, 1] = 9
    assert (again["turned"][1, 0], store.open("m:table")[0, 1].item()) == (9, 1)


@pytest.mark.parametrize("array", [np.ones(2), np.array(["a"])])
def test_a_bundle_on_a_gpu_has_no_numpy_views(store, array):
    store.publish("m", {"a": array}, device="cuda")
    with pytest.raises(tensord.InvalidArgument, match=r"'a' is a NumPy array.*call state\(\) for"):
        store.bundle("m").state(copy=False)
    with pytest.raises(tensord.InvalidArgument, match=r"'m' is on cuda:0, which NumPy cannot see"):
        store.bundle("m").numpy()


def test_a_state_goes_to_the_gpu_of_its_tensors(store):
    others = {"blob": b"xy", "numbers": [1.5, 2.5], "step": np.int8(3), "words": np.array(["a"])}
    store.publish("m", {"a": store.create(None, 2, device="cuda"), **others})
    store.publish("inner", {"a": np.ones(2), **others}, device="cuda")
    store.publish("n", {"nested": store.bundle("inner")})
    assert {member.device for name in "mn" for member in store.bundle(name).values()} == {"cuda:0"}
    assert store.bundle("n").state()["nested"]["numbers"] == [1.5, 2.5]

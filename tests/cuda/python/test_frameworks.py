"""PyTorch and CuPy over a GPU's shared memory. They need a real GPU.

The tests that take a `device` also run on the CPU, which checks the tests themselves.
"""

import multiprocessing

import pytest
import tensord

torch = pytest.importorskip("torch")
spawn = multiprocessing.get_context("spawn")


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("real_gpu")
    return request.param


def tied_model(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, device=device) for _ in range(2)))
    model[1].weight = model[0].weight
    return model


def double(tensor):
    with tensord.handle(tensor).write(), torch.no_grad():
        tensor.mul_(2)


def read(store, name, results):
    results.put(store.open(name).tolist())


def elsewhere(store, name):
    results = spawn.SimpleQueue()
    process = spawn.Process(target=read, args=(store, name, results))
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32", "complex64"])
def test_torch_views_are_the_same_memory(store, device, dtype):
    ours = store.create(None, (3, 4), dtype, device=device)[1:, ::2]
    for theirs in (ours.torch(), torch.from_dlpack(ours)):
        assert (theirs.data_ptr(), str(theirs.device)) == (ours.data_ptr(), device)
        assert theirs.stride() == ours.stride()
        assert tensord.handle(theirs).shares_storage(ours)
    with ours.write():
        ours.torch().fill_(1)
    assert ours.tolist() == [[1, 1], [1, 1]]


def test_torch_tensors_are_operands(store, device):
    theirs = torch.arange(6.0, device=device).reshape(2, 3).t()
    ours = store.put("x", theirs).add_(theirs).mul_(torch.tensor(2.0))
    assert ours.device == device
    assert torch.equal(ours.torch(), theirs * 4)


def test_share_memory_moves_a_module_in_place(store, device):
    model = tied_model(device)
    batch = torch.ones(1, 4, device=device)
    before = model(batch).detach()
    tensord.share_memory_(model, "model", store)
    assert torch.equal(model(batch), before)
    assert model[0].weight is model[1].weight
    assert model[0].bias.data_ptr() == store.open("model:0.bias").data_ptr()
    served = tied_model("meta")
    store.bundle("model").load_into(served)
    assert torch.equal(served(batch), before)


def test_torch_tensors_cross_processes_by_reference(store, device):
    parameter = tensord.share_memory_(torch.nn.Parameter(torch.ones(2, device=device)), store=store)
    for argument in (parameter, parameter.detach()[1:]):
        process = spawn.Process(target=double, args=(argument,))
        process.start()
        process.join()
        assert process.exitcode == 0
    assert parameter.tolist() == [2, 4]


def test_checkpoints(store, device, tmp_path):
    model = tied_model("cpu")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    store.load("model", tmp_path / "model.pt", device=device)
    store.save("model", tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt")
    assert str(again["1.bias"].device) == device
    assert torch.equal(again["1.bias"].cpu(), model[1].bias)
    assert again["0.weight"].data_ptr() == again["1.weight"].data_ptr()


@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("named", [False, True])
def test_torch_on_a_side_stream(store, sharing, named):
    ours = store.create("x", 2, device="cuda", cuda_sharing=sharing)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), tensord.stream(side) if named else tensord.lock():
        with ours.write():
            torch.cuda._sleep(200_000_000)
            ours.torch().fill_(3)
            ours.add_(1)
            torch.cuda._sleep(200_000_000)
            ours.torch().mul_(2)
        assert side.query()
    assert elsewhere(store, "x") == [8, 8]


@pytest.mark.usefixtures("real_gpu")
def test_cupy_on_a_side_stream(store, sharing):
    cupy = pytest.importorskip("cupy")
    ours = store.create("x", 4, device="cuda", cuda_sharing=sharing)[::2]
    for theirs in (cupy.asarray(ours), cupy.from_dlpack(ours)):
        assert theirs.data.ptr == ours.data_ptr()
        with cupy.cuda.Stream(non_blocking=True) as side, tensord.stream(side), ours.write():
            theirs += 1
            ours.add_(cupy.ones(2, "float32"))
    assert tensord.handle(theirs).shares_storage(ours)
    assert elsewhere(store, "x") == [4, 0, 4, 0]

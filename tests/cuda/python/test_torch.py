"""PyTorch over a GPU's shared memory. It needs a real GPU.

The tests that take a `device` also run on the CPU, which checks the tests themselves.
"""

import multiprocessing

import libraries
import pytest
import tensord

torch = pytest.importorskip("torch")
spawn = multiprocessing.get_context("spawn")


def tied_model(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, device=device) for _ in range(2)))
    model[1].weight = model[0].weight
    return model


def double(tensor):
    with tensord.handle(tensor).write(), torch.no_grad():
        tensor.mul_(2)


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


def test_a_state_is_private_copies_with_their_ties(store, device):
    weight = torch.arange(6.0, device=device).reshape(2, 3)
    sparse = weight.to_sparse()
    store.publish("m", {"weight": weight, "turned": weight.t(), "sparse": sparse, "blob": b"x"})
    state = store.bundle("m").state()
    store.open("m:weight").zero_()
    assert (str(state["weight"].device), state["blob"]) == (device, b"x")
    assert torch.equal(state["turned"], weight.t())
    assert torch.equal(state["sparse"].to_dense(), weight)
    assert state["turned"].data_ptr() == state["weight"].data_ptr()
    assert not store.bundle("m").state(copy=False)["turned"].any()


def test_a_modules_own_loading_cannot_write_to_a_read_only_bundle(store, device):
    def halve(module, _):
        module[0].bias.detach().mul_(0.5)

    model, served = tied_model(device), tied_model("meta")
    store.publish("model", model)
    served.register_load_state_dict_post_hook(halve)
    if device == "cpu":
        store.bundle("model").load_into(served)
        assert torch.equal(served[0].bias, model[0].bias / 2)
    else:
        with pytest.raises(tensord.InvalidArgument, match=r"own loading.*: 0\.bias"):
            store.bundle("model").load_into(served)
        assert served[0].bias.is_meta
    assert store.open("model:0.bias").tolist() == model[0].bias.tolist()


OUR_CALLS_OF_TORCH = {
    "state": lambda bundle, _: bundle.state(),
    "function": lambda bundle, _: torch.neg(bundle["a"]),
    "conjugate": lambda bundle, theirs: bundle["a"].copy_(theirs.conj()),
}


@pytest.mark.usefixtures("torch_on_gpu")
@pytest.mark.parametrize("call", OUR_CALLS_OF_TORCH)
def test_our_own_calls_of_torch_finish_though_another_stream_is_named(store, call):
    theirs = torch.ones(2, dtype=torch.complex64, device="cuda")
    store.publish("m", {"a": theirs})
    bundle = store.bundle("m", readonly=False)
    current, named = torch.cuda.Stream(), torch.cuda.Stream()
    with libraries.Driver() as driver, torch.cuda.stream(current), tensord.stream(named):
        OUR_CALLS_OF_TORCH[call](bundle, theirs)  # Loading kernels and allocating may wait.
        with driver.holding(current) as let_go_soon:
            let_go_soon()
            OUR_CALLS_OF_TORCH[call](bundle, theirs)
            assert driver.is_idle(current)


@pytest.mark.usefixtures("torch_on_gpu")
def test_a_graph_over_shared_weights_sees_each_write(store, sharing):
    weights = store.create("w", 2, device="cuda", fill=1, cuda_sharing=sharing)
    view, graph = store.open("w", readonly=True).torch(), torch.cuda.CUDAGraph()
    doubled = view * 2
    with torch.cuda.graph(graph):
        torch.mul(view, 2, out=doubled)
    for expected in (4, 6):
        weights.add_(1)
        with weights.read():
            graph.replay()
        assert doubled.tolist() == [expected] * 2


@pytest.mark.usefixtures("torch_on_gpu", "two_gpus")
def test_torch_copies_between_gpus(store, sharing):
    # Unless it can copy plain bytes, PyTorch runs a kernel on the source's GPU.
    ours = store.create(None, (3, 2), device="cuda:0", cuda_sharing=sharing)
    theirs = torch.arange(6.0, device="cuda:1").reshape(2, 3)
    for source in (theirs.reshape(3, 2), theirs.t(), theirs.t().half() + 1):
        with ours.write():
            ours.torch().copy_(source)
        assert ours.tolist() == source.tolist()
    with ours.read():
        assert theirs.t().copy_(ours.torch()).tolist() == ours.tolist()
    assert ours.copy_(theirs.t() * 2).tolist() == (theirs.t() * 2).tolist()

"""Tensors in PyTorch's functions, and ops between its forward and backward passes."""

import ctypes
import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import tensord
import torch
from support import eventually, run_python, tear
from torch.autograd import forward_ad

CHANGED = "modified by an inplace operation"


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul"])
@pytest.mark.parametrize("order", [1, -1])
def test_gradients_flow_past_a_tensor(scratch, name, order):
    tensor = scratch.tensor([2.0, 3.0])
    gradients = []
    for other in (tensor, tensor.torch().clone()):
        parameter = torch.nn.Parameter(torch.tensor([1.5, 0.5]))
        getattr(operator, name)(*[parameter, other][::order]).sum().backward()
        gradients.append(parameter.grad.tolist())
    assert gradients[0] == gradients[1]


def test_so_do_tangents_and_the_gradients_of_torch_func(scratch):
    tensor, ones = scratch.tensor([2.0, 3.0]), torch.ones(2)
    assert torch.func.grad(lambda x: (tensor * x).sum())(ones).tolist() == [2, 3]
    with forward_ad.dual_level():
        product = tensor * forward_ad.make_dual(ones, ones)
        assert forward_ad.unpack_dual(product).tangent.tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_may_use_a_tensor(scratch):
    tensor, parameter = scratch.tensor([2.0]), torch.nn.Parameter(torch.ones(1))
    compiled = torch.compile(lambda x: x * tensor + x * tensor.torch(), backend="eager")
    compiled(parameter).backward()
    assert parameter.grad.item() == 4
    loss = compiled(parameter)
    tensor.add_(1)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_arithmetic_that_needs_no_gradient_stays_in_the_store(scratch):
    tensor, parameter = scratch.tensor([2.0]), torch.nn.Parameter(torch.ones(1))
    assert isinstance(tensor * parameter.detach(), tensord.Tensor)
    with torch.no_grad():
        assert isinstance(tensor * parameter, tensord.Tensor)


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        torch.zeros_like,
        lambda x: torch.cat([x, x]),
        lambda x: torch.stack(tensors=(x, x), dim=1),
        lambda x: torch.where(condition=torch.tensor([True, False]), input=x, other=x[0]),
        lambda x: torch.eye(3)[x],
        lambda x: torch.eye(3)[x, x],
        lambda x: torch.eye(3)[x[0] : x[1]],
        lambda x: torch.zeros(3).index_fill_(0, x, 1),
        lambda x: torch.nn.functional.embedding(x, torch.eye(3)),
        lambda x: torch.utils.data.default_collate([{"x": x}, {"x": x}])["x"],
    ],
)
def test_pytorchs_functions_take_a_tensor_as_its_torch(store, use):
    store.put("x", [0, 2])
    for readonly in (False, True):
        torch.testing.assert_close(use(store.open("x", readonly)), use(torch.tensor([0, 2])))


def test_a_tensor_has_no_sequence_length_by_which_pytorch_would_unpack_an_index(scratch):
    with pytest.raises(TypeError):
        ctypes.pythonapi.PySequence_Size(ctypes.py_object(scratch.tensor([0, 1])))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: torch.add(torch.ones(2), 1, out=x),
        lambda x: torch.nn.init.constant_(x, 2),
        lambda x: torch.clamp_(x, 2, 2),
        lambda x: torch.nn.functional.threshold(x, 5, 2, inplace=True),
    ],
)
def test_a_function_that_writes_takes_the_write_lock(store, write):
    tensor = store.create("x", 2)
    with pytest.raises(tensord.PermissionDenied):
        write(store.open("x", readonly=True))
    write(tensor)
    assert (tensor.tolist(), tensor.version) == ([2, 2], 1)


def test_a_function_refuses_a_torn_tensor(store):
    tensor = store.create("x", 2)
    tear(tensor)
    with pytest.raises(tensord.Torn):
        torch.ones(2) * tensor


@pytest.mark.parametrize("first", ["import torch, tensord", "import tensord"])
def test_a_data_loader_collates_tensors_whichever_is_imported_first(store, first):
    assert run_python(f"""
        {first}
        rows = tensord.connect().put("rows", [[1, 2], [3, 4], [5, 6]])
        import torch
        for workers in (0, 1):
            loader = torch.utils.data.DataLoader(rows, batch_size=2, num_workers=workers)
            print([batch.tolist() for batch in loader])
    """).splitlines() == ["[[[1, 2], [3, 4]], [[5, 6]]]"] * 2  # fmt: skip


def shared(store):
    return tensord.share_memory_(torch.nn.Parameter(torch.ones(2)), "w"), "w"


def received(store):
    return pickle.loads(ForkingPickler.dumps(shared(store)[0])), "w"


def loaded(store):
    store.publish("model", torch.nn.Linear(2, 1))
    model = torch.nn.Linear(2, 1, device="meta")
    store.bundle("model").load_into(model)
    return model.weight, "model:weight"


def reloaded(store):
    model = torch.nn.Linear(2, 1)
    store.publish("model", model)
    store.bundle("model", readonly=False).load_into(model)
    return model.weight, "model:weight"


def of_a_bundle(store):
    store.publish("b", {"w": [1.0, 2.0]})
    return store.bundle("b", readonly=False).torch()["w"].requires_grad_(), "b:w"


def viewed(store):
    return torch.nn.Parameter(store.create("w", 3, fill=1).torch()[1:]), "w"


def viewed_read_only(store):
    store.create("w", 2, fill=1)
    return store.open("w", readonly=True).torch().requires_grad_(), "w"


@pytest.mark.parametrize(
    "make", [shared, received, loaded, reloaded, of_a_bundle, viewed, viewed_read_only]
)
@pytest.mark.parametrize("change", [lambda t: t.add_(1), lambda t: t.__setitem__(..., 3)])
def test_an_op_between_the_passes_makes_autograd_raise(store, make, change):
    weight, name = make(store)
    loss = (weight * weight).sum()
    tensor = store.open(name)

    tensor.clone().add_(tensor).torch()
    tensor.torch()
    with pytest.raises(tensord.InvalidArgument):
        tensor.add_(1j)
    loss.backward(retain_graph=True)
    assert torch.equal(weight.grad, 2 * weight)

    with torch.inference_mode():
        change(tensor)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()
    (weight * weight).sum().backward()


@pytest.mark.parametrize("change", [lambda t: t.zero_(), lambda t: t.torch().zero_()])
def test_a_saved_operand_is_watched_too(scratch, change):
    tensor = scratch.tensor([2.0])
    loss = (torch.ones(1, requires_grad=True) * tensor).sum()
    change(tensor)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_watching_keeps_no_memory(store):
    weight = tensord.share_memory_(torch.nn.Parameter(torch.ones(2**20)))
    tensord.handle(weight).add_(1).torch()
    del weight
    eventually(lambda: store.status().used_bytes == 0)

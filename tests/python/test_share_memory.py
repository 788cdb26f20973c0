"""share_memory_, handle and as_tensor."""

import copy
import functools
import io
import itertools

import numpy as np
import pytest
import tensord
import torch
from support import interrupt_at, run_python


def tied_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.register_buffer("row", model[0].weight.detach()[1], persistent=False)
    model.register_buffer("nothing", torch.empty(0))
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).reshape(3, 4)).pow(3).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", [None, "model"])
def test_a_module_keeps_its_parameters_ties_and_optimizer(store, name):
    model, private = tied_model(), tied_model()
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.1) for each in (model, private)]
    parameters = list(model.parameters())
    for step in range(2):
        train(model, optimizers[0])
        train(private, optimizers[1])
        if step == 0:
            assert tensord.share_memory_(model, name) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in private.parameters()]
    torch.testing.assert_close(model.state_dict(), private.state_dict(), rtol=0, atol=0)
    assert tensord.handle(model.row).shares_storage(tensord.handle(model[2].weight))
    assert tensord.handle(model[0].weight).tolist() == private[0].weight.tolist()

    addresses, used = [p.data_ptr() for p in parameters], store.status().used_bytes
    tensord.share_memory_(model.share_memory(), name)
    assert [p.data_ptr() for p in parameters] == addresses
    assert all(p.is_shared() for p in parameters)
    assert store.status().used_bytes == used


@pytest.mark.parametrize("name", [None, "model"])
def test_an_attribute_that_is_a_view_of_a_weight_stays_one(store, name):
    model = torch.nn.Linear(2, 3)
    model.transposed, model.unrelated = model.weight.data.t(), torch.ones(1)
    tensord.share_memory_(model, name).weight.data.add_(1)
    assert torch.equal(model.transposed, model.weight.t())
    assert not model.unrelated.is_shared()


def test_an_unrelated_process_opens_what_has_a_name(store):
    model = tensord.share_memory_(tied_model(), "model")
    column = tensord.share_memory_(torch.arange(6).reshape(2, 3)[:, 1], name="column")
    nested = tensord.share_memory_({"step": 3, "state": [torch.zeros(1)]}, "nested", store)
    assert run_python("""
        import tensord
        store = tensord.connect()
        store.open("model:2.weight").fill_(7)
        store.open("nested:state.0").add_(1)
        print(store.open("column").mul_(10).stride(), store.open("model:row").tolist())
    """) == "(3,) [7.0, 7.0, 7.0, 7.0]"  # fmt: skip
    assert (model[0].weight[0, 0], column.tolist(), nested["state"][0]) == (7, [10, 40], 1)
    assert [(entry.name, entry.kind) for entry in store.list("m")] == [("model", "bundle")]


def test_the_whole_storage_is_copied_and_other_aliases_stay_private(store):
    base = torch.arange(1_000_000.0)
    view, array = base[10:20], base.numpy()
    tensord.share_memory_(view).add_(1)
    del base
    torch.ones(1_000_000)  # It would take the old storage's place, had that been freed.
    assert (view[0], array[10], view.storage_offset()) == (11, 10, 10)
    assert view.untyped_storage().nbytes() == 4_000_000
    assert tensord.handle(array) is None


def test_unusual_tensors_keep_their_meaning(store):
    with torch.inference_mode():
        inferred = torch.ones(2)
    tensors = [torch.tensor([1j]).conj(), torch.tensor([2j]).conj().imag, inferred, torch.tensor(3)]
    tensors += [torch.ones(1).expand(3), torch.empty(2, 0), torch.ones(2).view(torch.uint8)]
    before = [tensor.tolist() for tensor in tensors]
    tensord.share_memory_(tensors)
    assert [tensor.tolist() for tensor in tensors] == before
    assert all(tensor.is_shared() for tensor in tensors if tensor.numel())


@pytest.mark.parametrize(
    ("second", "name", "error"),
    [
        (torch.empty(2, device="meta"), None, tensord.InvalidArgument),
        (torch.eye(2).to_sparse(), None, tensord.Unsupported),
        (np.zeros(2), None, tensord.InvalidArgument),
        (torch.empty(2**32, dtype=torch.uint8), None, tensord.OutOfMemory),
        (torch.zeros(2), "taken", tensord.AlreadyExists),
        (torch.zeros(2), "a:b", tensord.InvalidArgument),
    ],
)
def test_a_failure_moves_nothing(store, second, name, error):
    tensord.share_memory_([torch.ones(1)], "taken")
    first = torch.zeros(2)
    with pytest.raises(error):
        tensord.share_memory_([first, second], name)
    assert not first.is_shared()
    assert store.open("taken:0").tolist() == [1]


def test_pytorchs_own_sharing_still_works(store):
    store.create(None, 1).torch()
    theirs = torch.zeros(2)
    assert not theirs.is_shared()
    assert theirs.share_memory_().is_shared()
    assert tensord.handle(theirs) is None


def test_deepcopy_and_save_copy_only_that_storage_and_keep_ties(store):
    model = tensord.share_memory_(tied_model(), "model")
    store.create("neighbour", 50_000)
    assert tensord.handle(copy.deepcopy(model)[0].weight) is None
    file = io.BytesIO()
    torch.save({key: store.open(f"model:{key}").torch() for key in ("0.weight", "row")}, file)
    assert file.tell() < 4096
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded["row"].zero_()
    assert not loaded["0.weight"][1].any()
    assert model.row.all()


def test_growing_is_an_error_not_a_crash(store):
    with pytest.raises(RuntimeError, match="not resizable"):
        store.create(None, 4).torch().resize_(10**6)


def test_as_tensor_copies_only_what_it_must(store):
    tensor = store.put("x", [[1.0, 2], [3, 4]])
    for ours in (
        tensor,
        tensor.torch().t(),
        tensor.numpy()[1:],
        torch.from_numpy(tensor.numpy()[1]),
    ):
        assert store.as_tensor(ours, torch.float32, "cpu").shares_storage(tensor)
        assert store.as_tensor(ours).tolist() == store.tensor(ours).tolist() == ours.tolist()
        assert not store.tensor(ours).shares_storage(tensor)
        assert store.as_tensor(ours, "int8").dtype == "int8"
    assert store.as_tensor(tensor.numpy()[::-1]).tolist() == [[3, 4], [1, 2]]
    with tensord.temporary() as other:
        assert not other.as_tensor(tensor).shares_storage(tensor)
        assert not tensord.handle(
            tensord.share_memory_(tensor.torch(), store=other)
        ).shares_storage(tensor)


def test_ctrl_c_at_any_point_moves_all_or_nothing(store):
    outcomes = set()
    for step in itertools.count():
        tied = list(torch.arange(2.0).split(1))
        if not interrupt_at(step, functools.partial(tensord.share_memory_, tied, store=store)):
            break
        outcomes.add(sum(tensor.is_shared() for tensor in tied))
        assert torch.cat(tied).tolist() == [0, 1]
    assert outcomes == {0, 2}

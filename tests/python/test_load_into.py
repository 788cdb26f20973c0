"""load_into's rules, case by case: ties, strides, dtypes, keys, extra state and failures."""

import copy
import functools
import itertools
from collections import OrderedDict

import numpy as np
import pytest
import tensord
import torch
from support import interrupt_at
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def linear(*weight):
    module = nn.Linear(len(weight), 1, bias=False)
    module.weight.data = torch.tensor([weight], dtype=torch.float32)
    return module


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tie_is_undone_only_where_the_values_differ(store, device):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False, device=device) for _ in range(5)))
    for layer in model:
        layer.weight = shared = model[0].weight
    store.publish("m", {f"{i}.weight": [[x]] for i, x in {0: 1.0, 1: 2.0, 2: 1.0, 3: 2.0}.items()})
    assert store.bundle("m").load_into(model) == ([], [])
    assert [layer.weight.item() for layer in model] == [1, 2, 1, 2, 1]
    assert model[0].weight is model[2].weight is model[4].weight is shared
    assert model[1].weight is model[3].weight
    assert (type(model[1].weight), model[1].weight.requires_grad) == (nn.Parameter, True)
    assert tensord.handle(model[1].weight) is not None


def test_one_layer_cannot_take_two_values(store):
    layer = linear(5)
    store.publish("m", {"0.weight": [[1.0]], "1.weight": [[2.0]]})
    with pytest.raises(tensord.InvalidArgument, match=r"different values: 0\.weight and 1\.weight"):
        store.bundle("m").load_into(nn.Sequential(layer, layer))
    assert layer.weight.item() == 5


def test_what_only_the_bundle_ties_is_not_copied_but_trains_apart(store):
    weight = torch.ones(1, 1)
    store.publish("m", {"0.weight": weight, "1.weight": weight})
    model = nn.Sequential(linear(0), linear(0))
    with pytest.raises(tensord.InvalidArgument, match=r"writable bundle.*: 1\.weight"):
        store.bundle("m", readonly=False).load_into(model)
    store.bundle("m").load_into(model)
    assert tensord.handle(model[0].weight).shares_storage(tensord.handle(model[1].weight))
    model[0].weight.data += 1
    assert [layer.weight.item() for layer in model] == [2, 1]


def test_dense_strides_survive(store):
    source = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1))
    source.to(memory_format=torch.channels_last)
    store.publish("m", source)
    model = copy.deepcopy(source).to("meta", memory_format=torch.contiguous_format)
    store.bundle("m").load_into(model)
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in source.parameters()]
    assert all(tensord.handle(parameter) is not None for parameter in model.parameters())


def test_a_non_persistent_buffer_keeps_its_values(store):
    def cached(*cache):
        module = linear(1)
        module.register_buffer("cache", torch.tensor(cache), persistent=False)
        return module

    store.publish("m", cached(1.0, 2.0))
    for module in (cached(3.0, 4.0), cached(5.0)):
        before = module.cache.tolist()
        assert store.bundle("m").load_into(module) == ([], [])
        assert module.cache.tolist() == before
    assert store.bundle("m").load_into(linear(0)) == ([], [])
    with pytest.raises(tensord.InvalidArgument, match="another shape: cache"):
        store.bundle("m").load_into(cached(5.0).to("meta"))


def test_floats_take_the_bundles_precision_and_a_mask_stays_a_mask(store):
    module = linear(0)
    module.register_buffer("mask", torch.tensor([False, False]))
    module(torch.ones(1)).backward()
    state = {"weight": torch.ones(1, 1).bfloat16(), "mask": torch.tensor([1, 0], dtype=torch.uint8)}
    store.publish("m", {**state, "surplus": [1]})
    with pytest.raises(tensord.InvalidArgument, match="unexpected"):
        store.bundle("m").load_into(module)
    assert (module.weight.dtype, module.weight.grad.item()) == (torch.float32, 1)
    store.bundle("m").load_into(module, strict=False)
    assert (module.weight.dtype, (~module.mask).tolist()) == (torch.bfloat16, [False, True])
    module(torch.ones(1).bfloat16()).backward()
    assert module.weight.grad.dtype == torch.bfloat16


class Doubled(torch.Tensor):
    """A wrapper subclass, as quantized weights are. It keeps half of each value."""

    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)

    def __init__(self, half):
        self.stored = half

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].stored)
        if op is torch.ops.aten.copy_.default:
            args[0].stored.copy_(args[1] / 2)
            return args[0]
        return op(*(x.stored * 2 if isinstance(x, cls) else x for x in args), **kwargs or {})


def test_a_wrapper_subclass_loads_by_its_own_copy(store):
    module = nn.Linear(1, 1)
    module.weight = nn.Parameter(Doubled(torch.ones(1, 1)), requires_grad=False)
    store.publish("m", {"weight": [[6.0]]})
    with pytest.raises(tensord.InvalidArgument, match="missing: bias"):
        store.bundle("m").load_into(module)
    assert module.weight.stored.item() == 1
    store.publish("m", {"weight": [[6.0]], "bias": [1.0]})
    store.bundle("m").load_into(module)
    assert module(torch.ones(1, 1)).item() == 7


def test_without_strict_it_names_the_keys_but_needs_one_to_match(store):
    module = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    state = {"0.bias": torch.ones(1), "0.other": torch.ones(1), "more": torch.ones(1)}
    store.publish("m", state)
    result = store.bundle("m").load_into(module, strict=False)
    expected = copy.deepcopy(module).load_state_dict(state, strict=False)
    assert (type(result), result) == (type(expected), expected)
    for state in ({"model": module}, {}):
        store.publish("m", state)
        with pytest.raises(tensord.InvalidArgument, match=r"missing: 0\.weight"):
            store.bundle("m").load_into(module, strict=False)


class Keeper(nn.Module):
    def __init__(self, kept=None):
        super().__init__()
        self.kept = kept

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, kept):
        self.kept = kept


@pytest.mark.parametrize(
    "kept",
    [
        None,
        "7",
        [1, 2.5, float("inf")],
        {"a.b": {1: (), "2": {3}}, None: b"\xff", "empty": {}},
        (torch.qint8, torch.Size([2]), torch.ones(2), np.arange(2), np.float32(1)),
        OrderedDict(z=True, a=2**70),
    ],
    ids=lambda kept: type(kept).__name__,
)
def test_extra_state_comes_back_as_it_was(store, tmp_path, kept):
    source = nn.Sequential(Keeper(kept), linear(1))
    for state in (source, dict(source.state_dict())):
        store.publish("m", state)
        store.save("m", tmp_path / "m.safetensors")
        store.load("m", tmp_path / "m.safetensors")
        module = nn.Sequential(Keeper("old"), linear(0))
        store.bundle("m").load_into(module)
        assert repr(module[0].kept) == repr(kept)


def test_a_modules_own_loading_may_copy_the_state_dict(store):
    class Copier(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state.copy(), strict)

    store.publish("m", linear(3))
    module = Copier(1, 1, bias=False)
    store.bundle("m").load_into(module)
    assert torch.equal(module.weight, linear(3).weight)


def test_extra_state_that_cannot_be_stored_is_refused_by_its_key(store):
    with pytest.raises(tensord.Unsupported, match=r"the object at '0\._extra_state\.x'"):
        store.publish("m", nn.Sequential(Keeper({"x": object()})))
    note = {"tensord.state": '{"tree": ["module", ["eval"]]}'}
    store.stage("m", {"weight": ((1, 1), "float32")}, metadata=note).commit()
    with pytest.raises(tensord.InvalidArgument, match="inconsistent"):
        store.bundle("m").load_into(linear(0))


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(ZeroDivisionError, tensord.InvalidArgument), (KeyboardInterrupt, KeyboardInterrupt)],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_hook_that_raises_changes_neither_module_nor_bundle(store, raised, seen, device):
    def spoil(module, _keys):
        module.weight.data[0] = 9
        module.added = nn.Linear(1, 1)
        raise raised

    module = linear(5).to(device)
    module.register_load_state_dict_post_hook(spoil)
    store.publish("m", linear(1))
    with pytest.raises(seen):
        store.bundle("m", readonly=False).load_into(module)
    assert module.weight.is_meta if device == "meta" else module.weight.item() == 5
    assert (hasattr(module, "added"), store.open("m:weight").item()) == (False, 1)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ctrl_c_at_any_point_loads_all_or_nothing(store, has_hook, device):
    store.publish("m", {"weight": torch.full((1, 1), 5.0), "bias": torch.full((1,), 5.0)})
    bundle, outcomes = store.bundle("m"), set()
    for step in itertools.count():
        module = nn.Linear(1, 1, device=device)
        if has_hook:
            module.register_load_state_dict_post_hook(lambda *_: None)
        if not interrupt_at(step, functools.partial(bundle.load_into, module)):
            break
        outcomes.add(sum(not p.is_meta and p.item() == 5 for p in module.parameters()))
        assert not torch.overrides.has_torch_function((module.weight,))
    assert outcomes == {0, 2}


def test_an_override_of_load_state_dict_is_honoured(store):
    class Renaming(nn.Linear):
        def load_state_dict(self, state_dict):
            super().load_state_dict({key.lower(): value for key, value in state_dict.items()})

    module = Renaming(1, 1, bias=False)
    store.publish("m", {"WEIGHT": [[3.0]]})
    store.bundle("m").load_into(module)
    assert tensord.handle(module.weight).item() == 3


def test_a_load_between_forward_and_backward_is_noticed(store):
    module = linear(1)
    loss = module(torch.ones(1, requires_grad=True))
    store.publish("m", linear(2))
    store.bundle("m").load_into(module)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_gradient_hooks_survive_leaving_the_meta_device(store):
    module, seen = linear(0).to("meta"), []
    module.weight.register_hook(lambda gradient: gradient * 3)
    module.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    store.publish("m", linear(1))
    store.bundle("m").load_into(module)
    module(torch.ones(1)).backward()
    assert seen == [3]


def test_a_module_that_was_built_in_inference_mode(store):
    store.publish("m", linear(2))
    with torch.inference_mode():
        module = nn.Linear(1, 1, bias=False)
        store.bundle("m").load_into(module)
        assert module(torch.ones(1)).item() == 2
    assert tensord.handle(module.weight) is not None


def test_loading_by_swaps_gives_views_too(store):
    module = linear(0)
    module.register_load_state_dict_post_hook(lambda *_: None)
    store.publish("m", linear(2))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        store.bundle("m").load_into(module)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert tensord.handle(module.weight).item() == 2


def test_an_old_pytorch_is_refused_by_name(store, monkeypatch):
    store.publish("m", linear(1))
    monkeypatch.setattr(torch, "__version__", "2.3.1+cpu")
    tensord._imports.require_torch.cache_clear()
    with pytest.raises(tensord.Unsupported, match=r"PyTorch 2\.4 or later, not 2\.3\.1"):
        store.bundle("m").load_into(linear(0))

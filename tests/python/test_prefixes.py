"""load_into(prefix=), beside load_state_dict of the same keys."""

import pytest
import tensord
import torch
from tensord import _shortcut
from torch import nn


class Stateful(nn.Linear):
    _version = 7
    extra = seen_version = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def network(seed, layer=nn.Linear):
    torch.manual_seed(seed)
    module = nn.Sequential(layer(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    module.register_buffer("scale", torch.rand(3), persistent=False)
    return module


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("layer", [nn.Linear, Stateful])
@pytest.mark.parametrize("parent", [dict, nn.ModuleDict])
def test_a_part_loads_as_it_would_alone(store, monkeypatch, device, layer, parent):
    source, expected = network(0, layer), network(2, layer)
    source[0].extra = {"steps": 5, "mean": torch.ones(2)}
    store.publish("m", parent({"net": source, "net2": network(1, layer)}))
    with torch.device(device):
        module = network(2, layer)
    plans, plan = [], _shortcut.plan
    monkeypatch.setattr(_shortcut, "plan", lambda *a: plans.append(plan(*a)) or plans[0])

    result = store.bundle("m").load_into(module, prefix="net.")
    assert result == expected.load_state_dict(source.state_dict())
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(module.scale, (source if device == "meta" else expected).scale)
    assert module[2].weight is module[0].weight
    assert tensord.handle(module[0].weight).shares_storage(store["m:net.0.weight"])
    assert bool(plans[0]) == (layer is nn.Linear)
    if layer is Stateful:
        assert module[0].seen_version == 7


def test_the_top_module_gets_its_version_and_need_not_take_buffers(store):
    source, module = network(0, Stateful), Stateful(3, 3)
    source[0].register_buffer("cache", torch.ones(1), persistent=False)
    store.publish("m", {"model": source, "step": 3})
    assert store.bundle("m").load_into(module, prefix="model.0.") == ([], [])
    assert module.seen_version == 7


def test_keys_are_reported_without_it(store):
    part = {"weight": torch.ones(1, 1), "other": torch.ones(1)}
    store.publish("m", {f"ema_{key}": value for key, value in part.items()} | {"bias": [1.0]})
    module = nn.Linear(1, 1)
    with pytest.raises(tensord.InvalidArgument, match="missing: bias; unexpected: other"):
        store.bundle("m").load_into(module, prefix="ema_")
    result = store.bundle("m").load_into(module, strict=False, prefix="ema_")
    assert result == nn.Linear(1, 1).load_state_dict(part, strict=False) == (["bias"], ["other"])


def test_a_tie_to_a_key_outside_it_survives_a_file(store, tmp_path):
    source, module = network(0), nn.Linear(3, 3, device="meta")
    store.publish("m", source)
    store.save("m", tmp_path / "m.safetensors")
    store.load("m", tmp_path / "m.safetensors")
    store.bundle("m").load_into(module, prefix="2.")
    assert torch.equal(module.weight, source[0].weight)


@pytest.mark.parametrize("strict", [True, False])
def test_a_wrong_one_says_what_would_do(store, strict):
    store.publish("m", {"model": nn.Linear(1, 1), "model2": nn.Linear(1, 1)})
    for prefix, text in [
        ("model", r"lacks its dot; use 'model\.'"),
        ("net.", r"no key starts with 'net\.'; they start with 'model\.', 'model2\.'"),
        (None, "must be a str"),
    ]:
        with pytest.raises(tensord.InvalidArgument, match=text):
            store.bundle("m").load_into(nn.Linear(1, 1), strict, prefix=prefix)

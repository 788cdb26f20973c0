"""publish and load_into beside state_dict and load_state_dict, over PyTorch's own layers."""

import contextlib
import copy
import random
import warnings

import pytest
import tensord
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def floats(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def indices():
    return [torch.randint(5, (3, 2))]


ROWS, LINES, IMAGES, VOLUMES = map(floats, [(3, 4), (3, 4, 4), (3, 4, 5, 5), (2, 4, 3, 3, 3)])
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 4), ROWS),
    "complex": (lambda: nn.Linear(4, 4, dtype=torch.cfloat), lambda: [ROWS()[0] * 1j]),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 2), floats((3, 4), (3, 4))),
    "Conv1d": (lambda: nn.Conv1d(4, 4, 3, groups=2), LINES),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3), IMAGES),
    "pointwise": (lambda: nn.Conv2d(4, 6, 1), IMAGES),
    "Conv3d": (lambda: nn.Conv3d(4, 2, 2), VOLUMES),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 2, 3), IMAGES),
    "Embedding": (lambda: nn.Embedding(5, 4), indices),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(5, 4), indices),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4, momentum=None), IMAGES),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), LINES),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "LayerNorm": (lambda: nn.LayerNorm(4), ROWS),
    "RMSNorm": (lambda: nn.RMSNorm(4), ROWS),
    "PReLU": (lambda: nn.PReLU(4), ROWS),
    "RNN": (lambda: nn.RNN(4, 3, num_layers=2), LINES),
    "LSTM": (lambda: nn.LSTM(4, 3, bidirectional=True), LINES),
    "GRUCell": (lambda: nn.GRUCell(4, 3), ROWS),
    "MultiheadAttention": (
        lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True),
        floats(*[(3, 2, 4)] * 3),
    ),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(4, 2, 8), LINES),
    "AdaptiveLogSoftmaxWithLoss": (
        lambda: nn.AdaptiveLogSoftmaxWithLoss(4, 6, [3], div_value=2),
        lambda: [*ROWS(), torch.tensor([0, 4, 5])],
    ),
}
LAZY_LAYERS = {
    "Linear": lambda: nn.LazyLinear(4),
    "Conv2d": lambda: nn.LazyConv2d(6, 3),
    "BatchNorm2d": lambda: nn.LazyBatchNorm2d(momentum=None),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


class Pair(nn.Module):
    """Two layers of a kind, which do not count alike."""

    def __init__(self, make):
        super().__init__()
        self.a, self.b = make(), make()
        self.factor = 2

    def forward(self, *inputs):
        return first(self.a(*inputs)) + self.factor * first(self.b(*inputs))


def weight_in(layer):
    """The module that has the layer's first parameter, and its name there."""
    path, _, name = next(layer.named_parameters())[0].rpartition(".")
    return layer.get_submodule(path), name


def varied(change):
    def make_pair(make):
        pair = Pair(make)
        change(pair, *weight_in(pair.a))
        return pair

    return make_pair


def tie(pair, owner, name):
    setattr(*weight_in(pair.b), getattr(owner, name))


def tie_data(pair, owner, name):
    setattr(*weight_in(pair.b), nn.Parameter(getattr(owner, name).data))


def view_in_a_buffer(pair, owner, name):
    del pair.factor
    pair.register_buffer("factor", getattr(owner, name).data.view(-1)[-1], persistent=False)


def flatten(pair, owner, name):
    flat = nn.utils.parameters_to_vector(pair.parameters()).detach()
    nn.utils.vector_to_parameters(flat, pair.parameters())


def in_channels_last(pair, owner, name):
    for parameter in pair.parameters():
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        if parameter.ndim in layouts:
            parameter.data = parameter.data.to(memory_format=layouts[parameter.ndim])
        elif parameter.ndim == 2:
            parameter.data = parameter.data.t().contiguous().t()


def rename_keys(pair, owner, name):
    def rename(state, old, new):
        for key in [key for key in state if key.startswith(old)]:
            state[new + key.removeprefix(old)] = state.pop(key)

    pair._register_state_dict_hook(lambda _, state, *rest: rename(state, "b.", "old."))
    pair._register_load_state_dict_pre_hook(lambda state, *rest: rename(state, "old.", "b."))


def derive_after_loading(pair, owner, name):
    def derive(pair, _keys):
        with torch.no_grad():
            pair.factor = getattr(owner, name).mul_(0.5).abs().max().item()

    pair.register_load_state_dict_post_hook(derive)


def convert_while_loading(pair, owner, name):
    def convert(state, prefix, *rest):
        state[prefix + name] = state[prefix + name] * 2

    owner._register_load_state_dict_pre_hook(convert)


class WithExtraState(Pair):
    def __init__(self, make):
        super().__init__(make)
        self.notes = {"scale": random.random(), 3: (torch.rand(1, device="cpu"), [None, b"\0"])}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes.update(notes)

    def forward(self, *inputs):
        return super().forward(*inputs) * self.notes["scale"] + self.notes[3][0]


def checkpointed(make):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(Pair(make))


plain = varied(lambda *_: None)
# Each has how to build the model that is published, and the one that loads it.
VARIATIONS = {
    name: (build, build)
    for name, build in {
        "plain": plain,
        "frozen": varied(lambda pair, *_: pair.a.requires_grad_(False)),
        "tied": varied(tie),
        "tied by data": varied(tie_data),
        "one layer twice": varied(lambda pair, *_: setattr(pair, "b", pair.a)),
        "a view in a buffer": varied(view_in_a_buffer),
        "flattened": varied(flatten),
        "channels_last": varied(in_channels_last),
        "parametrized": varied(lambda _, *at: parametrize.register_parametrization(*at, nn.Tanh())),
        "weight_norm": varied(lambda _, *at: parametrizations.weight_norm(*at)),
        "spectral_norm": varied(lambda _, *at: parametrizations.spectral_norm(*at)),
        "old weight_norm": varied(lambda _, *at: nn.utils.weight_norm(*at)),
        "old spectral_norm": varied(lambda _, *at: nn.utils.spectral_norm(*at)),
        "pruned": varied(lambda _, *at: prune.random_unstructured(*at, amount=0.5)),
        "renamed keys": varied(rename_keys),
        "a hook before": varied(convert_while_loading),
        "a hook after": varied(derive_after_loading),
        "extra state": WithExtraState,
        "checkpointed": checkpointed,
    }.items()
} | {
    "tied in the bundle": (varied(tie), plain),
    "channels_last in the bundle": (varied(in_channels_last), plain),
    "channels_last in the module": (plain, varied(in_channels_last)),
}
# What cannot be a view, and so is refused from a writable bundle.
COPIED = {"tied in the bundle", "channels_last in the bundle", "channels_last in the module"}
# PyTorch cannot build these on the meta device, or they have a tensor that no state dict fills.
NOT_ON_META = {"flattened", "old weight_norm", "pruned"}
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


def adam(model):
    """A fused step ignores strides, so it shows a weight that has lost its layout."""
    is_real = all(p.is_floating_point() for p in model.parameters())
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, fused=is_real)


def step(model, optimizer, inputs):
    torch.manual_seed(0)
    optimizer.zero_grad()
    output = model(*inputs)
    (output * torch.randn(output.shape)).real.sum().backward()
    optimizer.step()
    return output


def trained(seed, build, make, inputs):
    """A model with weights of its own, and an optimizer that has state for them."""
    model = seeded(seed, lambda: build(make))
    optimizer = adam(model)
    step(model, optimizer, inputs)
    return model, optimizer


def seeded(seed, make):
    torch.manual_seed(seed)
    random.seed(seed)
    return make()


def tensors_in(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_same_training(ours, theirs, inputs):
    for _ in range(2):
        torch.testing.assert_close(step(*ours, inputs), step(*theirs, inputs))
    torch.testing.assert_close(tensors_in(ours[0]), tensors_in(theirs[0]))


def compare(store, layer, variation, on_meta, mode, readonly, as_state_dict, hooked):
    make, make_inputs = LAYERS[layer]
    build_source, build = VARIATIONS[variation]
    inputs = seeded(0, make_inputs)
    source, _ = trained(1, build_source, make, inputs)
    theirs = trained(2, build, make, inputs)
    if on_meta:
        with torch.device("meta"):
            model = build(make)
        theirs = theirs[0], adam(theirs[0])
    else:
        model, optimizer = trained(2, build, make, inputs)
    parameters = list(model.parameters())
    if hooked:  # Then load_into takes no shortcut.
        model.register_load_state_dict_post_hook(lambda *_: None)

    with mode(), warnings.catch_warnings():
        warnings.simplefilter("error")
        store.publish("m", source.state_dict() if as_state_dict else source)
        expected = theirs[0].load_state_dict(source.state_dict())
        published = copy.deepcopy(store.bundle("m").torch())
        assert store.bundle("m", readonly=readonly).load_into(model) == expected

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    if variation not in {*COPIED, "a hook before", "a hook after"}:
        assert all(tensord.handle(parameter) is not None for parameter in parameters)
    assert_same_training((model, adam(model) if on_meta else optimizer), theirs, inputs)
    if readonly:
        torch.testing.assert_close(store.bundle("m").torch(), published, rtol=0, atol=0)


@pytest.mark.parametrize("variation", VARIATIONS)
def test_every_layer_computes_and_trains_as_after_load_state_dict(store, variation):
    choices = random.Random(variation)
    for layer in LAYERS:
        if layer == "complex" and ("norm" in variation or variation == "pruned"):
            continue  # PyTorch cannot do these to complex numbers.
        case = {
            "on_meta": variation not in NOT_ON_META and choices.random() < 0.4,
            "mode": choices.choice(MODES),
            "readonly": variation in COPIED or choices.random() < 0.7,
            "as_state_dict": choices.random() < 0.3,
            "hooked": choices.random() < 0.5,
        }
        try:
            compare(store, layer, variation, **case)
        except Exception as error:
            pytest.fail(f"{layer}, {case}: {error!r}")


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_refused_load_leaves_the_module_training_as_it_did(store, variation):
    build_source, build = VARIATIONS[variation]
    for layer in ("Conv2d", "BatchNorm2d", "LSTM"):
        make, make_inputs = LAYERS[layer]
        inputs = make_inputs()
        state = trained(1, build_source, make, inputs)[0].state_dict()
        state["surplus"] = torch.ones(1)
        store.publish("m", state)
        ours, theirs = (trained(2, build, make, inputs) for _ in range(2))
        with pytest.raises(tensord.InvalidArgument, match=r"unexpected: \S*surplus"):
            store.bundle("m").load_into(ours[0])
        assert all(tensord.handle(tensor) is None for tensor in tensors_in(ours[0]).values())
        assert_same_training(ours, theirs, inputs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layer", LAZY_LAYERS)
def test_lazy_layers(store, layer, mode):
    make, make_inputs = LAYERS[layer]
    inputs = make_inputs()
    source, _ = trained(1, plain, make, inputs)
    ours, theirs = Pair(LAZY_LAYERS[layer]), Pair(LAZY_LAYERS[layer])
    with pytest.raises(tensord.InvalidArgument, match="is lazy"):
        store.publish("m", ours)
    store.publish("m", {**source.state_dict(), "surplus": [1]})
    with pytest.raises(tensord.InvalidArgument, match="unexpected"):
        store.bundle("m").load_into(ours)
    assert ours.a.has_uninitialized_params()

    store.publish("m", source)
    with mode():
        store.bundle("m").load_into(ours)
    theirs.load_state_dict(source.state_dict())
    assert tensord.handle(ours.a.weight) is not None
    assert_same_training((ours, adam(ours)), (theirs, adam(theirs)), inputs)


def test_a_compiled_model_sees_each_version(store):
    def build(make):
        return torch.compile(Pair(make), backend="eager")

    make, make_inputs = LAYERS["BatchNorm2d"]
    inputs = make_inputs()
    ours, theirs = (trained(0, build, make, inputs) for _ in range(2))
    for seed in (1, 2):
        source, _ = trained(seed, build, make, inputs)
        store.publish("m", source)
        expected = theirs[0].load_state_dict(source.state_dict())
        assert store.bundle("m").load_into(ours[0]) == expected
        assert_same_training(ours, theirs, inputs)


def quantized_dynamically():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))


def observed(
    prepare=torch.ao.quantization.prepare, config=torch.ao.quantization.get_default_qconfig
):
    stubs = torch.ao.quantization
    model = nn.Sequential(
        stubs.QuantStub(), nn.Conv1d(4, 4, 1), nn.Linear(4, 2), stubs.DeQuantStub()
    )
    model.qconfig = config()
    model = prepare(model)
    model(*LINES())
    return model


def fake_quantized():
    return observed(
        torch.ao.quantization.prepare_qat, torch.ao.quantization.get_default_qat_qconfig
    )


def quantized_statically():
    return torch.ao.quantization.convert(observed())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make", [quantized_dynamically, observed, fake_quantized, quantized_statically]
)
def test_quantized_models(store, make, mode):
    source, ours, theirs, inputs = seeded(1, make), seeded(2, make), seeded(2, make), LINES()
    state = source.state_dict()
    state["surplus"] = torch.ones(1)
    store.publish("m", state)
    with pytest.raises(tensord.InvalidArgument, match="unexpected: surplus"):
        store.bundle("m").load_into(ours)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))

    store.publish("m", source)
    with mode():
        result = store.bundle("m").load_into(ours)
    assert result == theirs.load_state_dict(source.state_dict())
    for _ in range(2):
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))
